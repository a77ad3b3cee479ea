"""What a converted `nn.InstanceNorm1d`, `2d` or `3d` does: it is a norm with `ghost=1`."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from bnorm.torch import compat
from bnorm.torch.dispatch import eager, masks, standard
from bnorm.torch.nn import forwards, layer_calls, norms, statistics
from bnorm.torch.options import Act

# The options that an instance norm takes. The others would make it another kind of norm.
OPTIONS = ("unbiased", "skip_nonfinite")

_PYTORCHS_FORWARD = compat.InstanceNormBase.forward
# PyTorch's own `F.instance_norm`, or None if that had been patched before this import.
_INSTANCE_NORM = F.instance_norm if forwards.is_pytorchs_own(F.instance_norm, F.__name__) else None


def _rank(module: Any) -> int:
    """The rank of a batched input to this instance norm."""
    if isinstance(module, nn.InstanceNorm1d):
        return 3
    return 4 if isinstance(module, nn.InstanceNorm2d) else 5


def _is_usual(module: Any, shape: tuple[int, ...]) -> bool:
    """Whether bnorm takes this input. PyTorch has an error, warning or rule for each other one."""
    uses_batch = module.training or not module.track_running_stats
    return bool(
        len(shape) == _rank(module)
        and shape[1] == module.num_features
        and math.prod(shape[2:]) > int(uses_batch)
        and module.eps > 0
        and module.track_running_stats == (compat.buffer(module, "running_mean") is not None)
    )


class InstanceNorm(norms.Trainable):
    def normalize_again(
        self,
        module: Any,
        x: Tensor,
        mask: Tensor | None,
        residual: Tensor | None,
        activation: Act | None,
        saves_like_pytorch: bool,
        may_overwrite: bool,
    ) -> Tensor | None:
        is_simple = module.bnorm_padding[0] is None and module.bnorm_before_reset is None
        if not (is_simple and _is_usual(module, x.shape)):
            return None
        vectors, *rest = layer_calls.call_of(module, x, activation, saves_like_pytorch)
        return eager.run((x, mask, residual, *vectors), *rest, may_overwrite)  # type: ignore[arg-type, call-arg]

    def normalize(
        self,
        module: Any,
        x: Tensor,
        residual: Tensor | None = None,
        activation: Act | None = None,
        mask: Tensor | None = None,
        saves_like_pytorch: bool = False,
    ) -> Tensor:
        if _is_usual(module, x.shape):
            return super().normalize(module, x, residual, activation, mask, saves_like_pytorch)
        if _is_usual(module, (1, *x.shape)):
            added = residual[None] if isinstance(residual, Tensor) else residual
            y = super().normalize(module, x[None], added, activation, mask, saves_like_pytorch)
            return y.squeeze(0)
        is_held = module.bnorm_updates is not None and module.running_mean is not None
        if mask is not None or masks.current(module) is not None or is_held:
            raise ValueError(
                f"{module} leaves an input of shape {tuple(x.shape)} to PyTorch, which can neither "
                "take a mask nor hold back an update; see that its arguments fit the input"
            )
        with statistics.narrow_meanwhile(module):
            return standard.finish(_PYTORCHS_FORWARD(module, x), residual, activation, None)

    def as_link(self, module: Any, x: Tensor) -> None:
        return None


class InstanceForward(forwards.NormForward):
    def __init__(self) -> None:
        super().__init__(_PYTORCHS_FORWARD, InstanceNorm(), takes_mask=True)

    def applies(self, module: Any) -> bool:
        return super().applies(module) and F.instance_norm is _INSTANCE_NORM


def obstacle(module: nn.Module) -> str | None:
    """Why an instance norm cannot be converted, beyond what holds for any norm."""
    kinds = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
    if getattr(module, "cls_to_become", None) not in kinds and not isinstance(module, kinds):
        return "it is none of PyTorch's three instance norms"
    is_inherited = type(module).forward is _PYTORCHS_FORWARD
    if not (is_inherited and compat.normalizes_instances_as_usual(module)):
        return "its class normalizes in a way of its own; call bnorm.torch.batch_norm there"
    return None
