"""A norm, an add and an activation as one module, for models that are written for bnorm."""

from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from bnorm.activations import Activation
from bnorm.torch import compat, patches
from bnorm.torch.dispatch import functional, standard
from bnorm.torch.fusion import activations
from bnorm.torch.fusion.converted import Normalizer, method_of
from bnorm.torch.nn import layers, norms, statistics
from bnorm.torch.options import as_act


class Fused(nn.Module):
    """`activation(norm(x) + residual)` as one fused call.

    The activation is not part of the norm, so a tool that swaps norms cannot drop it. If `norm` is
    replaced by another module, or has hooks, the three steps run one after another.

    Args:
        norm: A batch-norm module. One of PyTorch's is converted, in place.
        activation: As for `batch_norm`, or one of `torch.nn`'s activation modules.
    """

    def __init__(self, norm: nn.Module, activation: Any = None) -> None:
        super().__init__()
        if not isinstance(norm, nn.Module):
            raise TypeError(f"norm is a {type(norm).__name__}, but must be a module")
        if isinstance(activation, nn.Module):
            act = activations.of_module(activation)
            if act is None:
                raise TypeError(f"activation is {activation!r}, which is not one that bnorm has")
        else:
            act = as_act(activation)
        self._act = act
        for module in norm.modules():
            layers.convert_norm(module)
            if norms.is_trainable_norm(module):
                statistics.widen(module)
        self.norm = norm

    @property
    def activation(self) -> Activation | None:
        return None if self._act is None else self._act.resolved()

    def fusing_norm(self, norm: Any) -> Normalizer | None:
        """The `Normalizer` of `self.norm` if calling that would only normalize, or else None."""
        forward: Any = norm.forward
        method = method_of(forward)
        if method is None or method.norm is None or method.norm.then or not method.norm.fuses:
            return None
        is_plain_call = forward.__self__ is norm and compat.runs_only_forward(norm)
        if patches.ADDITION.are_patched() or (self._act and not activations.is_fusable(self._act)):
            return None
        return method.norm if is_plain_call else None

    def forward(
        self, x: Tensor, residual: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        norm: Any = self.norm
        if isinstance(mask, Proxy):
            raise TypeError("torch.fx traces Fused only inside a model, and without a mask")
        fusing = None if isinstance(x, Proxy) else self.fusing_norm(norm)
        if fusing is not None and fusing.accepts(norm, x):
            return fusing.normalize(norm, x, residual, self._act, mask)
        if mask is None:
            return standard.finish(norm(x), residual, self._act, None)
        if not norms.is_trainable_norm(norm):
            raise TypeError(f"mask is given, but the norm is now a {type(norm).__name__}")
        if not getattr(method_of(norm.forward), "takes_mask", True):
            raise TypeError(
                f"mask is given, but {type(norm).__name__}.forward takes none; "
                "a `bnorm.torch.mask` block reaches such a norm"
            )
        return standard.finish(norm(x, mask), residual, self._act, functional.as_mask(mask))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


Fused.__module__ = "bnorm.torch"
