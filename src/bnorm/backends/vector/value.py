"""Scalars and vectors in generated code, and the lowering of the primitives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from llvmlite import ir

from bnorm.backends.vector import elementary
from bnorm.backends.vector.types import INT32, llvm_type, suffix
from bnorm.core.dtypes import BOOL, FLOAT32, DType
from bnorm.core.elementary import extreme
from bnorm.core.term import TRANSCENDENTALS, Term

if TYPE_CHECKING:
    from bnorm.backends.vector.builder import Builder

_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
# llvmlite names the integer instructions as the primitives are named, but for Python's keywords.
_INTEGER_INSTRUCTIONS = {"and": "and_", "or": "or_", "not": "not_"}
_PREDICATES = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
# `fmuladd` is the one fused form that never turns into a library call.
_INTRINSICS = {
    "fma": "fmuladd",
    "sqrt": "sqrt",
    "abs": "fabs",
    "copysign": "copysign",
    "saturating_add": "sadd.sat",
    "unsigned_saturating_sub": "usub.sat",
    "unsigned_max": "umax",
}


class Value(Term):
    """A scalar, or a vector of `lanes` elements, whose operators emit code.

    A Python number or a scalar that is combined with a vector is repeated in every lane.
    """

    __slots__ = ("b", "dtype", "ir", "lanes")

    def __init__(self, b: Builder, value: Any, dtype: DType, lanes: int = 1) -> None:
        self.b = b
        self.ir = value
        self.dtype = dtype
        self.lanes = lanes

    def primitive(self, op: str, *operands: Any) -> Self:
        b = self.b
        lanes = max(o.lanes for o in operands if isinstance(o, Value))
        typed = operands[1:] if op == "where" else operands
        dtype = next(o.dtype for o in typed if isinstance(o, Value))
        values = [b.value(o, dtype, lanes) for o in typed]
        args = [value.ir for value in values]
        is_float = dtype.kind == "f"

        if op in TRANSCENDENTALS:
            result = elementary.lower(op, *values).ir
        elif op == "where":
            result = b.ir.select(operands[0].ir, *args)
        elif op in ("minimum", "maximum"):
            result = extreme(op, *values).ir
        elif op in _PREDICATES:
            compare = b.ir.fcmp_unordered if op == "ne" else b.ir.fcmp_ordered
            result = (compare if is_float else b.ir.icmp_signed)(_PREDICATES[op], *args)
            dtype = BOOL
        elif op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.{suffix(dtype, lanes)}"
            result = b.intrinsic(name, args[0].type, *args)
        else:
            instruction = _FLOAT_INSTRUCTIONS[op] if is_float else _INTEGER_INSTRUCTIONS.get(op, op)
            result = getattr(b.ir, instruction)(*args)
        return type(self)(b, result, dtype, lanes)

    # Division and shifts are unsigned.

    def __floordiv__(self, other: Self | int) -> Self:
        return self.primitive("udiv", self, other)

    def __mod__(self, other: Self | int) -> Self:
        return self.primitive("urem", self, other)

    def __lshift__(self, other: Self | int) -> Self:
        return self.primitive("shl", self, other)

    def __rshift__(self, other: Self | int) -> Self:
        return self.primitive("lshr", self, other)

    def min(self, other: Self | float) -> Self:
        return self.primitive("minimum", self, other)

    def max(self, other: Self | float) -> Self:
        return self.primitive("maximum", self, other)

    def with_sign_of(self, other: Self) -> Self:
        return self.primitive("copysign", self, other)

    def to(self, dtype: DType) -> Value:
        """The same number in another type. Narrow integers widen as unsigned."""
        if dtype == self.dtype:
            return self
        wider = self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize
        if dtype.kind != "f":
            cast = "zext" if wider else "trunc"
        elif self.dtype.kind == "f":
            cast = "fpext" if wider else "fptrunc"
        else:
            cast = "uitofp" if self.dtype == BOOL else "sitofp"
        return self._cast(cast, dtype, self.lanes)

    def view(self, dtype: DType) -> Value:
        """The same bits as another type, in as many lanes as they fill. Low bits come first."""
        return self._cast("bitcast", dtype, self.lanes * self.dtype.itemsize // dtype.itemsize)

    def _cast(self, instruction: str, dtype: DType, lanes: int) -> Value:
        result = getattr(self.b.ir, instruction)(self.ir, llvm_type(dtype, lanes))
        return Value(self.b, result, dtype, lanes)

    def repeated(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, "vectors of different lengths do not combine"
        empty = ir.Constant(llvm_type(self.dtype, lanes), ir.Undefined)
        first = self.b.ir.insert_element(empty, self.ir, llvm_type(INT32)(0))
        return Value(self.b, first, self.dtype, lanes).pick([0] * lanes)

    def pick(self, indices: list[int], other: Value | None = None) -> Value:
        """The lanes at `indices`, where the lanes of `other` are numbered after this vector's."""
        if len(indices) == 1:
            picked = self.b.ir.extract_element(self.ir, llvm_type(INT32)(indices[0]))
        else:
            order = ir.Constant(llvm_type(INT32, len(indices)), indices)
            picked = self.b.ir.shuffle_vector(self.ir, (self if other is None else other).ir, order)
        return Value(self.b, picked, self.dtype, len(indices))

    def fenced(self) -> Value:
        """The same vector. At no cost, LLVM merges nothing that made it with what uses it."""
        floats = self.view(FLOAT32)
        name = f"llvm.arithmetic.fence.{suffix(FLOAT32, floats.lanes)}"
        fenced = self.b.intrinsic(name, floats.ir.type, floats.ir)
        return Value(self.b, fenced, FLOAT32, floats.lanes).view(self.dtype)

    def sum(self) -> Value:
        """The sum of the lanes. It adds halves, so the order of the additions is fixed."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        return (self.pick(list(range(half))) + self.pick(list(range(half, self.lanes)))).sum()

    def any(self) -> Value:
        name = f"llvm.vector.reduce.or.{suffix(BOOL, self.lanes)}"
        return Value(self.b, self.b.intrinsic(name, llvm_type(BOOL), self.ir), BOOL)
