"""Describes NumPy's arrays to `bnorm.core.call`, and makes its decision a repeatable call.

It also caches those calls, and checks before each run that the operands do not overlap.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from numpy import ndarray

from bnorm import backends
from bnorm.arrays.allocate import allocator
from bnorm.arrays.convert import as_array
from bnorm.arrays.overlap import identical, overlap, repeats
from bnorm.arrays.staging import StandIns
from bnorm.backends import thread_limit
from bnorm.backends.kinds import Kinds
from bnorm.core import sizes
from bnorm.core.call import Arrangement, ArraySpec, Decision
from bnorm.core.dtypes import BOOL, Array, DType, Shape, is_float, native_float
from bnorm.core.plan import OPERANDS, TENSORS, Host, Runner, Step
from bnorm.utilities import cache

T = TypeVar("T")

# A copy of such an input can be made in its result, if that is fresh: kernels may work in place.
_COPIED_INTO = {"x": "y", "dy": "dx"}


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


class Metadata(NamedTuple):
    """All that a call takes from an array, other than its memory."""

    shape: Shape
    strides: tuple[int, ...]
    """They count bytes, as in NumPy."""
    dtype: DType
    is_writable: bool
    owns_memory: bool


class CallMetadata(NamedTuple):
    """All that a call is decided from. Its numbers may be those of `bnorm.core.sizes`."""

    roles: Roles
    arrays: dict[str, Metadata]
    shapes: list[Shape]
    """Any shapes beside the arrays' own that the decision depends on."""
    backend: str
    threads: int

    def specs(self) -> dict[str, ArraySpec]:
        if "x" not in self.arrays:
            raise TypeError("x is None, but must be an array")
        return {name: self._spec(name, array) for name, array in self.arrays.items()}

    def _spec(self, name: str, array: Metadata) -> ArraySpec:
        label, itemsize = self.roles.label(name), array.dtype.itemsize
        if name in self.roles.written:
            _check_writable(label, array)
        dtype, unreadable = BOOL if name == "mask" else native_float(label, array.dtype), None
        if array.dtype != dtype:
            unreadable = f"{array.dtype} becomes {dtype}"
        elif any(stride % itemsize for stride in array.strides):
            unreadable = "its strides are not whole elements"
        strides = tuple(stride // itemsize for stride in array.strides)
        return ArraySpec(array.shape, strides, dtype, unreadable)

    def call(self, arranged: Arrangement, decision: Decision) -> "ArrayCall":
        """Binds the decided plan to the back end, and returns a call that is ready to run."""
        plan, results, copies = decision
        runner = backends.bind(plan, self.backend, Host(self.threads))
        written, slot = self.roles.written, OPERANDS[plan.step].index
        pairs = [
            (slot(a), slot(b), not (one.owns_memory and other.owns_memory))
            for a, one in self.arrays.items()
            for b, other in self.arrays.items()
            if a in written and (b not in written or a < b)
        ]
        order = arranged.channels.order
        fresh = [
            (slot(name), sizes.later(allocator, shape, dtype, order if name in TENSORS else None))
            for name, (shape, _, dtype, _) in results.items()
        ]
        staged = None
        if copies:
            hosts = {
                name: slot(host)
                for name, host in _COPIED_INTO.items()
                if host in results and plan.dtypes[host] == plan.dtypes[name]
            }
            staged = sizes.later(
                StandIns, plan.step, copies, arranged, written, plan.accumulate, hosts
            )
        return ArrayCall(self.roles, pairs, fresh, staged, runner)


def _check_writable(label: str, array: Metadata) -> None:
    if not is_float(array.dtype):
        raise TypeError(f"{label} has dtype {array.dtype}, but floats are written to it")
    if repeats(array.shape, array.strides, array.dtype.itemsize):
        raise ValueError(f"{label} is written to, but its strides {array.strides} repeat elements")
    if not array.is_writable:
        raise ValueError(f"{label} is read-only, but it is written to")


def metadata(operands: list[Any], roles: Roles) -> dict[str, Metadata]:
    """The metadata of each operand that is present. Each is first made an array, in the list."""
    found = {}
    for slot, (name, operand) in enumerate(zip(OPERANDS[roles.step], operands, strict=False)):
        if operand is not None:
            a = operands[slot] = as_array(roles.label(name), operand, written=name in roles.written)
            found[name] = Metadata(a.shape, a.strides, a.dtype, a.flags.writeable, a.flags.owndata)
    return found


class ArrayCalls(Generic[T]):
    """The calls that one public function has decided, cached by exact shapes and by kind."""

    def __init__(self, decide: Callable[..., T]) -> None:
        """`decide` takes a `CallMetadata`, and then the `choices` of `find`."""
        self._decide = decide
        self.known: cache.Cache[Hashable, T] = cache.of_runners()
        self._kinds: Kinds[T] = Kinds()

    def find(
        self,
        operands: list[Any],
        roles: Roles,
        backend: Any,
        choices: tuple[Hashable, ...],
        shapes: Sequence[Shape] = (),
        writes: bool = True,
    ) -> T:
        """Returns the decided call for these operands, and decides it if it is new.

        The operands are made arrays, in the list. Their flags are part of the key only if the call
        `writes` to any of them.
        """
        parts = [roles, backend, choices, thread_limit.threads, *shapes]
        for a in operands:
            if a is None:
                parts.append(None)
            elif type(a) is ndarray:
                parts += a.shape, a.strides, a.dtype, writes and a.flags.num
            else:
                metadata(operands, roles)
                return self.find(operands, roles, backend, choices, shapes, writes)
        key = tuple(parts)
        try:
            found = self.known.get(key)
        except TypeError:  # An argument cannot be hashed. Deciding raises an error that names it.
            arrays, name = metadata(operands, roles), backends.check(backend)
            request = CallMetadata(roles, arrays, [*shapes], name, thread_limit.threads)
            return self._decide(request, *choices)
        return found or self.known.keep(key, self._new(operands, roles, backend, choices, shapes))

    def _new(
        self,
        operands: list[Any],
        roles: Roles,
        backend: Any,
        choices: tuple[Hashable, ...],
        shapes: Sequence[Shape],
    ) -> T:
        backend = backends.check(backend)
        parts, numbers = [roles, backend, choices, *map(len, shapes)], [thread_limit.threads]
        for a in operands:
            if a is not None:
                flags = a.flags
                numbers += a.shape + a.strides
            parts.append(a if a is None else (a.ndim, a.dtype, flags.writeable, flags.owndata))
        for shape in shapes:
            numbers += shape
        kind, words = tuple(parts), sizes.pack(*numbers)

        def decide(numbers: list[int]) -> T:
            rest = iter(numbers[1:])

            def like(shape: Shape) -> Shape:
                return tuple(islice(rest, len(shape)))

            arrays = {
                name: array._replace(shape=like(array.shape), strides=like(array.strides))
                for name, array in metadata(operands, roles).items()
            }
            request = CallMetadata(roles, arrays, [*map(like, shapes)], backend, numbers[0])
            return self._decide(request, *choices)

        return self._kinds.fill(kind, words) or self._kinds.decide(kind, words, decide, backend)

    def clear(self) -> None:
        self.known.clear()
        self._kinds.clear()


class ArrayCall(NamedTuple):
    """A call whose shapes, strides and dtypes have been checked."""

    roles: Roles
    pairs: list[tuple[int, int, bool]]
    """The positions of two operands that must not overlap, and whether either may be a view."""
    fresh: list[tuple[int, Callable[[], Array]]]
    """The position of each result that has to be allocated, and the function that does so."""
    staged: StandIns | None
    runner: Runner

    def run(self, operands: list[Any]) -> None:
        """Checks for overlap and runs the call. The results are left in `operands`."""
        _, pairs, fresh, staged, runner = self
        for i, j, views in pairs:
            if operands[i] is operands[j] or (views and overlap(operands[i], operands[j])):
                self._check_coincide(operands, i, j)
        for slot, allocate in fresh:
            operands[slot] = allocate()
        if staged:
            staged.run(runner, operands)
        else:
            runner(*operands)

    def _check_coincide(self, operands: list[Any], i: int, j: int) -> None:
        roles = self.roles
        pair = OPERANDS[roles.step][i], OPERANDS[roles.step][j]
        allowed = pair in roles.may_coincide
        if operands[i].size and not (allowed and identical(operands[i], operands[j])):
            written, other = map(roles.label, pair)
            rule = f"be exactly {other} or apart from it" if allowed else "be apart from it"
            raise ValueError(f"{written} shares memory with {other}, but must {rule}")
