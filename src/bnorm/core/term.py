"""Arithmetic that is written once and runs on any kind of value.

A formula is a Python function over operators and `apply`. Called on NumPy arrays it computes;
called on a `Term` it does whatever that term's `primitive` does: record a graph, carry a
derivative, or emit code for a back end.
"""

# mypy does not see that `==` on a type variable bound to Term gives a Term.
# mypy: disable-error-code="comparison-overlap"

import math
import numbers
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import numpy as np


def _sigmoid(v: Any) -> Any:
    e = np.exp(-np.abs(v))
    return np.where(v >= 0, 1.0, e) / (1 + e)


# Every primitive, with its meaning in NumPy. A back end lowers exactly these.
PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "fma": lambda a, b, c: a * b + c,
    "abs": np.abs,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "softplus": lambda v: np.maximum(v, 0) + np.log1p(np.exp(-np.abs(v))),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "where": np.where,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
}
# Python's operators spell these, and so they serve any library's arrays.
_OPERATORS = ("add", "sub", "mul", "div", "neg", "fma", "lt", "le", "eq", "ne")
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
CONNECTIVES = frozenset({"and", "or", "not"})
TRANSCENDENTALS = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "softplus", "erf")


def arity(op: str) -> int:
    single = op in TRANSCENDENTALS or op in ("neg", "abs", "sqrt", "not")
    return 1 if single else 3 if op in ("fma", "where") else 2


def conditions_of(op: str) -> int:
    """How many of the primitive's first operands are conditions. The others are numbers."""
    return arity(op) if op in CONNECTIVES else int(op == "where")


def apply(op: str, *operands: Any) -> Any:
    """The primitive `op`, done by the first term among the operands, or else by NumPy."""
    for operand in operands:
        if isinstance(operand, Term):
            return operand.primitive(op, *operands)
    return PRIMITIVES[op](*operands)


class Term(ABC):
    """A value that is not known yet. Python's operators turn into calls of `primitive`."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes `np.float32(2) * term` reach `__rmul__`.

    @abstractmethod
    def primitive(self, op: str, *operands: Any) -> Self:
        """The result of `op` on the operands, which are terms of this kind or numbers."""

    def __add__(self, other: Self | float) -> Self:
        return self.primitive("add", self, other)

    def __radd__(self, other: float) -> Self:
        return self.primitive("add", other, self)

    def __sub__(self, other: Self | float) -> Self:
        return self.primitive("sub", self, other)

    def __rsub__(self, other: float) -> Self:
        return self.primitive("sub", other, self)

    def __mul__(self, other: Self | float) -> Self:
        return self.primitive("mul", self, other)

    def __rmul__(self, other: float) -> Self:
        return self.primitive("mul", other, self)

    def __truediv__(self, other: Self | float) -> Self:
        return self.primitive("div", self, other)

    def __rtruediv__(self, other: float) -> Self:
        return self.primitive("div", other, self)

    def __neg__(self) -> Self:
        return self.primitive("neg", self)

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Self:
        return self.primitive("abs", self)

    def __pow__(self, exponent: Self | float) -> Self:
        if isinstance(exponent, numbers.Real) and abs(exponent) < 2**64:
            whole, fraction = divmod(abs(float(exponent)), 1)
            if exponent == 0:
                return self.primitive("where", self == self, 1.0, self)
            if fraction == 0 or abs(exponent) == 0.5:
                power = self.primitive("sqrt", self) if fraction else self._power(int(whole))
                return 1 / power if exponent < 0 else power
        power = self.primitive("exp", self.primitive("log", self) * exponent)
        # At 0 the logarithm would make the derivative NaN. Above the first power it is 0.
        return self.primitive("where", (self == 0) & (self * 0 + exponent > 0), 0.0, power)

    def __rpow__(self, base: float) -> Self:
        if not base > 0:
            raise ValueError(f"the base of a power must be positive, but is {base!r}")
        return self.primitive("exp", self * math.log(base))

    def _power(self, exponent: int) -> Self:
        if exponent == 1:
            return self
        half = self._power(exponent // 2)
        return half * half * self if exponent % 2 else half * half

    def __lt__(self, other: Self | float) -> Self:
        return self.primitive("lt", self, other)

    def __le__(self, other: Self | float) -> Self:
        return self.primitive("le", self, other)

    def __gt__(self, other: Self | float) -> Self:
        return self.primitive("lt", other, self)

    def __ge__(self, other: Self | float) -> Self:
        return self.primitive("le", other, self)

    def __eq__(self, other: Self | float) -> Self:  # type: ignore[override]
        return self.primitive("eq", self, other)

    def __ne__(self, other: Self | float) -> Self:  # type: ignore[override]
        return self.primitive("ne", self, other)

    def __and__(self, other: Self | int) -> Self:
        return self.primitive("and", self, other)

    def __or__(self, other: Self | int) -> Self:
        return self.primitive("or", self, other)

    def __invert__(self) -> Self:
        return self.primitive("not", self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "Python cannot branch on a traced value; "
            "use bnorm.ops.where, minimum or maximum, and & or | between conditions"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("a traced value is not a Python number; use bnorm.ops in place of math")


def primitives_of(library: Any, **exceptions: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """Each primitive as a function of an array library that names its functions as NumPy does."""

    def find(op: str) -> Any:
        name = f"logical_{op}" if op in CONNECTIVES else op
        return PRIMITIVES[op] if op in _OPERATORS else getattr(library, name)

    return {op: exceptions.get(op) or find(op) for op in PRIMITIVES}


class ArrayTerm(Term):
    """An array of a framework. A subclass sets `functions` from `primitives_of` that framework."""

    __slots__ = ("array",)
    functions: ClassVar[Mapping[str, Callable[..., Any]]]

    def __init__(self, array: Any) -> None:
        self.array = array

    def primitive(self, op: str, *operands: Any) -> Self:
        arrays = [o.array if isinstance(o, ArrayTerm) else o for o in operands]
        return type(self)(self.functions[op](*arrays))


T = TypeVar("T", bound=Term)


def where(condition: T, if_true: T | float, if_false: T | float) -> T:
    result: T = apply("where", condition, if_true, if_false)
    return result


def fma(a: T, b: T | float, c: T | float) -> T:
    """`a * b + c`, rounded once where the hardware can."""
    result: T = apply("fma", a, b, c)
    return result


def magnitude(v: T) -> T:
    """Returns `abs(v)`, typed as a term, which mypy does not infer for the built-in."""
    result: T = apply("abs", v)
    return result


def sqrt(v: T) -> T:
    result: T = apply("sqrt", v)
    return result


def clip(v: T, low: T | float, high: T | float) -> T:
    """Limits `v` to [low, high]. NaN passes, and so does the derivative at both bounds."""
    raised = where(v < low, low, v)
    return where(raised > high, high, raised)
