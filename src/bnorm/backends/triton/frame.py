"""What a kernel sees: its operands, and the per-channel values of some channels."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from bnorm.backends.triton.slabs import VECTOR_BYTES
from bnorm.backends.triton.source import BYTE, INT32, UINT32, Pointer, Source, Value
from bnorm.backends.triton.tiling import COEFFICIENT_RECORDS, RECORD_FIELDS, Form
from bnorm.core import formulas, passes
from bnorm.core.activation import Function
from bnorm.core.dtypes import FLOAT64, INT64, DType, compute_dtype
from bnorm.core.formulas import Affine, Slope, Statistics, Sums
from bnorm.core.layout import BROADCAST
from bnorm.core.plan import TENSORS
from bnorm.core.term import clip, where


class Signature(NamedTuple):
    dtypes: tuple[tuple[str, DType], ...]
    """The names and dtypes of x, and of the other tensors and vectors that the kernel uses."""
    form: Form

    def alignment(self, name: str) -> int:
        """The alignment in bytes that the kernel assumes of an operand's address, or 0 for none."""
        if name not in TENSORS or name in (*BROADCAST, "gate") or self.form.vector == 1:
            return 0
        return min(self.form.vector * dict(self.dtypes)[name].itemsize, VECTOR_BYTES)


class Frame:
    def __init__(self, signature: Signature, *, interpreted: bool) -> None:
        self._signature = signature
        self.form = signature.form
        self.dtypes = dict(signature.dtypes)
        self.real = compute_dtype(self.dtypes["x"])
        self.index = INT64 if self.form.wide else INT32
        self.k = Source(self.real, interpreted=interpreted)
        self.program = self.k.emit("tl.program_id(0)", INT32).to(self.index)

    def has(self, name: str) -> bool:
        return name in self.dtypes

    def size(self, name: str) -> Value:
        """The kernel's argument for the size of that name, which is one of the launch's `sizes`."""
        return self.k.scalar(name, self.index)

    def divide(self, value: Value, name: str) -> tuple[Value, Value]:
        """Divides a `value` that is not negative by a size, and returns quotient and remainder."""
        divisor = self.size(name)
        if self.form.wide:
            quotient = value // divisor
        else:
            multiplier = self.k.scalar(f"{name}_multiplier", INT64)
            # Going through uint32 lets the compiler use one 32-bit multiplication.
            product = value.to(UINT32).to(INT64) * multiplier.to(UINT32).to(INT64)
            quotient = (product >> self.size(f"{name}_shift").to(INT64)).to(INT32)
        return quotient, value - quotient * divisor

    def arange(self, size: int) -> Value:
        return self.k.arange(size, self.index)

    def pointer(self, name: str) -> Pointer:
        dtype = self.dtypes.get(name, self.real if name == "scratch" else FLOAT64)
        dtype = BYTE if name == "gate" else dtype
        return self.k.pointer(name, dtype, self._signature.alignment(name))

    def count_batch(self) -> None:
        """Adds 1 to the counter, if there is one. That saves PyTorch a launch of its own."""
        if self.has("counter"):
            pointer, zero, is_first = self.pointer("counter"), self.program * 0, self.program == 0
            count = pointer.load(zero, is_first)
            self.k.barrier()
            pointer.store(zero, is_first, count + 1)

    def constants(self, activation: Function | None) -> list[Value]:
        count = activation.constants if activation and not self.has("leak") else 0
        return [self.k.scalar(f"constant{i}", self.real) for i in range(count)]


