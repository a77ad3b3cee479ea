"""Recognizing PyTorch's activations, by the identity of the function that would run."""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bnorm.torch import patches
from bnorm.torch.options import Act

# For backward, PyTorch keeps the output of these.
_KEEP_OUTPUT = ("relu", "tanh", "sigmoid")
_KEEP_OUTPUT_IF_IN_PLACE = ("leaky_relu", "elu", "selu")
_NUMBERS = (int, float)
_RELU6 = Act("relu6")
# This stands for a PReLU, whose slopes take the place of the constant.
LEAKY = Act("leaky_relu", (0.0,))
_PRELUS = patches.stock_forwards(nn.PReLU)
_PRELU_FUNCTIONS = [f for f in (F.prelu, torch.prelu) if patches.is_stock(f, "prelu")]


def _act(name: str, *constants: Any, inplace: Any = False) -> Act | None:
    """Return the activation of that name, or None if a constant is not a plain number."""
    if not all(type(c) in _NUMBERS for c in constants):
        return None
    # The output tells the side of the kink only if the constants are positive.
    overwrites = (
        name in _KEEP_OUTPUT_IF_IN_PLACE and bool(inplace) and all(c > 0 for c in constants)
    )
    return Act(name, tuple(float(c) for c in constants), None, name in _KEEP_OUTPUT or overwrites)


def _hardtanh(min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Act | None:
    if type(min_val) not in _NUMBERS or type(max_val) not in _NUMBERS or min_val > max_val:
        return None
    return _RELU6 if min_val == 0 and max_val == 6 else _act("hardtanh", min_val, max_val)


def _leaky_relu(negative_slope: Any = 0.01, inplace: bool = False) -> Act | None:
    return _act("leaky_relu", negative_slope, inplace=inplace)


def _elu(alpha: Any = 1.0, inplace: bool = False) -> Act | None:
    return _act("elu", alpha, inplace=inplace)


def _gelu(*, approximate: Any = "none") -> Act | None:
    if approximate == "tanh":
        return Act("gelu_tanh")
    return Act("gelu") if approximate == "none" else None


def _fixed(name: str) -> Callable[..., Act | None]:
    """Return the entry of `_BY_PLACE` for an activation that has no constants."""
    usual, in_place = _act(name), _act(name, inplace=True)
    return lambda inplace=False: in_place if inplace else usual


def _fixed_module(name: str) -> Callable[[Any], Act | None]:
    """Return the entry of `_BY_CLASS` for an activation that has no constants."""
    usual, in_place = _act(name), _act(name, inplace=True)
    return (
        (lambda module: usual) if usual == in_place else lambda m: in_place if m.inplace else usual
    )


_FIXED = ("relu", "relu6", "selu", "silu", "mish", "hardswish", "tanh", "sigmoid")
# These activations are also methods of a tensor, as in `x.relu()`.
METHODS = ("relu", "relu_", "tanh", "tanh_", "sigmoid", "sigmoid_")

# Each entry takes the function's arguments after the first, and returns the activation or None.
_BY_PLACE: dict[tuple[Any, str], Callable[..., Act | None]] = {
    **{(F, name): _fixed(name) for name in _FIXED},
    **{(owner, name): _fixed(name.rstrip("_")) for name in METHODS for owner in (torch, Tensor)},
    (F, "hardtanh"): _hardtanh,
    (F, "leaky_relu"): _leaky_relu,
    (F, "elu"): _elu,
    (F, "gelu"): _gelu,
}
# Callees are looked up in a list, because they need not be hashable.
_FUNCTIONS = [
    (getattr(owner, name), read)
    for (owner, name), read in _BY_PLACE.items()
    if patches.is_stock(getattr(owner, name), name)
]
_KEYWORDS = ("inplace", "min_val", "max_val", "negative_slope", "alpha", "approximate")

_FIXED_MODULES = (nn.ReLU, nn.SELU, nn.SiLU, nn.Mish, nn.Hardswish, nn.Tanh, nn.Sigmoid)
_BY_CLASS: dict[Any, Callable[[Any], Act | None]] = {
    **{cls: _fixed_module(cls.__name__.lower()) for cls in _FIXED_MODULES},
    nn.Hardtanh: lambda m: _hardtanh(m.min_val, m.max_val),
    nn.LeakyReLU: lambda m: _leaky_relu(m.negative_slope, m.inplace),
    nn.ELU: lambda m: _elu(m.alpha, m.inplace),
    nn.GELU: lambda m: _gelu(approximate=m.approximate),
}
# Each entry takes a module that has this `forward`, and returns its activation or None.
BY_FORWARD = {f: _BY_CLASS[cls] for f, cls in patches.stock_forwards(*_BY_CLASS).items()}


def is_fusable(activation: Act | None) -> TypeGuard[Act]:
    """Whether this is an activation, and no patch of PyTorch's function for it has to run."""
    if activation is None:
        return False
    return activation.graph is not None or not patches.ACTIVATIONS[activation.name].are_patched()


def leak_of(callee: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The slopes, if the call is a PReLU. `function` is the callee, or a module's `forward`."""
    if callee is not function:
        is_prelu = function in _PRELUS and not hasattr(type(callee), "weight")
        leak = callee.weight if is_prelu else None
    else:
        is_prelu = any([callee is known for known in _PRELU_FUNCTIONS])  # noqa: C419
        leak = args[0] if is_prelu and len(args) == 1 and not kwargs else None
    return None if leak is None or patches.PRELU.are_patched() else leak


def of_module(module: nn.Module) -> Act | None:
    read = BY_FORWARD.get(type(module).forward)
    return None if read is None else read(module)


def of_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Act | None:
    for known, read in _FUNCTIONS:
        if function is known and all(name in _KEYWORDS for name in kwargs):
            return read(*args, **kwargs)
    return None
