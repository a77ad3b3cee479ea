"""Writes GLSL functions by calling formulas on `Expression`s, which record what is done to them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from bnorm.core.elementary import Elementary, extreme
from bnorm.core.term import COMPARISONS, CONNECTIVES, TRANSCENDENTALS, Term

# Longer expressions, and those that are used twice, get a name.
LONGEST_INLINE = 48

_ARITHMETIC = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "fma": "{} * {} + {}",
}
_SCALAR = _ARITHMETIC | {
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "and": "{} && {}",
    "or": "{} || {}",
    "not": "!{}",
    "where": "{} ? {} : {}",
}
# With a boolean vector `mix` selects, so that a NaN on the other side does no harm.
_VECTOR = _ARITHMETIC | {
    "lt": "lessThan({}, {})",
    "le": "lessThanEqual({}, {})",
    "eq": "equal({}, {})",
    "ne": "notEqual({}, {})",
    "and": "bvec4(ivec4({}) & ivec4({}))",
    "or": "bvec4(ivec4({}) | ivec4({}))",
    "not": "not({})",
    "where": "mix({2}, {1}, {0})",
}
# GLSL's own tanh has no bound on its error, and may give NaN far from 0.
_BUILT_IN = ("abs", "sqrt", "exp", "log", "isnan")


def literal(value: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if np.isnan(single):
        return "uintBitsToFloat(0x7fc00000u)"
    # GLSL ES 3.00 takes a literal that is too large for infinity.
    return str(single).replace("inf", "1e39")


class Expression(Term):
    __slots__ = ("functions", "op", "operands")

    def __init__(
        self, functions: Functions, op: str, operands: tuple[Expression, ...] = ()
    ) -> None:
        """Without operands, `op` is a name or a literal."""
        self.functions, self.op, self.operands = functions, op, operands

    def primitive(self, op: str, *operands: Any) -> Self:
        functions = self.functions
        terms = [o if isinstance(o, Expression) else functions.number(o) for o in operands]
        if op in ("minimum", "maximum"):
            return extreme(op, *terms)  # type: ignore[return-value]
        if op == "ne" and terms[0] is terms[1]:
            op, terms = "isnan", terms[:1]
        elif op in TRANSCENDENTALS and op not in _BUILT_IN:
            definition = functools.partial(getattr(Elementary, op), _Calling(wide=False))
            op = functions.define(f"stable_{op}", definition)
        return type(self)(functions, op, tuple(terms))


class _Calling(Elementary[Expression]):
    """Where one function needs another it calls it, instead of repeating its text."""

    def expm1(self, v: Expression) -> Expression:
        return v.primitive("expm1", v)

    def log1p(self, v: Expression) -> Expression:
        return v.primitive("log1p", v)


def _in_order(result: Expression) -> Iterator[Expression]:
    """Each once, and after its operands."""
    seen, stack = set(), [(result, False)]
    while stack:
        expression, ready = stack.pop()
        if ready:
            yield expression
        elif id(expression) not in seen:
            seen.add(id(expression))
            stack += [(expression, True), *((o, False) for o in reversed(expression.operands))]


class Functions:
    """Functions of one value of `type`, which is "float" or "vec4"."""

    def __init__(self, type: str) -> None:
        self.type = type
        self._forms = _SCALAR if type == "float" else _VECTOR
        self.texts: dict[str, str] = {}
        """Each comes after those that it calls."""

    def number(self, value: float) -> Expression:
        text = literal(value)
        if self.type == "vec4":
            return Expression(self, f"vec4({text})")
        return Expression(self, f"({text})" if text.startswith("-") else text)

    def define(self, name: str, function: Callable[[Expression], Any]) -> str:
        if name not in self.texts:
            body = "".join(f"    {line};\n" for line in self._body(function(Expression(self, "v"))))
            self.texts[name] = f"{self.type} {name}({self.type} v) {{\n{body}}}\n"
        return name

    def _body(self, result: Expression) -> Iterator[str]:
        order = list(_in_order(result))
        uses = Counter(id(operand) for expression in order for operand in expression.operands)
        texts: dict[int, str] = {}
        bare: set[int] = set()
        names = 0
        for e in order:
            form = self._forms.get(e.op, f"{e.op}({{}})") if e.operands else e.op
            is_call = form.endswith(")") or not e.operands
            operands = (
                f"({texts[id(o)]})" if id(o) in bare and not is_call else texts[id(o)]
                for o in e.operands
            )
            text = form.format(*operands)
            if e.operands and e is not result and (uses[id(e)] > 1 or len(text) > LONGEST_INLINE):
                is_condition = e.op in (*COMPARISONS, *CONNECTIVES, "isnan")
                kind = {"float": "bool", "vec4": "bvec4"}[self.type] if is_condition else self.type
                names += 1
                yield f"{kind} t{names} = {text}"
                text = f"t{names}"
            elif not is_call:
                bare.add(id(e))
            texts[id(e)] = text
        yield f"return {texts[id(result)]}"
