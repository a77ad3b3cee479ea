"""The contract between front ends and the kernels of a region, which is a list of links.

    link = [norm] [+ residual] [activation] [-> convolution]
    link = * factor -> pointwise convolution

Each link reads the result of the one before. Only the last may lack a convolution, and only such a
link may have a residual. A factor, such as a gate, has x's dtype and a value for each sample and
channel. A norm before a convolution makes no pass of its own: it is applied on the
way in, and its moments come from the convolution before it.

The operands of a link have its number after their names, as in "weight2". Vectors and scalars are
as in `bnorm.core.plan`, "counter" is one int64 to which forward adds 1, and kernels are as their
convolutions say. x and y are dense, channels first or last, and have one dtype. The residual and
the gradients lie as the tensors that they belong to. "kept" is the memory in which forward leaves
what backward needs beyond x: each norm's statistics, and then the input of every later link.

The sizes in `Region.shape` may be those of `bnorm.core.sizes`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from bnorm.core import call
from bnorm.core.activation import Function
from bnorm.core.call import ArraySpec
from bnorm.core.convolutions import Convolution, Setting
from bnorm.core.dtypes import FLOAT64, DType, Shape, compute_dtype
from bnorm.core.layout import ceil_div
from bnorm.core.options import Options
from bnorm.core.passes import Rule
from bnorm.core.plan import Plan

NORM_VECTORS = ("mean", "var", "weight", "bias", "count")
NORM_INPUTS = (*NORM_VECTORS, "counter")
CONVOLUTION_INPUTS = ("kernel", "kernel_bias")
# The inputs of a link that have gradients, which are named with a "d" before them.
PARAMETERS = ("weight", "bias", "factor", *CONVOLUTION_INPUTS)

# Within a region, a tensor's channels are padded to whole blocks of this many bytes of arithmetic.
BLOCK_BYTES = 64

# A region's gradients all come at once, and all that it keeps is freed at once. A long one would
# hold back both, so it has at most this many convolutions.
MAX_CONVOLUTIONS = 6
# An end costs a pass over its tensor. So with this many, which make an inverted residual block, a
# region ends before a convolution that widens the tensor.
ENOUGH_CONVOLUTIONS = 3


def has_room(convolutions: int, widens: bool) -> bool:
    """Whether a region that has so many convolutions takes one more."""
    return convolutions < (ENOUGH_CONVOLUTIONS if widens else MAX_CONVOLUTIONS)


def refused_option(in_effect: Options) -> str | None:
    """The name of an option that keeps a norm away from a convolution, whose kernels lack it."""
    return next((name for name in ("ghost", "renorm") if name in in_effect.changed()), None)


def block_channels(dtype: DType) -> int:
    return BLOCK_BYTES // compute_dtype(dtype).itemsize


def whole_blocks(size: int) -> int:
    """Rounds a number of bytes up, so that whatever follows them is aligned."""
    return ceil_div(size, BLOCK_BYTES) * BLOCK_BYTES


def order_of(is_channels_last: bool, rank: int = 4) -> tuple[int, ...]:
    """The order of a tensor's axes in memory, outermost first."""
    return (0, *range(2, rank), 1) if is_channels_last else tuple(range(rank))


class Link(NamedTuple):
    norm: Rule | None = None
    has_residual: bool = False
    activation: Function | None = None
    convolution: Convolution | None = None
    has_factor: bool = False

    @property
    def measures(self) -> bool:
        """Whether forward needs the moments of the link's input."""
        return self.norm is not None and self.norm.mode != "given"

    @property
    def has_slope(self) -> bool:
        """Whether the gradient by the link's input depends on sums over the whole batch."""
        return self.norm is not None and self.norm.mode == "batch"


class Obstacle(NamedTuple):
    """A step that has to run apart from the steps around it."""

    link: int
    is_convolution: bool
    """Whether it is the link's convolution, or else all that comes before that."""
    reason: str


