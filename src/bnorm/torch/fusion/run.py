"""The `Run`, through which rewritten code makes its calls and additions.

It decides when a waiting norm runs, and with what. It is plain Python, so `torch.compile` traces
through it.
"""

import itertools
import weakref
from functools import cached_property
from types import MethodType, NoneType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.nn import Module

from bnorm.torch import compat, context, patches, tensors
from bnorm.torch.compat import runs_only_forward
from bnorm.torch.fusion import activations
from bnorm.torch.fusion.box import Box
from bnorm.torch.fusion.converted import Method, Normalizer, method_of
from bnorm.torch.options import Act
from bnorm.torch.tensors import PLAIN_TYPES

# Through these attributes code can see what a norm changes when it runs.
UPDATED = ("running_mean", "running_var", "running_count", "num_batches_tracked", *compat.TABLES)
# `report` reads this set of the norms that have met an add whose other operand did not suit them.
ADDED_APART: weakref.WeakSet[Module] = weakref.WeakSet()


def _forwards(*names: str) -> dict[Any, Any]:
    """Return, as keys, the `forward` functions of these classes of `torch.nn` in every rank."""
    found = (getattr(nn, name + rank, None) for name in names for rank in ("", "1d", "2d", "3d"))
    return patches.stock_forwards(*filter(None, found))


# These layers return a tensor that nothing else refers to.
LINEAR = _forwards("Conv", "ConvTranspose", "Linear")
# These layers only read their input, and so may run while a norm waits.
HARMLESS = LINEAR | _forwards("AvgPool", "MaxPool", "AdaptiveAvgPool", "ZeroPad", "Upsample")
_DROPOUTS = _forwards("Dropout", "AlphaDropout", "FeatureAlphaDropout")
_IDENTITY = _forwards("Identity")
# Operators on these types run no code that could see a tensor's values.
_INERT = (NoneType, bool, int, float, str, slice, range, tuple, list, dict, torch.Size)
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# A run remembers the inputs of this many recent layers, enough to have a block's input among them.
_REMEMBERED_INPUTS = 8


def does_nothing(forward: Any, module: Any) -> bool:
    """Whether the module, which has that function as its `forward`, returns its input."""
    if forward not in _DROPOUTS:
        return forward in _IDENTITY
    return (not module.training or module.p == 0) and not patches.DROPOUT.are_patched()


def _drops_nothing(p: Any = 0.5, training: Any = True, inplace: Any = False) -> bool:
    """Whether `F.dropout`, with these arguments after the first, returns its input."""
    is_off = type(p) in (int, float) and (p == 0 or (training is False and 0 <= p <= 1))
    return is_off and not patches.DROPOUT.are_patched()


def is_inert(value: Any) -> bool:
    """Whether testing, comparing, indexing or iterating the value runs none of the model's code."""
    return type(value) in _INERT or isinstance(value, CONTAINERS)


def _is_subclass(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value) not in PLAIN_TYPES


def _call_method(value: Any, name: str) -> Any:
    return getattr(value, name)()


def _keeps_input(layer: Any) -> bool:
    """Whether the layer is a convolution that is known to keep its very input for backward.

    With any padding but a given number of zeros, it may keep a padded copy instead.
    """
    plain = getattr(layer, "padding_mode", None) == "zeros" and not isinstance(layer.padding, str)
    return plain and layer.weight.requires_grad and runs_only_forward(layer)


def _has_the_same_layout(x: Tensor, residual: Tensor) -> bool:
    """Whether the residual has its axes in the memory order that the norm's result will have.

    Gaps, as in a slice of the channels, do not matter, since they do not reach the sum.
    """
    if x.is_contiguous():
        if residual.is_contiguous():
            return True
        order = tuple(range(x.dim()))
    else:
        last = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        if x.is_contiguous(memory_format=last) and residual.is_contiguous(memory_format=last):
            return True
        order = tensors.output_order(tuple(x.shape), x.stride(), (1,))
    strides = [residual.stride(axis) for axis in order if x.shape[axis] > 1]
    return all(outer > inner for outer, inner in itertools.pairwise([*strides, 0]))


