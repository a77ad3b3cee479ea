"""Noticing that someone has replaced a function of PyTorch's that a fused step stands in for.

Such a step then runs as the model wrote it, so that the patch runs. A patch counts whether it was
made before bnorm was imported or after.
"""

import gc
import operator
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from bnorm.activations import NAMES
from bnorm.torch import compat


def _namespaces(layers: str) -> tuple[str, ...]:
    """Where the functions lie that the layers of this module of `torch.nn` call."""
    return f"nn.modules.{layers}.F.", "", "Tensor.", compat.NATIVE_FUNCTIONS


def stock_method(cls: Any, name: str) -> FunctionType | None:
    """The method that PyTorch defines in this class, even if a patch has taken its place.

    The result is None if the patch has not kept it, so that nothing can call it any more.
    """
    found: FunctionType | None = vars(cls).get(name)
    if compat.is_pytorchs_own(found, name):
        return found
    functions = gc.get_referrers(vars(sys.modules[cls.__module__]))
    place = f"{cls.__qualname__}.{name}"
    return next(
        (f for f in functions if type(f) is FunctionType and f.__code__.co_qualname == place), None
    )


def stock_forwards(*classes: Any) -> dict[Any, Any]:
    """Map the `forward` of each class to the class, leaving out any that is a patch."""
    return {c.forward: c for c in classes if compat.is_pytorchs_own(c.forward, "forward")}


def is_stock(function: Any, name: str) -> bool:
    if name == "F":
        return function is torch.nn.functional
    if isinstance(function, BuiltinFunctionType | MethodDescriptorType):
        return function.__name__ == name
    return compat.is_pytorchs_own(function, name)


def _steps(path: str) -> list[tuple[Any, str]]:
    """The owner and the name of a path's function, after those of a layers' `F` on the way."""
    owner, _, name = path.rpartition(".")
    found = operator.attrgetter(owner)(torch) if owner else torch
    before = _steps(owner) if owner.endswith(".F") else []
    return [*before, (found, name)] if hasattr(found, name) else []


class Functions:
    """The functions that one step would have called: all of PyTorch's that have these names."""

    def __init__(self, namespaces: tuple[str, ...], *names: str) -> None:
        paths = (space + name for space in namespaces for name in names)
        places = dict.fromkeys(step for path in paths for step in _steps(path))
        self._owners, self._names = zip(*places, strict=True)
        self._stock: list[Any] = [None] * len(places)
        # Python reads an attribute that is spelled out four times as fast as `getattr` does.
        owners = {f"owner{i}": owner for i, owner in enumerate(self._owners)}
        reads = map("{}.{}".format, owners, self._names)
        self._find: Callable[[], list[Any]] = eval(f"lambda: [{', '.join(reads)}]", owners)
        self.are_patched()

    def are_patched(self) -> bool:
        if is_dynamo_compiling():
            # The compiler follows no comparison of lists of functions.
            places = zip(self._owners, self._names, self._stock, strict=True)
            return any([getattr(owner, name) is not stock for owner, name, stock in places])  # noqa: C419
        if (found := self._find()) == self._stock:
            return False
        if not all(map(is_stock, found, self._names)):
            return True
        self._stock = found
        return False


def _activation(*names: str) -> Functions:
    return Functions(_namespaces("activation"), *names, *(f"{name}_" for name in names))


ACTIVATIONS = {name: _activation(name) for name in NAMES}
# `nn.ReLU6` calls `hardtanh`.
ACTIVATIONS |= {"relu6": _activation("relu6", "hardtanh"), "gelu_tanh": ACTIVATIONS["gelu"]}
PRELU = _activation("prelu")
ADDITION = Functions(("Tensor.",), "__add__", "__iadd__", "__radd__")
PRODUCT = Functions(("Tensor.", ""), "__mul__", "__rmul__", "mul", "expand_as")
BATCH_NORM = Functions(_namespaces("batchnorm"), "batch_norm", compat.CHECKS_OF_SIZES[0])
INSTANCE_NORM = Functions(_namespaces("instancenorm"), "instance_norm", compat.CHECKS_OF_SIZES[1])
# What the formula of another library's frozen norm may call.
ALGEBRA = Functions(
    ("", "Tensor."), "sqrt", "rsqrt", "__add__", "__sub__", "__mul__", "__truediv__"
)
CONVOLUTION = Functions(_namespaces("conv"), "conv1d", "conv2d", "conv3d", "pad")
AVERAGE = Functions(_namespaces("pooling"), "adaptive_avg_pool2d")
LINEAR = Functions(_namespaces("linear"), "linear")
_DROPOUTS = [f"{kind}dropout" for kind in ("", "alpha_", "feature_", "feature_alpha_")]
DROPOUT = Functions(
    ("nn.modules.dropout.F.", compat.DROPOUT_FUNCTIONS),
    *(name + ending for name in _DROPOUTS for ending in ("", "_", "1d", "2d", "3d")),
)
