"""What rewritten code calls. It is plain Python, so `torch.compile` traces through it."""

from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bnorm.torch import context
from bnorm.torch.fusion import activations
from bnorm.torch.options import Act

F = TypeVar("F", bound=Callable[..., Any])
Flow = Callable[..., Any]

# What a norm changes when it runs.
UPDATED = ("running_mean", "running_var", "running_count", "num_batches_tracked", "_buffers")
# These return a tensor that nothing else refers to.
_FRESH = tuple(
    cls.forward
    for cls in (
        nn.Conv2d,
        nn.Conv1d,
        nn.Conv3d,
        nn.Linear,
        nn.ConvTranspose1d,
        nn.ConvTranspose2d,
        nn.ConvTranspose3d,
    )
)
# A block's input is among the inputs of this many latest convolutions.
_KEPT = 8
_IDENTITY = nn.Identity.forward


def flows_as(flow: Flow, original: tuple[type[Any], str, Any] | None = None) -> Callable[[F], F]:
    """Marks a method that a `Run` can enter as `flow(run, self, ...)`, passing boxes.

    With `original`, that holds while the class still has that function under that name.
    """

    def mark(method: F) -> F:
        method.bnorm_flow = method, flow, original  # type: ignore[attr-defined]
        return method

    return mark


def flow_of(method: Any) -> Flow | None:
    marked, flow, original = getattr(method, "bnorm_flow", (None, None, None))
    # `functools.wraps` copies the mark to a wrapper, which must not be skipped.
    current = marked is method and (
        original is None or getattr(original[0], original[1]) is original[2]
    )
    return flow if current else None


class Norm(nn.Module):
    """A batch norm that can do its work together with an add and an activation."""

    def accepts(self, x: Any) -> bool:
        """Whether `normalize` does for this input what the module's original would."""
        return True

    def keeps_input(self) -> bool:
        """Whether backward is sure to need the input."""
        return False

    def normalize(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        activation: Act | None = None,
        mask: Tensor | None = None,
        as_unfused: bool = False,
    ) -> Tensor:
        raise NotImplementedError


def is_bare_norm(module: nn.Module) -> bool:
    """Whether its `forward` is `normalize` and nothing more."""
    then = getattr(getattr(module, "bnorm_description", None), "then", ())
    return isinstance(module, Norm) and flow_of(type(module).forward) is not None and not then


class Box:
    """A tensor, or while `norm` is set, the input of a norm that has not run yet.

    Rewritten code passes a box on only where its variable is used for the last time. So whoever
    gets a waiting one is the only reader of the norm's result.
    """

    def __init__(self, tensor: Any, norm: Norm | None, private: bool) -> None:
        self.tensor = tensor
        self.norm = norm
        self.residual: Any = None
        self.private = private
        """Whether the tensor is out of reach of all other code."""


def _call_method(value: Any, name: str) -> Any:
    return getattr(value, name)()


def is_linear(forward: Any) -> bool:
    """Whether it is that of PyTorch's convolutions or linear layer."""
    return any(forward is fresh for fresh in _FRESH)


def _waits(value: Any) -> bool:
    return isinstance(value, Box) and value.norm is not None


def _keeps_input(layer: Any) -> bool:
    """Other kinds of padding keep a padded copy instead."""
    plain = getattr(layer, "padding_mode", None) == "zeros" and not isinstance(layer.padding, str)
    return plain and torch.is_grad_enabled() and layer.weight.requires_grad


