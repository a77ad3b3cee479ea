"""A call whose shapes, strides and dtypes have been checked, ready to be made again and again."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray

from bnorm import backends
from bnorm.arrays import staging
from bnorm.arrays.allocate import allocator
from bnorm.arrays.channels import Channels
from bnorm.arrays.convert import as_array
from bnorm.arrays.overlap import identical, overlap, repeats
from bnorm.core import checks
from bnorm.core.dtypes import BOOL, Array, DType, Shape, in_plan, is_float, native_float
from bnorm.core.layout import classify, dense_strides
from bnorm.core.plan import OPERANDS, PARAMETER_GRADIENTS, TENSORS, Mode, Plan, Step

# A copy of the first can be made in the second, if that is fresh: kernels may work in place.
_HOSTS = {"x": "y", "dy": "dx"}


@dataclass(frozen=True, eq=False)
class Roles:
    """What one public function does with the operands of its step."""

    step: Step
    written: frozenset[str]
    labels: Mapping[str, str] = field(default_factory=dict)
    """The arguments' names, where they differ from the operands'."""
    may_coincide: frozenset[tuple[str, str]] = frozenset()
    """Pairs of a written and a read operand that may be exactly the same array."""

    def label(self, name: str) -> str:
        return self.labels.get(name, name)


def fingerprint(
    arrays: list[Any], roles: Roles, key: list[Any], writes: bool = True
) -> tuple[Hashable, ...]:
    """`key` and all that a `Call` takes from its arrays, which are first converted, in the list.

    Flags matter only if the call `writes` to any of them.
    """
    for a in arrays:
        if a is None:
            key.append(None)
            continue
        if type(a) is not ndarray:
            slot = next(i for i, other in enumerate(arrays) if other is a)
            name = OPERANDS[roles.step][slot]
            a = arrays[slot] = as_array(roles.label(name), a, written=name in roles.written)
        key += a.shape, a.strides, a.dtype, writes and a.flags.num
    return tuple(key)


def by_name(arrays: list[Any], roles: Roles) -> dict[str, Array]:
    named = {n: a for n, a in zip(OPERANDS[roles.step], arrays, strict=False) if a is not None}
    if "x" not in named:
        raise TypeError("x is None, but must be an array")
    return named


def _check_writable(label: str, array: Array) -> None:
    if not is_float(array.dtype):
        raise TypeError(f"{label} has dtype {array.dtype}, but floats are written to it")
    if repeats(array.shape, array.strides, array.itemsize):
        raise ValueError(f"{label} is written to, but its strides {array.strides} repeat elements")
    if not array.flags.writeable:
        raise ValueError(f"{label} is read-only, but it is written to")


class Call:
    def __init__(
        self,
        roles: Roles,
        mode: Mode,
        arrays: Mapping[str, Array],
        results: Mapping[str, tuple[Shape, DType]],
        lined_up: Mapping[str, Shape],
        channels: Channels,
        backend: Any,
        **options: Any,
    ) -> None:
        """`results` are allocated unless `arrays` has them. `lined_up` has the shapes, in x's rank,
        of the mask and the vectors. `options` are further fields of the plan."""
        self._roles = roles
        self._slots = {name: slot for slot, name in enumerate(OPERANDS[roles.step])}
        self._check(arrays, results)
        self._pairs = [
            (self._slots[a], self._slots[b], not (one.flags.owndata and other.flags.owndata))
            for a, one in arrays.items()
            for b, other in arrays.items()
            if a in roles.written and (b not in roles.written or a < b)
        ]
        fresh = {
            name: allocator(shape, dtype, channels.order if name in TENSORS else None)
            for name, (shape, dtype) in results.items()
            if name not in arrays
        }
        self._fresh = [(self._slots[name], allocate) for name, allocate in fresh.items()]

        shape, order = arrays["x"].shape, channels.order
        self._accumulate = options.get("accumulate", frozenset())
        self.stand_ins: dict[str, staging.StandIn] = {}
        dtypes, strides = {}, {}
        for name in self._slots:
            stand_in = None
            if name in fresh and name in TENSORS:
                dtypes[name], strides[name] = results[name][1], dense_strides(shape, order)
            elif name in arrays and name in TENSORS:
                dtypes[name] = BOOL if name == "mask" else self._native(name, arrays[name])
                strides[name], stand_in = staging.for_tensor(
                    arrays[name], dtypes[name], lined_up.get(name, shape), order
                )
            elif name in lined_up:
                array = arrays[name] if name in arrays else fresh[name]()
                dtype = self._native(name, array)
                stand_in = (
                    staging.for_gradient(
                        array, dtype, lined_up[name], channels, accumulate=name in self._accumulate
                    )
                    if name in PARAMETER_GRADIENTS
                    else staging.for_parameter(array, dtype, lined_up[name], channels)
                )
                dtypes[name] = stand_in.dtype if stand_in else dtype
            if stand_in:
                self.stand_ins[name] = stand_in
        self._hosts = {
            name: self._slots[host]
            for name, host in _HOSTS.items()
            if host in fresh and dtypes[host] == dtypes[name]
        }
        layout = classify(shape, channels.axes, order, strides)
        dtypes = {name: in_plan(dtype) for name, dtype in dtypes.items()}
        self.plan = Plan(roles.step, mode, layout, dtypes, **options)
        self.program = backends.prepare(self.plan, backends.check(backend))

    def _native(self, name: str, array: Array) -> DType:
        return native_float(self._roles.label(name), array.dtype)

    def _check(
        self, arrays: Mapping[str, Array], results: Mapping[str, tuple[Shape, DType]]
    ) -> None:
        for name, array in arrays.items():
            label = self._roles.label(name)
            if name in self._roles.written:
                _check_writable(label, array)
            if name in TENSORS and name != "mask":
                checks.same_shape(label, array.shape, "x", arrays["x"].shape)
            if name in results:
                shape, dtype = results[name]
                checks.same_shape(label, array.shape, "the result", shape)
                # A parameter's gradient is computed in float64, so any buffer can take it.
                if name in TENSORS and self._native(name, array) != dtype:
                    raise TypeError(f"{label} has dtype {array.dtype}, but the result is {dtype}")

    def run(self, operands: list[Any]) -> None:
        """Leaves the results in `operands`."""
        for i, j, views in self._pairs:
            if operands[i] is operands[j] or (views and overlap(operands[i], operands[j])):
                self._check_coincide(operands, i, j)
        for slot, allocate in self._fresh:
            operands[slot] = allocate()
        if self.stand_ins:
            self._run_with_stand_ins(operands)
        else:
            self.program.run(operands)

    def _check_coincide(self, operands: list[Any], i: int, j: int) -> None:
        roles = self._roles
        pair = OPERANDS[roles.step][i], OPERANDS[roles.step][j]
        allowed = pair in roles.may_coincide
        if operands[i].size and not (allowed and identical(operands[i], operands[j])):
            written, other = map(roles.label, pair)
            rule = f"be exactly {other} or apart from it" if allowed else "be apart from it"
            raise ValueError(f"{written} shares memory with {other}, but must {rule}")

    def _run_with_stand_ins(self, operands: list[Any]) -> None:
        written, staged = self._roles.written, list(operands)
        with np.errstate(all="ignore"):
            for name, stand_in in self.stand_ins.items():
                slot = self._slots[name]
                hosted = name in self._hosts
                staged[slot] = operands[self._hosts[name]] if hosted else stand_in.allocate()
                if name not in written or name not in TENSORS or name in self._accumulate:
                    stand_in.fill(staged[slot], operands[slot])
            self.program.run(staged)
            for name in written.intersection(self.stand_ins):
                self.stand_ins[name].drain(operands[self._slots[name]], staged[self._slots[name]])
