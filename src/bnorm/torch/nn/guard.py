"""`skip_nonfinite` for an `nn.SyncBatchNorm` that PyTorch has built from a converted norm.

In all else it is PyTorch's own layer, and runs PyTorch's code.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from bnorm.torch import context, patches
from bnorm.torch.dispatch import standard
from bnorm.torch.fusion.converted import Around, Conversion


def _guarded(forward: Callable[..., Any], norm: Any, *args: Any, **kwargs: Any) -> Any:
    if not norm.training or norm.running_mean is None or context.is_exporting():
        return forward(norm, *args, **kwargs)
    running = norm.running_mean, norm.running_var
    return standard.mended(lambda: forward(norm, *args, **kwargs), running)


def conversion() -> Conversion:
    """The conversion for such a layer. Pickles name this function."""
    forward = patches.stock_method(nn.SyncBatchNorm, "forward")
    methods = [] if forward is None else [Around(forward, _guarded, takes_more=True)]
    return Conversion(methods, None, conversion)
