"""`Fused`."""

from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from bnorm.activations import Activation
from bnorm.torch import context, functional, standard
from bnorm.torch.conversion import convert
from bnorm.torch.fusion import activations
from bnorm.torch.fusion.run import is_bare_norm
from bnorm.torch.layers import Layer
from bnorm.torch.options import as_act


class Fused(nn.Module):
    """`activation(norm(x) + residual)` as one kernel.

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
        self.norm = convert(norm, fuse=False)

    @property
    def activation(self) -> Activation | None:
        return None if self._act is None else self._act.resolved()

    def runs_fused(self) -> bool:
        return is_bare_norm(self.norm) and context.runs_only_forward(self.norm)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        norm: Any = self.norm
        if isinstance(mask, Proxy):
            raise TypeError("torch.fx traces Fused only inside a model, and without a mask")
        if self.runs_fused() and norm.accepts(x):
            return norm.normalize(x, residual, self._act, mask)  # type: ignore[no-any-return]
        if mask is None:
            return standard.finish(norm(x), residual, self._act, None)
        if not isinstance(norm, Layer):
            raise TypeError(f"mask is given, but the norm is now a {type(norm).__name__}")
        return standard.finish(norm(x, mask), residual, self._act, functional.as_mask(mask))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


Fused.__module__ = __package__