@dataclass(frozen=True)
class Region:
    step: Literal["forward", "backward"]
    shape: Shape
    """The shape of x: samples, channels, rows and columns."""
    links: tuple[Link, ...]
    dtypes: Mapping[str, DType]
    """The dtype of x, and of each vector, kernel and gradient that is present."""
    x_is_channels_last: bool
    y_is_channels_last: bool
    keeps: bool = True
    """Whether there can be a backward pass. If not, there is no operand "kept"."""
    reads_y: bool = False
    """Whether backward has y and no residual, for the slope of an activation after the add. That
    slope must be the same at the activation's output as at its input."""

    @property
    def name(self) -> str:
        """The steps in their order, as a profiler shows them."""
        steps = (
            (
                link.norm and "norm",
                link.has_factor and "factor",
                link.has_residual and "add",
                activation,
                convolution,
            )
            for link in self.links
            for activation in [link.activation and link.activation.name]
            for convolution in [link.convolution and link.convolution.name]
        )
        return "_".join(step for own in steps for step in own if step)

    @property
    def shapes(self) -> list[Shape]:
        """The shape of each link's input, and then that of y."""
        shapes = [self.shape]
        for link in self.links:
            shapes.append(
                link.convolution.output_shape(shapes[-1]) if link.convolution else shapes[-1]
            )
        return shapes

    @property
    def operands(self) -> list[str]:
        """The names of what a call takes, in their order. The absent ones may be None."""
        names, of_links = ["x", "residual", "y", "kept"], ["constants"]
        if self.step == "forward":
            of_links += "eps", "momentum"
        else:
            names += "dy", "dx", "dresidual"
        present = [name for name in self.dtypes if name not in names]
        return [*names, *present, *(f"{n}{i}" for i in range(len(self.links)) for n in of_links)]

    def padded_bytes(self, shape: Shape) -> int:
        """How much room a tensor of that shape takes within the region."""
        dtype, (samples, channels, *lengths) = self.dtypes["x"], shape
        block = block_channels(dtype)
        return whole_blocks(
            ceil_div(channels, block) * block * dtype.itemsize * samples * math.prod(lengths)
        )

    @property
    def statistics_offsets(self) -> list[int]:
        """Where each link's statistics start in "kept", in bytes, and then where they all end."""
        offsets, fields = [0], call.RECORDS["statistics"]
        for link, shape in zip(self.links, self.shapes, strict=False):
            size = whole_blocks(fields * FLOAT64.itemsize * shape[1]) if link.norm else 0
            offsets.append(offsets[-1] + size)
        return offsets

    @property
    def kept_bytes(self) -> int:
        return self.statistics_offsets[-1] + sum(map(self.padded_bytes, self.shapes[1:-1]))

    def for_backward(self, gradients: Mapping[str, DType]) -> "Region":
        """The backward pass that finds these gradients, which are named as operands."""
        read = {
            n: dtype for n, dtype in self.dtypes.items() if n.startswith(("x", "kernel", "factor"))
        }
        return replace(self, step="backward", dtypes=read | dict(gradients))

    def misfit(self) -> Obstacle | None:
        """The first step that no kernel can run as a part of this region."""
        shapes = self.shapes
        for i, link in enumerate(self.links):
            samples, _, *lengths = shapes[i]
            if link.norm is not None and (option := refused_option(link.norm.options)):
                return Obstacle(i, False, f"it trains with {option}")
            if link.has_slope and samples * math.prod(lengths) == 1:
                return Obstacle(i, False, "it has one value for each channel")
            if link.convolution is None and link.norm is None and self.keeps:
                return Obstacle(i, False, "it has no norm")
            if not all(size > 0 for size in shapes[i + 1]):
                return Obstacle(i, True, "its output is empty")
        return None

    def obstacle(self, most_intensity: int | None) -> Obstacle | None:
        """The first step that cannot be a part of this region, or that a framework runs faster.

        `most_intensity` is as in `Setting`.
        """
        if misfit := self.misfit():
            return misfit
        for i, (link, shape) in enumerate(zip(self.links, self.shapes, strict=False)):
            follows_a_step = bool(link.norm or link.activation)
            setting = Setting(
                shape, self.y_is_channels_last, self.keeps, follows_a_step, most_intensity
            )
            if link.convolution and (reason := link.convolution.why_slower(setting)):
                return Obstacle(i, True, reason)
        return None

    def plan_of_norm(self, number: int, tensors: Mapping[str, DType]) -> Plan:
        """The plan of a link's norm alone, on these dense tensors. It has no vectors yet."""
        rule, shape = self.links[number].norm, self.shapes[number]
        assert rule is not None
        order = order_of(self.y_is_channels_last if number else self.x_is_channels_last)
        arranged = call.arrange(rule.mode, shape, 1, order, {})
        specs = {name: ArraySpec.dense(shape, dtype, order) for name, dtype in tensors.items()}
        plan = call.decide(self.step, specs, {}, arranged, is_whole_batch=False).plan
        return replace(plan, options=rule.options)
