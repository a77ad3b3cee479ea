"""The text of a Triton kernel, written by calling formulas on its values."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np

from bnorm.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, DType
from bnorm.core.elementary import Elementary, extreme
from bnorm.core.term import COMPARISONS, TRANSCENDENTALS, Term

BYTE: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)

# Each dtype has one name in `triton.language`, and another in a kernel's signature.
_TYPES = {
    BOOL: ("int1", "u1"),
    BYTE: ("uint8", "u8"),
    INT32: ("int32", "i32"),
    UINT32: ("uint32", "u32"),
    INT64: ("int64", "i64"),
    FLOAT16: ("float16", "fp16"),
    BFLOAT16: ("bfloat16", "bf16"),
    FLOAT32: ("float32", "fp32"),
    FLOAT64: ("float64", "fp64"),
}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%"}
_OPERATORS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "shift": ">>"}
_OPERATORS |= {"lshift": "<<"}
_FORMS = {
    **{op: f"{{}} {symbol} {{}}" for op, symbol in _OPERATORS.items()},
    **{op: f"tl.{op}({{}})" for op in ("abs", "exp", "log", "erf", "sqrt")},
    "neg": "-{}",
    "not": "~{}",
    "fma": "tl.fma({}, {}, {})",
    "where": "tl.where({}, {}, {})",
}


class Value(Term):
    """A scalar or a block, whose operators each write a line of the kernel `k`. Triton broadcasts
    scalars and blocks against each other."""

    __slots__ = ("dtype", "k", "name")

    def __init__(self, k: Source, name: str, dtype: DType) -> None:
        self.k = k
        self.name = name
        self.dtype = dtype

    def __format__(self, spec: str) -> str:
        return self.name

    def primitive(self, op: str, *operands: Any) -> Self:
        conditions = operands[: op == "where"]
        typed = operands[len(conditions) :]
        dtype = next((o.dtype for o in typed if isinstance(o, Value)), self.k.real)
        values = [o if isinstance(o, Value) else self.k.number(o, dtype) for o in typed]
        if dtype.kind == "i" and op in ("add", "sub", "mul") and self.k.interpreted:
            # Looking for overflow would take most of the interpreter's time.
            name = self.k.emit("tl.{}({}, {}, False)".format(op, *values), dtype).name
        elif op == "div" and self._is_wider_than_x(dtype):
            inverse = self.k.emit(f"reciprocal({values[1]})", dtype)
            name = (values[0] * inverse).name
        elif op in ("minimum", "maximum"):
            name = extreme(op, *values).name
        elif op in TRANSCENDENTALS and op not in _FORMS:
            # libdevice has these, but the interpreter could not test them.
            name = getattr(Elementary(dtype == FLOAT64), op)(*values).name
        else:
            name = self.k.emit(_FORMS[op].format(*conditions, *values), dtype).name
        return type(self)(self.k, name, BOOL if op in COMPARISONS else dtype)

    def _is_wider_than_x(self, dtype: DType) -> bool:
        """Whether `dtype` is float64 while x's arithmetic is not. Such a value has digits to spare,
        and most GPUs compute it 32 or 64 times slower."""
        return dtype == FLOAT64 and self.k.real != FLOAT64

    def __pow__(self, exponent: Self | float) -> Self:
        if isinstance(exponent, float) and exponent == -0.5 and self._is_wider_than_x(self.dtype):
            return type(self)(self.k, self.k.emit(f"inverse_sqrt({self})", FLOAT64).name, FLOAT64)
        return super().__pow__(exponent)

    def __rshift__(self, other: Self | int) -> Self:
        return self.primitive("shift", self, other)

    def __lshift__(self, other: Self | int) -> Self:
        return self.primitive("lshift", self, other)

    def __floordiv__(self, other: Self | int) -> Self:
        return self.primitive("floordiv", self, other)

    def __mod__(self, other: Self | int) -> Self:
        return self.primitive("mod", self, other)

    def min(self, other: Self | int) -> Self:
        return self.primitive("minimum", self, other)

    def as_column(self) -> Value:
        return self.k.emit(f"{self}[:, None]", self.dtype)

    def with_last_axis(self) -> Value:
        """This two-dimensional block with a third axis, of length 1."""
        return self.k.emit(f"{self}[:, :, None]", self.dtype)

    def like(self, other: Value) -> Value:
        """This value broadcast against `other`."""
        return self.k.emit(f"tl.broadcast({self}, {other})[0]", self.dtype)

    def reshaped(self, *shape: int) -> Value:
        return self.k.emit(f"tl.reshape({self}, {list(shape)})", self.dtype)

    def flattened(self) -> Value:
        return self.k.emit(f"tl.reshape({self}, [{self}.numel])", self.dtype)

    def sum(self, axis: int) -> Value:
        return self.k.emit(f"total({self}, {axis})", self.dtype)

    def to(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        sizes = {dtype.itemsize, self.dtype.itemsize}
        if 2 in sizes and FLOAT32 not in (dtype, self.dtype):
            return self.to(FLOAT32).to(dtype)
        if self.k.interpreted and BFLOAT16 in (dtype, self.dtype):
            return self._by_bits(dtype)
        return self.k.emit(f"{self}.to(tl.{_TYPES[dtype][0]})", dtype)

    def _by_bits(self, dtype: DType) -> Value:
        """Converts between bfloat16 and float32 in integer arithmetic. The interpreter's own
        conversion truncates, where a GPU rounds to even."""
        if dtype == FLOAT32:
            bits = f"({self}.to(tl.uint16, bitcast=True).to(tl.uint32) << 16)"
            return self.k.emit(f"{bits}.to(tl.float32, bitcast=True)", dtype)
        wide = self.k.emit(f"{self}.to(tl.int32, bitcast=True)", INT32)
        bits = f"tl.where({self} != {self}, 0x7FC0, ({wide} + 0x7FFF + ({wide} >> 16 & 1)) >> 16)"
        return self.k.emit(f"{bits}.to(tl.int16).to(tl.bfloat16, bitcast=True)", dtype)


class Variable:
    """A value that a loop may change. Its shape and type stay those of the first."""

    def __init__(self, first: Value) -> None:
        self._k, self._dtype = first.k, first.dtype
        self._name = first.k.fresh_name("s")
        # Triton carries a variable through a loop only if a trial run of the body leaves another
        # value in it. Where two start out as one value, it would lose a copy from one to the other.
        self._k.statement(f"{self._name} = tl.where(True, {first}, {first})")

    def get(self) -> Value:
        return self._k.read(self._name, self._dtype)

    def set(self, value: Value) -> None:
        self._k.statement(f"{self._name} = {value}")


class Argument(NamedTuple):
    type: str
    alignment: int = 0
    """The alignment in bytes that the caller guarantees for a pointer, or 0 for none."""


class Source:
    """A kernel being written. Values that nothing uses, and their arguments, are left out."""

    def __init__(self, real: DType, *, interpreted: bool) -> None:
        self.real = real
        self.interpreted = interpreted
        self._arguments: dict[str, Argument] = {}
        self._entry: dict[str, Value] = {}
        self._lines: list[tuple[str | None, str]] = []
        self._known: dict[str, Value] = {}
        self._depth = 1
        self._names = 0

    def fresh_name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def statement(self, text: str, defines: str | None = None) -> None:
        self._lines.append((defines, "    " * self._depth + text))

    def read(self, expression: str, dtype: DType) -> Value:
        """Writes an expression anew, for a read of memory or a variable that may have changed."""
        name = self.fresh_name("v")
        self.statement(f"{name} = {expression}", name)
        return Value(self, name, dtype)

    def emit(self, expression: str, dtype: DType) -> Value:
        """Writes a pure expression, or returns its earlier value if that is still in scope."""
        if expression not in self._known:
            self._known[expression] = self.read(expression, dtype)
        return self._known[expression]

    def _at_entry(self, expression: str, dtype: DType) -> Value:
        if expression not in self._entry:
            self._entry[expression] = Value(self, self.fresh_name("c"), dtype)
        return self._entry[expression]

    def number(self, value: float, dtype: DType, shape: tuple[int, ...] = ()) -> Value:
        """A constant with a dtype, because Triton would take a bare Python float for float32."""
        text = repr(float(value) if dtype.kind == "f" else int(value))
        literal = text if math.isfinite(value) else f"float({text!r})"
        return self._at_entry(f"tl.full({list(shape)}, {literal}, tl.{_TYPES[dtype][0]})", dtype)

    def scalar(self, name: str, dtype: DType) -> Value:
        self._arguments[name] = Argument(_TYPES[dtype][1])
        # The interpreter ignores the signature, and goes by the Python value.
        return self._at_entry(f"tl.full([], {name}, tl.{_TYPES[dtype][0]})", dtype)

    def pointer(self, name: str, dtype: DType, alignment: int = 0) -> Pointer:
        self._arguments[name] = Argument(f"*{_TYPES[dtype][1]}", alignment)
        return Pointer(self, name, dtype)

    def arange(self, size: int, dtype: DType) -> Value:
        return self.emit(f"tl.arange(0, {size})", INT32).to(dtype)

    def any(self, conditions: Value) -> Value:
        """Whether any of `conditions` holds, which are a scalar or a one-dimensional block."""
        return (conditions.to(INT32) + self.number(0, INT32, (1,))).sum(0) > 0

    def barrier(self) -> None:
        self.statement("tl.debug_barrier()")

    @contextmanager
    def loop_while(self, counter: Variable, below: Value) -> Iterator[Value]:
        """Loops while `counter` is less than `below`, and leaves it to the body to move it. Triton
        3.6's interpreter cannot take a run-time `range`."""
        self.statement(f"while {counter._name} < {below}:")
        outside = self._depth, self._known.copy()
        self._depth += 1
        yield counter.get()
        self._depth, self._known = outside

    @contextmanager
    def loop(self, start: Value, stop: Value, step: int) -> Iterator[Value]:
        counter = Variable(start)
        with self.loop_while(counter, stop) as index:
            yield index
            counter.set(index + step)

    def finish(self, name: str) -> tuple[str, dict[str, Argument]]:
        """Returns the function's text, and its arguments in order."""
        entry = [(v.name, f"    {v} = {expression}") for expression, v in self._entry.items()]
        used: set[str] = set()
        kept = []
        for defines, line in reversed([*entry, *self._lines]):
            if defines is None or defines in used:
                used.update(re.findall(r"(?<![.\w])\w+\b(?!=)", line))
                kept.append(line)
        arguments = {name: kind for name, kind in self._arguments.items() if name in used}
        return "\n".join([f"def {name}({', '.join(arguments)}):", *reversed(kept), ""]), arguments


class Pointer(NamedTuple):
    k: Source
    name: str
    dtype: DType

    def moved(self, offset: Value) -> Pointer:
        """The pointer moved by a scalar `offset`, which is added once and not in every lane."""
        return self._replace(name=self.k.emit(f"{self.name} + {offset}", self.dtype).name)

    def load(self, offsets: Value, inside: Value) -> Value:
        """Loads the elements at `offsets`. Lanes that are not `inside` read as 0."""
        return self.k.read(f"tl.load({self.name} + {offsets}, mask={inside}, other=0)", self.dtype)

    def store(self, offsets: Value, inside: Value, value: Value) -> None:
        self.k.statement(
            f"tl.store({self.name} + {offsets}, {value.to(self.dtype)}, mask={inside})"
        )

    def set_bits(self, words: Value, inside: Value, bits: Value) -> None:
        """Sets `bits` atomically, in the 32-bit words at the offsets `words`."""
        places = f"{self.name}.to(tl.pointer_type(tl.int32)) + {words}"
        self.k.statement(f"tl.atomic_or({places}, {bits}, mask={inside}, sem='relaxed')")
