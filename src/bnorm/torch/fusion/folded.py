"""What stands in a model where `fold` has removed a norm."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from bnorm.torch import compat


class Folded(nn.Identity):
    """Stands where a norm was, whose work the layer named `into` now does."""

    def __init__(self, into: str) -> None:
        super().__init__()
        self.into = into

    def extra_repr(self) -> str:
        return f"into={self.into!r}"


class FoldedRank(Folded):
    """A `Folded` that checks the rank, since with another the norm acted on another axis."""

    def __init__(self, into: str, rank: int) -> None:
        super().__init__(into)
        self.rank = rank

    def forward(self, input: Tensor) -> Tensor:
        message = f"a norm was folded into {self.into} for input of {self.rank} axes"
        compat.assert_in_graphs(input.dim() == self.rank, message)
        return input


class FoldedFeatures(FoldedRank):
    """Follows a linear layer. On more than two axes it undoes the fold and applies the norm."""

    scale: Tensor
    shift: Tensor

    def __init__(self, into: str, scale: Tensor, shift: Tensor) -> None:
        super().__init__(into, 2)
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, torch.fx.Proxy) or input.dim() <= self.rank:
            return super().forward(input)
        before = ((input - self.shift) / self.scale).movedim(1, -1)
        return (before * self.scale + self.shift).movedim(-1, 1).to(input.dtype)


_FORWARDS = (Folded.forward, FoldedRank.forward)


def is_passed_over(module: Any, function: Any, x: Any) -> bool:
    """Whether the module, with that `forward`, is what is left of a norm and returns x as it is."""
    if function is FoldedRank.forward and isinstance(x, Tensor):
        return bool(x.dim() == module.rank)
    return function in _FORWARDS and isinstance(module, Folded)


class Closed:
    """Stands in the place of a method that would use a folded layer without its norm."""

    def __init__(self, name: str, into: str) -> None:
        self.name, self.into = name, into

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{self.name} calls {self.into} without its norm, which fold has since moved into that "
            "layer; call the method on a copy of the model that has not been folded"
        )


# Pickles name them by this module.
for _cls in (Folded, FoldedRank, FoldedFeatures, Closed):
    _cls.__module__ = "bnorm.torch.folding"
