"""What a converted `nn.InstanceNorm1d`, `2d` or `3d` does: it is a norm with `ghost=1`."""

import math
from typing import Any

from torch import Tensor, nn

from bnorm.torch import compat, patches, tables
from bnorm.torch.dispatch import devices, eager, standard
from bnorm.torch.fusion import entries
from bnorm.torch.nn import blocks, layer_calls, norms, statistics
from bnorm.torch.options import Act, NormCall

# The options that an instance norm takes. The others would make it another kind of norm.
OPTIONS = ("unbiased", "skip_nonfinite")

PYTORCHS_FORWARD: Any = patches.stock_method(compat.InstanceNormBase, "forward")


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
        and module.track_running_stats == (tables.buffer(module, "running_mean") is not None)
        and compat.normalizes_instances_as_usual(module)
    )


class InstanceNorm(norms.Trainable):
    functions = patches.INSTANCE_NORM

    def __init__(self) -> None:
        super().__init__()
        self.pytorchs_forward = entries.without_entry(PYTORCHS_FORWARD)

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
        is_usual = _is_usual(module, x.shape) and module.bnorm_frozen is None
        if not is_usual or blocks.padding_of(module):
            return None
        call = layer_calls.call_of(module, x, activation, saves_like_pytorch)
        tensors = x, mask, residual, *call.vectors
        if devices.unserved and devices.falls_back(x.device, call.settings.backend):
            return standard.run_usual(tensors, *call[1:5])
        return eager.run(tensors, *call[1:5], may_overwrite)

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
        is_held = blocks.updates_of(module) is not None and module.running_mean is not None
        if mask is not None or blocks.padding_of(module) or is_held or norms.choices(module):
            raise ValueError(
                f"{module} leaves an input of shape {tuple(x.shape)} to PyTorch, which cannot take "
                "a mask or an option, nor hold back an update; see that its arguments fit the "
                "input, and that none of its methods is patched"
            )
        with statistics.narrow_meanwhile(module):
            return standard.finish(self.pytorchs_forward(module, x), residual, activation, None)

    def in_region(self, module: Any, x: Tensor, may_repeat: bool) -> NormCall | None:
        # An instance norm joins no convolution, so x is its own input in any region that runs.
        return super().in_region(module, x, False) if _is_usual(module, x.shape) else None


def obstacle(module: nn.Module) -> str | None:
    """Why an instance norm cannot be converted, beyond what holds for any norm."""
    kinds = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
    if getattr(module, "cls_to_become", None) not in kinds and not isinstance(module, kinds):
        return "it is none of PyTorch's three instance norms"
    is_inherited = type(module).forward is PYTORCHS_FORWARD
    if not (is_inherited and compat.normalizes_instances_as_usual(module)):
        return "its class normalizes in a way of its own; call bnorm.torch.batch_norm there"
    return None
