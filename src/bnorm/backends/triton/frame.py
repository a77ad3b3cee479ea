"""What a kernel sees: its operands, and the per-channel values of some channels."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from bnorm.backends.triton.source import INT32, INT64, Pointer, Source, Value
from bnorm.backends.triton.tiling import RECORD_FIELDS, VECTOR_BYTES, Form
from bnorm.core.dtypes import FLOAT64, DType, compute_dtype
from bnorm.core.formulas import Statistics
from bnorm.core.plan import TENSORS
from bnorm.core.term import clip, where


class Signature(NamedTuple):
    dtypes: tuple[tuple[str, DType], ...]
    """Of x, and of the other tensors and vectors that the kernel uses."""
    form: Form

    def alignment(self, name: str) -> int:
        """What the kernel takes for granted of an operand's address, in bytes."""
        in_vectors = name in TENSORS and not (name == "mask" and self.form.mask_per_row)
        if not in_vectors or self.form.vector == 1:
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
        """One of `Tiling.sizes`."""
        return self.k.scalar(name, self.index)

    def arange(self, size: int) -> Value:
        return self.k.arange(size, self.index)

    def pointer(self, name: str) -> Pointer:
        dtype = self.dtypes.get(name, self.real if name == "scratch" else FLOAT64)
        return self.k.pointer(name, dtype, self._signature.alignment(name))

    def constants(self, count: int) -> list[Value]:
        return [self.k.scalar(f"constant{i}", self.real) for i in range(count)]


class Channels:
    """The channels `index`, as `passes.Channels`. Several programs may read a channel, and the one
    that `owns` it writes it."""

    def __init__(self, frame: Frame, index: Value, exists: Value, owns: Value) -> None:
        self._frame, self._k = frame, frame.k
        self.index, self.exists, self._owns = index, exists, owns
        self.has = frame.has

    def __getitem__(self, name: str) -> Value:
        return self._frame.pointer(name).load(self.index, self.exists).to(FLOAT64)

    def write(self, values: Mapping[str, Value]) -> None:
        # Several threads hold each value, and all must have read it before one replaces it.
        self._k.barrier()
        for name, value in values.items():
            self._frame.pointer(name).store(self.index, self._owns, value)

    def as_stored(self, name: str, value: Value) -> Value:
        return value.to(self._frame.dtypes[name]).to(FLOAT64)

    def scalar(self, name: str) -> Value:
        given = self._k.scalar(name, FLOAT64)
        if name != "momentum":
            return given
        # A cumulative mean's momentum is on the device, where the host must not wait for it.
        on_device = self._k.scalar("momentum_is_on_device", INT32) != 0
        pointer = self._frame.pointer("momentum_on_device")
        return where(on_device, pointer.load(self._k.number(0, INT32), on_device), given)

    def number(self, value: float) -> Value:
        return self._k.number(value, FLOAT64)

    def narrow(self, value: Value) -> Value:
        real = self._frame.real
        largest = float(np.finfo(real).max)
        return value if real == FLOAT64 else clip(value, -largest, largest).to(real).to(FLOAT64)

    def _offsets(self, record: Value | int, field: int) -> Value:
        return self._frame.size("channels") * (record * RECORD_FIELDS + field) + self.index

    def read_record(
        self, name: str, fields: int, record: Value | int = 0, exists: Value | None = None
    ) -> list[Value]:
        inside = self.exists if exists is None else exists & self.exists
        pointer = self._frame.pointer(name)
        return [pointer.load(self._offsets(record, i), inside).to(FLOAT64) for i in range(fields)]

    def write_record(self, name: str, values: Iterable[Value], record: Value | None = None) -> None:
        """A part's record belongs to its own program, and any other to the channel's owner."""
        inside = self._owns if record is None else self.exists
        for i, value in enumerate(values):
            offsets = self._offsets(0 if record is None else record, i)
            self._frame.pointer(name).store(offsets, inside, value)

    def statistics(self) -> Statistics[Value]:
        return Statistics(*self.read_record("statistics", len(Statistics._fields)))
