"""Recognizing a frozen norm by what its `forward` computes, whatever its class is called.

The code has to be a fixed formula: no branch, no store, and no name beyond the norm's vectors and
a few functions of algebra. Two such formulas that agree on random input agree on all input.
"""

import dis
import functools
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import torch

from bnorm.torch.fusion import entries
from bnorm.utilities.cache import REMEMBERED

_VECTORS = ("running_mean", "running_var", "weight", "bias")
_NAMES = {*_VECTORS, "eps", "torch", "reshape", "view", "unsqueeze", "sqrt", "rsqrt"}
_OPCODE_PREFIXES = (
    *("LOAD_", "STORE_FAST", "BUILD_", "LIST_EXTEND", "UNARY_NEGATIVE", "BINARY_SUBSCR"),
    *("PUSH_NULL", "PRECALL", "CALL", "RETURN_VALUE", "RESUME", "NOP"),
)
_OPERATORS = ("+", "-", "*", "/", "**", "[]")
# The probe's `self.eps`. Any value will do that no `forward` has as a constant.
_ATTRIBUTE_EPS = 0.0371
_TOLERANCE = 1e-11


def _is_formula(code: CodeType) -> bool:
    return (
        "running_var" in code.co_names
        and _NAMES.issuperset(code.co_names)
        and code.co_argcount == 2
        and not code.co_freevars
        and all(
            step.argrepr in _OPERATORS
            if step.opname == "BINARY_OP"
            else step.opname.startswith(_OPCODE_PREFIXES)
            for step in dis.get_instructions(code)
        )
    )


def _normalizes(forward: FunctionType, eps: float) -> bool:
    """Whether `forward` computes a frozen norm with this `eps`, on one random input."""
    generator = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=generator, dtype=torch.float64, device="cpu")
    x, (mean, spread, weight, bias) = draw(2, 7, 3, 5), draw(4, 7)
    # Variances of every size show an eps of any size.
    var = spread.square() * torch.logspace(-14, 4, 7, dtype=torch.float64, device="cpu")
    vectors = dict(zip(_VECTORS, (mean, var, weight, bias), strict=True))
    expected = ((x.movedim(1, -1) - mean) / (var + eps).sqrt() * weight + bias).movedim(-1, 1)
    try:
        y = forward(SimpleNamespace(**vectors, eps=_ATTRIBUTE_EPS), x)
        return y.shape == x.shape and torch.allclose(y, expected, _TOLERANCE, _TOLERANCE)
    except (AttributeError, IndexError, RuntimeError, TypeError):
        return False


@functools.lru_cache(REMEMBERED)
def _eps_of(forward: FunctionType, code: CodeType) -> float | None:
    """The eps with which `forward` normalizes, or None if it is no frozen norm.

    `_ATTRIBUTE_EPS` means that it reads `self.eps`. `code` keeps the cache right after a reload.
    """
    if not _is_formula(code):
        return None
    constants = [value for value in code.co_consts if type(value) is float and value > 0]
    candidates = [_ATTRIBUTE_EPS, *constants, 0.0]
    return next((eps for eps in candidates if _normalizes(forward, eps)), None)


def frozen_norm(forward: Any) -> tuple[bool, float | None]:
    """Whether `forward` normalizes 4-D input with fixed statistics, and any eps built into it."""
    eps = _eps_of(forward, entries.code_of(forward)) if isinstance(forward, FunctionType) else None
    return eps is not None, None if eps == _ATTRIBUTE_EPS else eps