class SlabVectors:
    """The per-channel operands and records of the channels `index`, as `passes.ChannelVectors`.

    Several programs may read a channel, and the one that `owns` it writes it.
    """

    def __init__(self, frame: Frame, index: Value, exists: Value, owns: Value) -> None:
        self._frame, self._k = frame, frame.k
        self.index, self.exists, self._owns = index, exists, owns
        self.has = frame.has
        self._in_vectors = index % frame.size("channels_of_a_run") if frame.form.has_runs else index

    def __getitem__(self, name: str) -> Value:
        return self._frame.pointer(name).load(self._in_vectors, self.exists).to(FLOAT64)

    def write(self, values: Mapping[str, Value]) -> None:
        # Several threads hold each value, and all must have read it before one replaces it.
        self._k.barrier()
        for name, value in values.items():
            self._frame.pointer(name).store(self._in_vectors, self._owns, value)

    def as_stored(self, name: str, value: Value) -> Value:
        return value.to(self._frame.dtypes[name]).to(FLOAT64)

    def scalar(self, name: str) -> Value:
        if name != "momentum":
            return self._k.scalar(name, FLOAT64)
        given = self._k.scalar("momentum_on_host", FLOAT64)
        # A cumulative mean's momentum is on the device, where the host must not wait for it.
        on_device = self._k.scalar("momentum_is_on_device", INT32) != 0
        pointer = self._frame.pointer("momentum_on_device")
        return where(on_device, pointer.load(self._k.number(0, INT32), on_device), given)

    def number(self, value: float) -> Value:
        return self._k.number(value, FLOAT64)

    def narrow(self, value: Value) -> Value:
        real = self._frame.real
        largest = float(np.finfo(real).max)
        return value if real == FLOAT64 else clip(value.to(real), -largest, largest).to(FLOAT64)

    def affine(self, used: Statistics[Value]) -> Affine[Value]:
        """The channels' `Affine` coefficients, in the type of x's arithmetic."""
        return Affine(*(v.to(self._frame.real) for v in formulas.affine(used, self.narrow)))

    def slope(self, used: Statistics[Value], sums: Sums[Value]) -> Slope[Value]:
        """The channels' `Slope` coefficients, in the type of x's arithmetic."""
        return Slope(*(v.to(self._frame.real) for v in formulas.slope(used, sums, self.narrow)))

    def _field(self, name: str, record: Value | int, field: int) -> tuple[Pointer, Value]:
        channels = self._frame.size("channels")
        offsets = channels * RECORD_FIELDS * record + self.index
        return self._frame.pointer(name).moved(channels * field), offsets

    def read_record(
        self, name: str, fields: int, record: Value | int = 0, exists: Value | None = None
    ) -> list[Value]:
        inside = self.exists if exists is None else exists & self.exists
        places = (self._field(name, record, i) for i in range(fields))
        return [pointer.load(offsets, inside) for pointer, offsets in places]

    def _write(
        self, name: str, values: Iterable[Value], record: Value | int, inside: Value
    ) -> None:
        for i, value in enumerate(values):
            pointer, offsets = self._field(name, record, i)
            pointer.store(offsets, inside, value)

    def write_record(self, name: str, values: Iterable[Value]) -> None:
        """Writes `values` as the first fields of an operand, in the program that owns a channel."""
        self._write(name, values, 0, self._owns)

    def write_own_record(self, values: Iterable[Value], record: Value) -> None:
        """Writes `values` to a tile's own record in the scratch, as every tile does."""
        self._write("scratch", values, record + COEFFICIENT_RECORDS, self.exists)

    def write_run_record(self, values: Iterable[Value]) -> None:
        """Writes `values` to the record of a channel's run, for the kernel that joins runs. Only
        the channel's owner writes."""
        frame, channels = self._frame, self._frame.size("channels_of_a_run")
        offsets = (self.index - self._in_vectors) * RECORD_FIELDS + self._in_vectors
        for i, value in enumerate(values):
            frame.pointer("runs").moved(channels * i).store(offsets, self._owns, value)

    def statistics(self, name: str = "statistics") -> Statistics[Value]:
        return Statistics(*self.read_record(name, len(Statistics._fields)))

    def coefficients(
        self, affine: Affine[Value], activation: Function | None, slope: Slope[Value] | None = None
    ) -> passes.Coefficients[Value]:
        further = [value.to(self._frame.real) for value in passes.further_coefficients(self)]
        return passes.Coefficients(affine, further, self._frame.constants(activation), slope)
