"""The contract between front ends and the kernels of a depthwise convolution with its neighbours.

One step covers `[norm, activation] -> convolution`. Without a backward pass it may go on through a
second norm with given statistics and its activation; otherwise that one is an ordinary norm.

Tensors are dense, channels first or last. Vectors are as in `bnorm.core.plan`, and `kernel` is
dense with the shape (channels, rows, columns). Operands that are absent are None. The sizes in
`Plan.shape` may be those of `bnorm.core.sizes`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from bnorm.core import call, plan
from bnorm.core.activation import Function
from bnorm.core.call import ArraySpec
from bnorm.core.dtypes import FLOAT64, DType, Shape
from bnorm.core.options import DEFAULT, Mode, Options

VECTORS = ("mean", "var", "weight", "bias")
OPERANDS = {
    "forward": (
        *("x", "y", "kernel", "kernel_bias", *VECTORS, "count"),
        *("statistics", "constants", "eps", "momentum"),
        *(f"after_{name}" for name in (*VECTORS, "constants", "eps")),
    ),
    "backward": (
        *("x", "dy", "dx", "kernel", "dkernel", "dkernel_bias", "dweight", "dbias"),
        *("statistics", "constants"),
    ),
}


# With fewer channels than this, most of a vector's lanes would be idle.
MIN_CHANNELS = 8
# With channels last, a few rows of more columns than these outgrow the cache. The more passes a
# call saves, the more columns it can afford.
MAX_COLUMNS_IN_INFERENCE = 120
MAX_COLUMNS_WITH_BACKWARD = 512
MAX_COLUMNS_AFTER_A_NORM = 1024


def refused_option(in_effect: Options) -> str | None:
    """The name of an option that keeps a norm out of a chain, whose kernels do not know it."""
    return next((name for name in ("ghost", "renorm") if name in in_effect.changed()), None)


def same_padding(size: int, stride: int, dilation: int, inputs: int) -> tuple[int, int]:
    """The zeros before and after with which there is an output for every `stride` inputs."""
    total = max((size - 1) * dilation - (inputs - 1) % stride, 0)
    return total // 2, total - total // 2


class Window(NamedTuple):
    """How the kernel moves along one axis."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    """How many zeros are put before the input."""
    after: int = 0

    @property
    def reach(self) -> int:
        """The distance from the kernel's first tap to its last."""
        return (self.size - 1) * self.dilation

    def outputs(self, inputs: int) -> int:
        return (self.before + inputs + self.after - self.reach - 1) // self.stride + 1


@dataclass(frozen=True)
class DepthwisePlan:
    step: Literal["forward", "backward"]
    shape: Shape
    """The shape of x: samples, channels, rows and columns. A sequence has one column."""
    windows: tuple[Window, Window]
    is_channels_last: bool
    dtypes: Mapping[str, DType]
    """The dtype of each tensor and vector that is present. All tensors have x's dtype."""
    mode: Mode | None = None
    """The mode of the norm before the convolution, or None if there is no such norm."""
    activation: Function | None = None
    options: Options = DEFAULT
    after_activation: Function | None = None

    @property
    def output_shape(self) -> Shape:
        sizes = (w.outputs(n) for w, n in zip(self.windows, self.shape[2:], strict=True))
        return *self.shape[:2], *sizes

    @property
    def order(self) -> tuple[int, ...]:
        """The order of the tensors' axes in memory, outermost first."""
        return (0, 2, 3, 1) if self.is_channels_last else (0, 1, 2, 3)

    @property
    def taps(self) -> int:
        return math.prod(window.size for window in self.windows)

    @property
    def statistics_shape(self) -> Shape:
        return call.RECORDS["statistics"], self.shape[1]

    def fits(self) -> bool:
        """Whether the padded input fits the kernel, and has enough values for batch statistics."""
        samples, _, *lengths = self.shape
        if self.mode == "batch" and samples * math.prod(lengths) == 1:
            return False
        return all(outputs > 0 for outputs in self.output_shape[2:])

    def is_worthwhile(self, has_backward: bool) -> bool:
        """Whether one call is faster than a framework's convolution between separate norms."""
        _, channels, *lengths = self.shape
        if channels < MIN_CHANNELS:
            return False
        if not (self.is_channels_last or has_backward or math.prod(lengths) > 1):
            return False
        if not self.is_channels_last:
            return True
        # A framework reads only what its taps reach, and passes over the taps that lie in padding.
        pairs = [*zip(self.windows, lengths, strict=True)]
        if any(w.stride > w.size for w in self.windows) or (
            not has_backward and all(w.dilation == 1 and w.reach > n for w, n in pairs)
        ):
            return False
        if self.mode is not None or self.activation is not None:
            return lengths[1] <= MAX_COLUMNS_AFTER_A_NORM
        return lengths[1] <= (
            MAX_COLUMNS_WITH_BACKWARD if has_backward else MAX_COLUMNS_IN_INFERENCE
        )

    def of_the_norm(self) -> plan.Plan:
        """The plan of the same step for the first norm alone, without vectors or activation."""
        assert self.mode is not None
        arranged = call.arrange(self.mode, self.shape, 1, self.order, {})
        x = ArraySpec.dense(self.shape, self.dtypes["x"], self.order)
        if self.step == "forward":
            results = {"y": x.dtype, "statistics": FLOAT64}
            return call.decide("forward", {"x": x}, results, arranged, is_whole_batch=False).plan
        given = {"x": x, "dy": x, "statistics": ArraySpec.dense(self.statistics_shape, FLOAT64)}
        return call.decide("backward", given, {"dx": x.dtype}, arranged).plan
