"""Recognizing an activation that a model writes as a formula, such as `x * torch.sigmoid(a * x)`.

Code that is shown to have no effects runs on a stand-in, which records what is computed from it.
The result is remembered for the numbers that the code has read from its module.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import nn

from bnorm import activations
from bnorm.core.activation import CUSTOM, record_callable
from bnorm.core.derivative import clamped
from bnorm.core.term import Term, apply, where
from bnorm.torch import compat, context, patches
from bnorm.torch.dispatch.regions.library import constant
from bnorm.torch.fusion import effects
from bnorm.torch.fusion.effects import RefusedError
from bnorm.torch.options import Act, as_act
from bnorm.utilities.cache import REMEMBERED, Cache

_PLAIN = (bool, int, float, str, type(None))
_UNCHANGING = (*_PLAIN, ModuleType, FunctionType, BuiltinFunctionType)
_DEEPEST_CHILD = 3


@functools.cache
def _passes_at_limits(has_min: bool, has_max: bool) -> bool:
    """Whether `clamp` passes the gradient at its limits. PyTorch's versions differ in that."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        limits = (0, 1) if has_min and has_max else (0, None) if has_min else (None, 0)
        node: Any = x.clamp(*limits).grad_fn
        return bool(node(torch.ones_like(x)))


def _clamp(v: Any, min: Any = None, max: Any = None) -> Any:
    if any(isinstance(limit, Term) for limit in (min, max)):
        raise RefusedError
    passes = _passes_at_limits(min is not None, max is not None)
    v = v if min is None else where(v < min if passes else v <= min, min, v)
    return v if max is None else where(v > max if passes else v >= max, max, v)


def _softplus(v: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    return where(v * beta > threshold, v, apply("softplus", v * beta) / beta)


def _power(v: Any, exponent: Any) -> Any:
    if exponent not in (2, 3):
        raise RefusedError
    return v * v if exponent == 2 else v * v * v


# What each of PyTorch's functions and methods of that name computes.
_MEANINGS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": operator.abs,
    "pow": _power,
    "clamp": _clamp,
    "softplus": _softplus,
    "exp": lambda v: apply("exp", v),
    "erf": lambda v: apply("erf", v),
    "hardsigmoid": lambda v: clamped(v + 3, 0, 6) / 6,
    "hardtanh": lambda v, min_val=-1.0, max_val=1.0: clamped(v, min_val, max_val),
    **{n: activations.BUILT_IN[n] for n in ("relu", "relu6", "tanh", "sigmoid", "silu", "mish")},
    "hardswish": activations.BUILT_IN["hardswish"],
}
_NAMES = [name + ending for name in _MEANINGS for ending in ("", "_")]
_PATCHES = patches.Functions(("nn.functional.", "", "Tensor."), *_NAMES, "__add__", "__mul__")
_FUNCTIONS = (getattr(owner, name, None) for owner in (torch, F) for name in _NAMES)
_VOCABULARY = effects.Vocabulary((*filter(None, _FUNCTIONS), float), tuple(_NAMES))

# An expression is the input, a number, or a name with its operands and its keywords.
Expression = Any
_INPUT = "input"


class _StandIn:
    """It takes the place of a tensor, and notes the expression that it stands for."""

    def __init__(self, expression: Expression) -> None:
        self.expression = expression

    def _refuse(self, *others: Any) -> NoReturn:
        raise RefusedError

    # Python would answer these by itself.
    __eq__ = __ne__ = __bool__ = _refuse

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _applied(func.__name__, *args, **kwargs or {})


def _expression_of(operand: Any) -> Expression:
    if type(operand) not in (_StandIn, int, float, type(None)):
        raise RefusedError
    return operand.expression if isinstance(operand, _StandIn) else operand


def _applied(name: str, *operands: Any, inplace: bool = False, **keywords: Any) -> _StandIn:
    given = [*map(_expression_of, operands)]
    if (meaning := name.removesuffix("_")) in ("add", "mul"):
        given.sort(key=repr)
    expression = meaning, tuple(given), tuple((k, _expression_of(v)) for k, v in keywords.items())
    if meaning == "hardtanh" and (*given[1:], *keywords.values()) == (0, 6):
        expression = "relu6", (given[0],), ()
    if meaning == "mul" and 1 in given:
        expression = given[1 - given.index(1)]
    if not (inplace or name.endswith("_")):
        return _StandIn(expression)
    changed: _StandIn = operands[0]
    changed.expression = expression
    return changed