class Run:
    """The state of one call of a rewritten method, and of the rewritten methods that it enters.

    Throughout, `why` is the reason that `report` gives for a norm that is not fused.
    """

    def __init__(self) -> None:
        self._waiting: list[Box] = []
        self._kept: list[tuple[Any, weakref.ref[Any]]] = []
        """The latest harmless layers and their inputs, which they may keep for backward."""

    def value(
        self, value: Any, why: Any = "its result is used in another way, or more than once"
    ) -> Any:
        """Return what a variable stands for. If it holds a waiting box, the norm runs now."""
        if not isinstance(value, Box):
            return value
        value.was_given = True
        return self._open(value, why) if value.waits else value.result

    def shown(self, value: Any) -> Any:
        """Pass on a variable's value at its last use, when a debugger can go on showing it.

        The norm must then not write over its input, from which the box would compute its value.
        """
        if isinstance(value, Box):
            value.may_overwrite = False
        return value

    def operand(self, value: Any) -> Any:
        """Pass on a value that an operator is about to use, and settle if that could run code."""
        if self._waiting and not is_inert(value):
            self.settle()
        return value

    def owner(self, value: Any, name: str) -> Any:
        """Pass on a value whose attribute `name` is about to be read.

        If that is a property, which can read anything, the waiting norms run first.
        """
        if self._waiting and isinstance(value, Module):
            found = getattr(type(value), name, None)
            if found is not None and isinstance(found, property | cached_property):
                self.settle("a property is read before its result is used")
        return value

    def settle(self, why: Any = "other code runs before its result is used") -> None:
        """Run every waiting norm, because code follows that could tell."""
        while self._waiting:
            self._open(self._waiting[0], why)

    def done(self, value: Any) -> Any:
        """Unbox a value that leaves the rewritten code, and run all waiting norms."""
        if isinstance(value, Box):
            value = self.value(value, "no add or activation follows it in code that can be fused")
        if self._waiting:
            self.settle()
        return value

    def defer(self, norm: Normalizer, module: Any, value: Any) -> Box:
        """Return a box in which this call of a norm waits for an add or an activation."""
        x = self.value(value, module) if isinstance(value, Box) else value
        if self._waiting:
            self._settle_if_shared(module)
        box = self._box(norm, module, x, None)
        self._waiting.append(box)
        return box

    def _settle_if_shared(self, module: Any) -> None:
        """Settle if a waiting norm has this module's statistics, to keep the updates in order."""
        mean = compat.buffer(module, "running_mean")
        for box in self._waiting:
            for other in box.normalizer.modules(box.module):
                shares = mean is not None and compat.buffer(other, "running_mean") is mean
                if shares or other is module:
                    return self.settle()
        return None

    def add(self, left: Any, right: Any, in_place: bool = False) -> Any:
        """Do `left + right` or `left += right`. If it can, a waiting norm takes the add over."""
        if self._waiting and patches.ADDITION.are_patched():
            self.settle("the addition of tensors has been patched")
        if type(left) is int and left == 0 and isinstance(right, Box) and right.waits:
            return right  # A sum that starts from 0 would only copy it.
        # `left += right` changes a tensor that others may hold, unless nobody has been given it.
        commutes = not in_place or (isinstance(left, Box) and not left.was_given)
        for box, other in ((left, right), (right, left)) if commutes else ((left, right),):
            if isinstance(box, Box) and box.waits and box.residual is None:
                residual = self.value(other, "it is added to another norm's result")
                # Of two subclasses, the sum takes its metadata from the first.
                keeps_order = box is left or not (_is_subclass(box.x) and _is_subclass(residual))
                if box.waits and keeps_order and self._alike(box, residual):
                    self._stop_waiting(box)
                    total = self._box(box.normalizer, box.module, box.x, residual, box)
                    total.may_overwrite = box.may_overwrite
                    self._waiting.append(total)
                    return total
                self._note_apart(box)
        left, right = self.value(left), self.value(right)
        self.operand(left), self.operand(right)
        return self._sum(left, right, in_place)

    def method(self, value: Any, name: str) -> Any:
        """Do `value.name()`, where the name is one of `activations.METHODS`."""
        if isinstance(value, Box) and value.waits:
            return self.call(getattr(Tensor, name), value)
        return self._invoke(_call_method, (self.done(value), name), {})

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Do `callee(value, ...)`. The value may be a box, and so may the result."""
        if not isinstance(callee, Module):
            return self._call_function(callee, value, args, kwargs)
        bound: Any = callee.forward
        if args or kwargs or type(bound) is not MethodType:
            return self.call_unknown(callee, value, args, kwargs)
        function, owner = bound.__func__, bound.__self__
        if function in HARMLESS and (not self._waiting or runs_only_forward(callee)):
            x = self.value(value, callee) if isinstance(value, Box) else value
            return self._call_harmless(callee, function, x)
        if not (owner is callee and runs_only_forward(callee)):
            return self.call_unknown(callee, value, args, kwargs)
        if function in activations.BY_FORWARD:
            if isinstance(value, Box) and value.waits:
                activation = activations.BY_FORWARD[function](callee)
                if activations.is_fusable(activation):
                    return self._activate(value, activation)
        elif does_nothing(function, callee):
            return value
        elif (method := self._method(callee, bound, value)) is not None:
            return self._enter(method, callee, value, args, kwargs)
        return self.call_unknown(callee, value, args, kwargs)

    def _call_function(self, callee: Any, value: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(value, Box) and value.waits:
            activation = activations.of_function(callee, args, kwargs)
            if activations.is_fusable(activation):
                return self._activate(value, activation)
            if callee is nn.functional.dropout and _drops_nothing(*args, **kwargs):
                return value
        if isinstance(callee, MethodType) and isinstance(owner := callee.__self__, Module):
            method = self._method(owner, callee, value)
            if method is not None and (method.norm is None or not (args or kwargs)):
                return self._enter(method, owner, value, args, kwargs)
        looks_up = (callee is getattr or callee is hasattr) and isinstance(value, Module)
        if looks_up and args[0] not in UPDATED:
            return self._invoke(callee, (value, *args), kwargs)
        return self.call_unknown(callee, value, args, kwargs)

    def call_unknown(self, callee: Any, value: Any, args: Any, kwargs: Any) -> Any:
        """Call code that could do anything, after running every waiting norm."""
        x = self.value(value, callee)
        if self._waiting:
            self.settle()
        return self._invoke(callee, (x, *args), kwargs)

    def _activate(self, box: Box, activation: Act) -> Any:
        return self._finish(box, activation, None)

    def _stop_waiting(self, box: Box) -> None:
        box.waits = False
        if len(self._waiting) == 1:
            self._waiting = []
        else:
            self._waiting = [other for other in self._waiting if other is not box]

    def _open(self, box: Box, why: Any) -> Any:
        """Run the box's norm without an activation, and keep the result there for later reads."""
        result = box.result = self._finish(box, None, why)
        box.x = box.residual = None
        return result

    # Only the methods below touch tensors or run other code, so `analysis.survey` overrides them.

    def _box(self, norm: Normalizer, module: Any, x: Any, residual: Any, source: Any = None) -> Box:
        return Box(norm, module, x, residual)

    def _finish(self, box: Box, activation: Act | None, why: Any) -> Any:
        """Run the box's norm, with its residual and this activation, and return the result.

        `why` is a reason for not fusing more, or the callee that takes the result.
        """
        self._stop_waiting(box)
        is_kept = box.residual is not None and self._keeps_anyway(box)
        return box.normalizer.normalize(
            box.module, box.x, box.residual, activation, None, not is_kept
        )

    def _keeps_anyway(self, box: Box) -> bool:
        """Whether backward keeps both the box's input and its residual in any case.

        Saving the residual then costs no memory, and other code has to leave it unchanged anyway.
        """
        for layer, kept in self._kept:
            if kept() is box.residual and _keeps_input(layer):
                return bool(box.normalizer.keeps_input(box.module))
        return False

    def _note_kept(self, layer: Any, x: Any) -> None:
        if isinstance(x, Tensor):
            self._kept = [*self._kept[-_REMEMBERED_INPUTS:], (layer, weakref.ref(x))]

    def _call_harmless(self, callee: Any, function: Any, x: Any) -> Any:
        if is_grad_enabled():
            self._note_kept(callee, x)
        return callee(x)

    def _note_apart(self, box: Box) -> None:
        if not context.is_recording():
            ADDED_APART.add(box.module)

    def _alike(self, box: Box, residual: Any) -> bool:
        """Whether the sum has the shape, dtype and strides of the norm's own result."""
        x = box.x
        return (
            (type(residual) in PLAIN_TYPES or tensors.only_carries_metadata(residual))
            and (residual.shape, residual.dtype, residual.device, residual.layout)
            == (x.shape, x.dtype, x.device, x.layout)
            # `torch.func` takes standard operators anyway, and cannot tell a tensor's format.
            and not context.is_transforming()
            and _has_the_same_layout(x, residual)
        )

    def _sum(self, left: Any, right: Any, in_place: bool) -> Any:
        if in_place:
            left += right
            return left
        return left + right

    def _method(self, module: Any, bound: Any, value: Any) -> Method | None:
        """Return the `Method` of a bound method if the run can enter this call, or else None."""
        method = method_of(bound)
        if method is None or method.norm is None:
            return method
        x = value if not isinstance(value, Box) else value.x if value.waits else value.result
        is_usual = type(x) in PLAIN_TYPES or tensors.only_carries_metadata(x)
        is_usual = is_usual and x.layout == torch.strided and not x.is_nested
        return method if is_usual and method.norm.fuses and method.norm.accepts(module, x) else None

    def _enter(self, method: Method, module: Any, value: Any, args: Any, kwargs: Any) -> Any:
        return method.flow(module, self, value, *args, **kwargs)  # type: ignore[misc]

    def _invoke(self, callee: Any, args: Any, kwargs: Any) -> Any:
        return callee(*args, **kwargs)