class Run:
    """The state of one call of a rewritten method, and of those that it enters."""

    def __init__(self) -> None:
        self._waiting: list[Box] = []
        self._kept: list[Any] = []
        """Tensors that a convolution already keeps for backward."""

    def value(
        self, value: Any, why: Any = "its result is used in another way, or more than once"
    ) -> Any:
        """What a variable stands for."""
        if not isinstance(value, Box):
            return value
        if value.norm is not None:
            self._finish(value, None, why)
        value.private = False
        return value.tensor

    def settle(self, why: Any = "other code runs before its result is used") -> None:
        """Run every waiting norm, because code follows that could tell."""
        for box in self._waiting:
            if box.norm is not None:
                self._finish(box, None, why)
        self._waiting = []

    def done(self, value: Any) -> Any:
        """For a value that leaves the rewritten code."""
        result = self.value(value, "no add or activation follows it in code that can be fused")
        self.settle()
        return result

    def defer(self, norm: Norm, value: Any) -> Box:
        private = isinstance(value, Box) and value.private and value.norm is None
        box = self._box(self.value(value, norm), norm, private, value)
        self._waiting.append(box)
        return box

    def add(self, left: Any, right: Any, in_place: bool = False) -> Any:
        # `other += result` changes a tensor that others may hold, so that stays as it is.
        for box, other in ((left, right),) if in_place else ((left, right), (right, left)):
            if _waits(box) and box.residual is None:
                residual = self.value(other, "it is added to another norm's result")
                if self._alike(box.tensor, residual):
                    box.residual, box.private = residual, False
                    return box
        left, right = self.value(left), self.value(right)
        self.settle()
        return self._sum(left, right, in_place)

    def method(self, value: Any, name: str) -> Any:
        """`value.name()`, for one of `activations.METHODS`."""
        if _waits(value):
            return self.call(getattr(Tensor, name), value)
        return self._invoke(_call_method, (self.done(value), name), {})

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_module = isinstance(callee, nn.Module)
        direct = is_module and not args and not kwargs and context.runs_only_forward(callee)
        forward = getattr(type(callee), "forward", None) if direct else None
        if forward is _IDENTITY:
            return value
        looks_up = (callee is getattr or callee is hasattr) and isinstance(value, nn.Module)
        if looks_up and args[0] not in UPDATED:
            return self._invoke(callee, (value, *args), kwargs)
        if _waits(value) and (direct or not is_module):
            act = (
                activations.of_module(callee)
                if direct
                else activations.of_function(callee, args, kwargs)
            )
            if act is not None:
                self._finish(value, act, None)
                return value

        # Another module may run first, as a shortcut does, if it cannot touch the waiting norm.
        aside, inside = [], []
        for box in self._waiting:
            if box is value:
                inside.append(box)
            elif (
                box.norm is not None
                and box.private
                and is_module
                and not self._could_see(callee, box.norm)
            ):
                aside.append(box)
            elif box.norm is not None:
                self._finish(box, None, "other code runs before its result is used")
        self._waiting = inside

        owner, method = (callee, forward)
        if isinstance(callee, MethodType):
            owner, method = callee.__self__, callee.__func__
        flow = None if method is None else self._flow(owner, method)
        if isinstance(owner, Norm) and (args or kwargs or not self._accepts(owner, value)):
            flow = None
        if flow is not None:
            result = self._enter(flow, owner, value, args, kwargs)
        else:
            x = self.value(value, callee)
            result = self._invoke(callee, (x, *args), kwargs)
            if is_linear(forward):
                if _keeps_input(callee):
                    self._kept = [*self._kept[-_KEPT:], x]
                result = self._box(result, None, True, None)
        self._waiting = aside + self._waiting
        return result

    def _finish(self, box: Box, activation: Act | None, why: Any) -> None:
        """`why` is a reason, or the callee that takes the result."""
        box.tensor = self._normalize(box, activation, why)
        box.norm, box.residual, box.private = None, None, False

    @staticmethod
    def _could_see(module: nn.Module, norm: Norm) -> bool:
        """Whether calling the module could show that the norm has not run yet."""
        mean = norm._buffers.get("running_mean")
        return any(
            part is norm
            or not context.runs_only_forward(part)
            or (mean is not None and part._buffers.get("running_mean") is mean)
            for part in module.modules()
        )

    # The survey replaces the methods below, which are all that touch tensors or run other code.

    def _box(self, tensor: Any, norm: Norm | None, private: bool, source: Any) -> Box:
        return Box(tensor, norm, private)

    def _normalize(self, box: Box, activation: Act | None, why: Any) -> Any:
        assert box.norm is not None
        # Keeping such a residual as well costs no memory, and it must stay unchanged anyway.
        free = box.norm.keeps_input() and any(box.residual is kept for kept in self._kept)
        return box.norm.normalize(box.tensor, box.residual, activation, None, not free)

    def _accepts(self, norm: Norm, value: Any) -> bool:
        x = value.tensor if isinstance(value, Box) else value
        return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and norm.accepts(x)

    def _alike(self, x: Any, residual: Any) -> bool:
        """Whether the sum has the shape, dtype and strides of the norm's own result."""
        return (
            # `torch.func` takes standard operators anyway, and cannot tell a tensor's format.
            not context.is_transforming()
            and type(residual) in (Tensor, nn.Parameter)
            and (residual.shape, residual.dtype, residual.device, residual.layout)
            == (x.shape, x.dtype, x.device, x.layout)
            and context.output_format(residual) == context.output_format(x)
            and residual.is_contiguous(memory_format=context.output_format(x))
        )

    def _sum(self, left: Any, right: Any, in_place: bool) -> Any:
        if in_place:
            left += right
            return left
        return left + right

    def _flow(self, owner: Any, method: Any) -> Any:
        return flow_of(method)

    def _enter(self, flow: Any, owner: Any, value: Any, args: Any, kwargs: Any) -> Any:
        return flow(self, owner, value, *args, **kwargs)

    def _invoke(self, callee: Any, args: Any, kwargs: Any) -> Any:
        return callee(*args, **kwargs)