def _method(name: str, is_reflected: bool = False) -> Callable[..., _StandIn]:
    return lambda *given, **keywords: _applied(
        name, *given[:: -1 if is_reflected else 1], **keywords
    )


for _name in _NAMES:
    setattr(_StandIn, _name, _method(_name))
for _name, _special in zip(
    ("add", "sub", "mul", "div"), ("add", "sub", "mul", "truediv"), strict=True
):
    setattr(_StandIn, f"__{_special}__", _method(_name))
    setattr(_StandIn, f"__r{_special}__", _method(_name, is_reflected=True))
for _name in ("neg", "pow"):
    setattr(_StandIn, f"__{_name}__", _method(_name))


def _evaluated(expression: Expression, v: Any) -> Any:
    if not isinstance(expression, tuple):
        return v if expression == _INPUT else expression
    name, operands, keywords = expression
    named = {key: _evaluated(value, v) for key, value in keywords}
    return _MEANINGS[name](*(_evaluated(operand, v) for operand in operands), **named)


def _built_in() -> dict[Expression, str]:
    """The usual spellings of the activations that have kernels by name."""
    x: Any = _StandIn(_INPUT)
    spellings = {
        "silu": [x * x.sigmoid()],
        "mish": [x * x.softplus().tanh()],
        "hardswish": [x * (x + 3).relu6() / 6, x * ((x + 3).relu6() / 6), x * x.hardsigmoid()],
    }
    return {own.expression: name for name in spellings for own in spellings[name]}


_BUILT_IN = _built_in()
_recognized: Cache[Any, tuple[Act | None]] = Cache(REMEMBERED)


def _traced(callee: Any, args: Any, kwargs: Any) -> Act | None:
    try:
        expression = callee(_StandIn(_INPUT), *args, **kwargs).expression
        if expression in _BUILT_IN:
            return as_act(_BUILT_IN[expression])._replace(keeps_output=False)  # type: ignore[union-attr]
        graph, constants = record_callable(lambda v: _evaluated(expression, v))
    except Exception:  # If it is an error of the code's own, the real call will raise it again.
        return None
    return None if expression == _INPUT else Act(CUSTOM, constants, graph)


@compat.constant_for_any_module
def _attributes(callee: Any) -> tuple[tuple[int, ...], tuple[tuple[str, bool], ...]] | None:
    """What identifies the callee's code, and each attribute of its module that it uses, with
    whether it does more than call that. It is None unless the code has no effects."""
    proof = effects.proof_of(callee, _VOCABULARY)
    if proof is None or proof.super_classes or _PATCHES.are_patched():
        return None
    if not all(type(value) in _UNCHANGING or value is float for value in proof.values):
        return None  # What another object or an enclosing function holds may change unseen.
    read = Counter(proof.attributes) - Counter(proof.children)
    return (proof.number,), tuple((name, name in read) for name in proof.attributes)


def _key(callee: Any, depth: int = 0) -> tuple[Any, ...] | None:
    """All that the callee's result depends on but its arguments, or None if that is not known."""
    if depth > _DEEPEST_CHILD or (found := _attributes(callee)) is None:
        return None
    key: tuple[Any, ...] = found[0]
    for name, is_read in found[1]:
        if isinstance(value := getattr(callee, name, None), nn.Module):
            is_plain = not is_read and compat.runs_only_forward(value)
            # Reading it makes the compiler guard it, as another child may have its own.
            is_plain = is_plain and getattr(value.forward, "__func__", None) is type(value).forward
            if (value := _key(value, depth + 1) if is_plain else None) is None:
                return None
        elif type(value) not in _PLAIN:
            return None
        key = (*key, value)
    return key


@compat.constant_for_any_module
def _activation(callee: Any, key: Any, args: Any, keywords: Any) -> Any:
    whole = key, args, keywords
    found = _recognized.get(whole) or _recognized.keep(
        whole, (_traced(callee, args, dict(keywords)),)
    )
    return found[0]


def activation_of(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Act | None:
    """What a function, or a module without hooks, computes of each value, if that can be shown."""
    are_plain = all([type(value) in _PLAIN for value in (*args, *kwargs.values())])  # noqa: C419
    if not (are_plain and effects.may_have_proof(callee)) or (key := _key(callee)) is None:
        return None
    given = key, args, tuple(kwargs.items())
    found: Act | None = _activation(
        callee, *(constant(given) if context.is_dynamo_compiling() else given)
    )
    return found
