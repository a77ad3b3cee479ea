"""Records the decisions for a kind of call once, with its sizes left open.

The checks, the layout classifier and the tilers are ordinary Python over integers. `record` runs
them once on `Size` objects instead, which carry the present call's numbers and note all that is
done with them. Arithmetic becomes a step. A branch becomes a condition: that a later call must go
the same way. The result is a `Recipe`, which gives the same answer for any numbers that meet its
conditions, and does not run the Python again.

Code that is recorded needs no care to be right, since whatever asks a size for its value makes that
value a condition. It only stays general if it does not branch on what changes from call to call, so
the tilers use `minimum`, `maximum` and `choose` from here.
"""

import dataclasses
import math
import operator
import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")

# What a step can do with up to three earlier values. Its position here is its code in a recipe.
OPERATIONS: dict[str, Callable[..., int]] = {
    "require": lambda value, expected: int(bool(value) == expected),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "less": lambda a, b: int(a < b),
    "equal": lambda a, b: int(a == b),
    "minimum": min,
    "maximum": max,
    "choose": lambda condition, a, b: a if condition else b,
    "lshift": operator.lshift,
    "floordiv": operator.floordiv,
    "gcd": math.gcd,
    "bit_length": int.bit_length,
}
_CODES = {name: code for code, name in enumerate(OPERATIONS)}
_SYMMETRIC = ("add", "mul", "and", "equal", "minimum", "maximum", "gcd")
# With this number as its second operand, an operation gives its first operand.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "lshift": 0}

# A step is one 64-bit word: its code, and the positions of its operands, in fields of this width.
FIELD_BITS = 16
WORD = 8


class RecipeHeader(NamedTuple):
    """The start of a recipe's words. The constants, the steps and the outputs' positions follow.

    Values have consecutive positions: first the inputs, then the constants, then one for each step.
    """

    inputs: int
    constants: int
    steps: int
    outputs: int


class _Recording:
    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.nodes: list[tuple[Any, ...]] = [("input",)] * inputs
        self.is_open = True
        self._positions: dict[tuple[Any, ...], int] = {}
        self._known_equal: dict[int, int] = {}

    def add(self, *node: Any) -> int:
        if not self.is_open:
            raise RuntimeError("a size was kept after its recording had ended")
        if (position := self._positions.get(node)) is None:
            position = self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return position

    def position(self, operand: Any) -> int:
        if type(operand) is not Size:
            return self.add("constant", operator.index(operand))
        position = operand.position
        while position in self._known_equal:
            position = self._known_equal[position]
        return position

    def _constant(self, position: int) -> int | None:
        node = self.nodes[position]
        return node[1] if node[0] == "constant" else None

    def step(self, name: str, operands: Sequence[Any], value: int) -> int:
        """Records a step and returns the position of its result. Trivial steps are folded away."""
        places = [self.position(operand) for operand in operands]
        if name in _SYMMETRIC:
            places.sort(key=lambda place: (self._constant(place) is not None, place))
        constants = [self._constant(place) for place in places]
        repeats = len(places) == 2 and places[0] == places[1]
        if None not in constants or (name == "mul" and 0 in constants):
            return self.add("constant", value)
        if repeats and name in ("equal", "less", "sub"):
            return self.add("constant", value)
        if name in _NEUTRAL and constants[1] == _NEUTRAL[name]:
            return places[0]
        return self.add(name, *places)

    def require(self, size: "Size") -> None:
        """Makes it a condition that `size` is as true or false as in the present call."""
        position = self.position(size)
        name, *operands = self.nodes[position]
        if name == "constant":
            return
        self.add("require", position, self.add("constant", int(bool(size.value))))
        if name == "equal" and size.value:
            earlier, later = operands
            if self._constant(later) is None:
                self._known_equal[later] = earlier
            else:
                self._known_equal[earlier] = later

    def words(self, outputs: list[int]) -> list[int]:
        """Encodes the recipe. Its conditions come first, so that a mismatch is found early."""
        conditions = [i for i, node in enumerate(self.nodes) if node[0] == "require"]
        first = self._needed_for(conditions)
        ordered = sorted(first) + sorted(self._needed_for(outputs) - first)
        constants = [i for i in ordered if self.nodes[i][0] == "constant"]
        steps = [i for i in ordered if self.nodes[i][0] in OPERATIONS]
        moved = {old: new for new, old in enumerate([*range(self.inputs), *constants, *steps])}
        words = [*RecipeHeader(self.inputs, len(constants), len(steps), len(outputs))]
        words += (self.nodes[i][1] for i in constants)
        for name, *operands in map(self.nodes.__getitem__, steps):
            fields = enumerate([_CODES[name], *map(moved.__getitem__, operands)])
            words.append(sum(field << FIELD_BITS * i for i, field in fields))
        return words + [moved[i] for i in outputs]

    def _needed_for(self, positions: list[int]) -> set[int]:
        needed = set(positions)
        for position in reversed(range(len(self.nodes))):
            if position in needed and self.nodes[position][0] in OPERATIONS:
                needed.update(self.nodes[position][1:])
        return needed


def _apply(name: str, *operands: Any) -> Any:
    recording = None
    values = []
    for operand in operands:
        if type(operand) is Size:
            recording, operand = operand.recording, operand.value
        values.append(operand)
    value = OPERATIONS[name](*values)
    if recording is None:
        return value
    return Size(recording, recording.step(name, operands, value), value)


def _operator(name: str, *, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | Size):
            return NotImplemented
        return _apply(name, other, self) if swapped else _apply(name, self, other)

    return method


