"""The convolutions that a region can hold, and the shapes on which its kernels win with them.

Shapes have four axes: samples, channels, rows and columns. A sequence has one column, and a matrix
one row and one column. The sizes may be those of `bnorm.core.sizes`.
"""

import math
from typing import NamedTuple

from bnorm.core.dtypes import Shape
from bnorm.core.sizes import minimum

# With fewer channels than this, most of a vector's lanes would be idle.
MIN_DEPTHWISE_CHANNELS = MIN_POINTWISE_CHANNELS = 8
# On up to this many elements, saving the framework's calls still pays for that.
MAX_NARROW_ELEMENTS = 1 << 14
# With channels last, a few rows of more columns than these outgrow the cache. The more passes a
# call saves, the more columns it can afford.
MAX_COLUMNS_IN_INFERENCE = 120
MAX_COLUMNS_WITH_BACKWARD = 512
MAX_COLUMNS_AFTER_A_NORM = 1024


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


class Setting(NamedTuple):
    """What decides whether a convolution is better left to the framework."""

    shape: Shape
    """The shape of the convolution's input."""
    is_channels_last: bool
    has_backward: bool
    follows_a_step: bool
    """Whether a norm or an activation is applied on the way in."""
    most_intensity: int | None
    """If the framework multiplies this dtype faster than the kernels, it wins once each value that
    is read or written takes more multiply-adds than this."""


class Depthwise(NamedTuple):
    """Each channel has a filter of its own. The kernel is dense: (channels, rows, columns)."""

    windows: tuple[Window, Window]

    @property
    def name(self) -> str:
        return "depthwise"

    @property
    def taps(self) -> int:
        return math.prod(window.size for window in self.windows)

    def output_shape(self, shape: Shape) -> Shape:
        return *shape[:2], *(w.outputs(n) for w, n in zip(self.windows, shape[2:], strict=True))

    def why_slower(self, setting: Setting) -> str | None:
        """Why a framework's own convolution between separate norms is as fast, if it is."""
        (_, channels, *lengths), is_channels_last, has_backward, follows_a_step, _ = setting
        if channels < MIN_DEPTHWISE_CHANNELS:
            return f"it has fewer than {MIN_DEPTHWISE_CHANNELS} channels"
        if not is_channels_last:
            return None
        # A framework reads only what its taps reach.
        if any(w.stride > w.size for w in self.windows):
            return "its stride is larger than its kernel"
        most = MAX_COLUMNS_WITH_BACKWARD if has_backward else MAX_COLUMNS_IN_INFERENCE
        most = MAX_COLUMNS_AFTER_A_NORM if follows_a_step else most
        return None if lengths[1] <= most else f"its input has more than {most} columns"


class Pointwise(NamedTuple):
    """A matrix product at each position. The kernel is dense: (outputs, inputs)."""

    outputs: int

    @property
    def name(self) -> str:
        return "pointwise"

    def output_shape(self, shape: Shape) -> Shape:
        return shape[0], self.outputs, *shape[2:]

    def why_slower(self, setting: Setting) -> str | None:
        samples, inputs, *lengths = setting.shape
        rows, narrowest = samples * math.prod(lengths), minimum(inputs, self.outputs)
        if (narrowest < MIN_POINTWISE_CHANNELS) & (
            rows * (inputs + self.outputs) > MAX_NARROW_ELEMENTS
        ):
            return f"it has fewer than {MIN_POINTWISE_CHANNELS} channels on one side"
        most = setting.most_intensity
        if most is not None and inputs * self.outputs > most * (inputs + self.outputs):
            return "the framework multiplies this dtype faster"
        return None


Convolution = Depthwise | Pointwise