class Size:
    """An integer whose arithmetic is recorded. A comparison gives one that is 0 or 1."""

    __slots__ = ("position", "recording", "value")

    def __init__(self, recording: _Recording, position: int, value: int) -> None:
        self.recording, self.position, self.value = recording, position, value

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __and__ = __rand__ = _operator("and")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swapped=True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __eq__ = _operator("equal")

    def __ne__(self, other: Any) -> Any:
        return 1 - (self == other) if isinstance(other, int | Size) else NotImplemented

    def __le__(self, other: Any) -> Any:
        return 1 - (self > other)

    def __ge__(self, other: Any) -> Any:
        return 1 - (self < other)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return _apply("maximum", self, -self)

    def bit_length(self) -> Any:
        return _apply("bit_length", self)

    def __bool__(self) -> bool:
        self.recording.require(self)
        return bool(self.value)

    def __index__(self) -> int:
        self.recording.require(self == self.value)
        return self.value

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __repr__(self) -> str:
        """Adds no condition, since it serves an error's message, after which no recipe is kept."""
        return repr(self.value)


def minimum(a: int, b: int) -> int:
    result: int = _apply("minimum", a, b)
    return result


def maximum(a: int, b: int) -> int:
    result: int = _apply("maximum", a, b)
    return result


def gcd(first: int, *others: int) -> int:
    for other in others:
        first = _apply("gcd", first, other)
    return first


def choose(condition: Any, if_true: int, if_false: int) -> int:
    if type(condition) is not Size:
        return if_true if condition else if_false
    result: int = _apply("choose", condition, if_true, if_false)
    return result


class _Later:
    """The result of a call that is made anew for each set of numbers."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments = function, arguments


def _parts(value: Any) -> Iterable[Any]:
    """The items of a container that a recipe looks into. Any other object must hold no size."""
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return value.values()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return ()


def _holds_sizes(value: Any) -> bool:
    return type(value) in (Size, _Later) or any(map(_holds_sizes, _parts(value)))


def later(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)` with plain integers. While recording, it can only be passed on."""
    if not _holds_sizes(arguments):
        return function(*arguments)
    return _Later(function, arguments)  # type: ignore[return-value]


def pack(*numbers: int) -> bytes:
    """The numbers as 64-bit words."""
    return array("q", numbers).tobytes()


def packed(numbers: Iterable[int]) -> bytes:
    """Does `pack` for sizes. A recipe writes them in place, without making an integer of each."""
    return later(pack, *numbers)


class _Builder:
    """Writes the Python function that puts a recipe's outputs in their places in a result."""

    def __init__(self) -> None:
        self.integers: list[Any] = []
        self.in_words: list[Any] = []
        self._objects: dict[str, Any] = {"new": tuple.__new__}
        self._lines: list[str] = []
        self._names: dict[int, str] = {}

    def _object(self, value: Any) -> str:
        name = f"object{len(self._objects)}"
        self._objects[name] = value
        return name

    def _listed(self, values: Iterable[Any]) -> str:
        return "".join(f"{self._name(value)}, " for value in values)

    def _name(self, value: Any) -> str:
        if type(value) is Size:
            self.integers.append(value)
            return f"integers[{len(self.integers) - 1}]"
        if not _holds_sizes(value):
            return self._object(value)
        if id(value) not in self._names:
            expression = self._expression(value)
            self._names[id(value)] = name = f"value{len(self._lines)}"
            self._lines.append(f"{name} = {expression}")
        return self._names[id(value)]

    def _expression(self, value: Any) -> str:
        if type(value) is _Later and value.function is pack:
            start = WORD * len(self.in_words)
            self.in_words += value.arguments
            return f"outputs[{start}:{WORD * len(self.in_words)}]"
        if type(value) is _Later:
            return f"{self._object(value.function)}({self._listed(value.arguments)})"
        if type(value) is dict:
            items = (f"{self._object(key)}: {self._name(item)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        parts = self._listed(_parts(value))
        if type(value) in (tuple, list):
            return f"({parts})" if type(value) is tuple else f"[{parts}]"
        if isinstance(value, tuple):
            return f"new({self._object(type(value))}, ({parts}))"
        return f"{self._object(type(value))}({parts})"

    def function(self, result: Any) -> Callable[[bytes], Any]:
        """Compiles the function. It takes the words of `in_words`, then those of `integers`."""
        returned = self._name(result)
        unpack = self._object(struct.Struct(f"{len(self.integers)}q").unpack_from)
        first = f"integers = {unpack}(outputs, {WORD * len(self.in_words)})"
        body = "\n    ".join([first, *self._lines, f"return {returned}"])
        exec(f"def build(outputs):\n    {body}", self._objects)
        build: Callable[[bytes], Any] = self._objects.pop("build")
        return build


class Recipe(NamedTuple, Generic[T]):
    words: bytes
    """The steps from a call's numbers to the outputs; see `RecipeHeader`."""
    build: Callable[[bytes], T]
    """Makes the result from the outputs of those steps."""


def record(decide: Callable[[list[int]], T], numbers: Sequence[int]) -> tuple[T, Recipe[T]]:
    """Returns `decide(numbers)`, and the recipe that repeats the decision for other numbers.

    The result may hold sizes in tuples, lists, dicts and dataclasses, and through `later`.
    """
    recording = _Recording(len(numbers))
    inputs: list[Any] = [Size(recording, i, number) for i, number in enumerate(numbers)]
    try:
        builder = _Builder()
        build = builder.function(decide(inputs))
        outputs = builder.in_words + builder.integers
        words = recording.words([recording.position(output) for output in outputs])
    finally:
        recording.is_open = False
    values = (output.value if type(output) is Size else output for output in outputs)
    return build(pack(*values)), Recipe(pack(*words), build)
