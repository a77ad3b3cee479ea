"""The contract between front ends and the kernels of a region, which is a list of links.

    link      = [norm] [activation] -> convolution
    link      = * gate -> pointwise convolution
    last link = norm [* factor] [+ residual] [activation]
    last link = norm activation [* factor] [+ residual]

Each link reads the result of the one before. A lone norm is a region of one last link. A norm
before a convolution makes no pass of its own: it is applied on the way in, and its moments come
from the convolution before it.

Both kinds of "factor" have x's dtype. A gate has a value for each sample and channel. The other
kind, as of drop path, has a value for each sample and no gradient. A "leak" is a vector that stands
for the activation's constant, as in PReLU. The residual may have a norm of its own, whose number
follows the last link's. If any gradient through that norm is wanted, so is "dresidual".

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
from bnorm.core.layout import Runs, ceil_div
from bnorm.core.options import DEFAULT, Options
from bnorm.core.passes import Rule
from bnorm.core.plan import TENSORS, Part, Plan
from bnorm.core.sizes import minimum

NORM_VECTORS = ("mean", "var", "weight", "bias", "count")
NORM_INPUTS = (*NORM_VECTORS, "counter")
CONVOLUTION_INPUTS = ("kernel", "kernel_bias")
# The inputs of a link that have gradients, which are named with a "d" before them.
PARAMETERS = ("weight", "bias", "leak", "factor", *CONVOLUTION_INPUTS)
# The operands of a norm's plan, beside its tensors, whose dtypes that lists.
_TYPED = (*NORM_INPUTS, "leak", "residual_statistics", "dweight", "dbias", "dleak")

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


def refused_option(in_effect: Options, has_convolutions: bool = True) -> str | None:
    """The name of an option that keeps a norm out of a region, whose kernels lack it."""
    refused = ("ghost", "renorm") if has_convolutions else ("renorm",)
    return next((name for name in refused if name in in_effect.changed()), None)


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
    activates_first: bool = False
    """Whether the activation comes before the factor and the add."""

    @property
    def activates_the_sum(self) -> bool:
        """Whether an activation follows the add. If not, the gradient by the residual is dy."""
        return self.has_residual and self.activation is not None and not self.activates_first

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
    """Whether backward takes the slope of an activation after the add from y, and not from the
    residual. That slope must be the same at the activation's output as at its input."""
    residual_norm: Rule | None = None
    residual_strides: tuple[int, ...] | None = None
    """Those of a residual with gaps, such as a slice of channels. Only forward takes one."""
    adds_x: bool = False
    """Whether the residual is x, so that backward adds its gradient to dx. The first link then has
    no norm, x and y lie alike, and "dresidual" is needed if an activation follows the add."""

    @property
    def name(self) -> str:
        """The steps in their order, as a profiler shows them."""
        steps: list[str | None] = []
        for i, link in enumerate(self.links):
            added = ["factor"] * link.has_factor + ["norm"] * bool(
                self.residual_norm and link.has_residual
            )
            added += ["add"] * link.has_residual
            activation = link.activation.name if link.activation else None
            activation = "prelu" if f"leak{i}" in self.dtypes else activation
            steps += ["norm"] * (link.norm is not None)
            steps += [activation, *added] if link.activates_first else [*added, activation]
            steps.append(link.convolution and link.convolution.name)
        return "_".join(filter(None, steps))

    @property
    def has_convolutions(self) -> bool:
        return self.links[0].convolution is not None

    @property
    def norms(self) -> list[Rule | None]:
        """The norm of each link, and then the residual's."""
        return [*(link.norm for link in self.links), self.residual_norm]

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
        return [*names, *present, *(f"{n}{i}" for i in range(len(self.norms)) for n in of_links)]

    def padded_bytes(self, shape: Shape) -> int:
        """How much room a tensor of that shape takes within the region."""
        dtype, (samples, channels, *lengths) = self.dtypes["x"], shape
        block = block_channels(dtype)
        return whole_blocks(
            ceil_div(channels, block) * block * dtype.itemsize * samples * math.prod(lengths)
        )

    @property
    def statistics_offsets(self) -> list[int]:
        """Where each norm's statistics start in "kept", in bytes, and then where they all end."""
        offsets, fields = [0], call.RECORDS["statistics"]
        for norm, shape in zip(self.norms, self.shapes, strict=True):
            runs = Runs.of(shape, norm and norm.options.ghost)
            channels = shape[1] * (runs.number if runs else 1) if norm else 0
            offsets.append(offsets[-1] + whole_blocks(fields * FLOAT64.itemsize * channels))
        return offsets

    @property
    def kept_bytes(self) -> int:
        return self.statistics_offsets[-1] + sum(map(self.padded_bytes, self.shapes[1:-1]))

    def for_backward(self, gradients: Mapping[str, DType]) -> "Region":
        """The backward pass that finds these gradients, which are named as operands."""
        kinds = "x", "kernel", "factor", "leak"
        read = {name: dtype for name, dtype in self.dtypes.items() if name.startswith(kinds)}
        return replace(self, step="backward", dtypes=read | dict(gradients))

    def misfit(self) -> Obstacle | None:
        """The first step that no kernel can run as a part of this region."""
        shapes = self.shapes
        for i, (norm, (samples, _, *lengths)) in enumerate(zip(self.norms, shapes, strict=True)):
            if norm is None:
                continue
            own = min(i, len(self.links) - 1)
            if option := refused_option(norm.options, self.has_convolutions):
                return Obstacle(own, False, f"it trains with {option}")
            fewest = minimum(samples, norm.options.ghost or samples) * math.prod(lengths)
            if norm.mode == "batch" and fewest == 1:
                return Obstacle(own, False, "it has one value for each channel")
        last, other = self.norms[-2:]
        if last and other and last.options.ghost != other.options.ghost:
            return Obstacle(len(self.links) - 1, False, "the norms at its add differ in their runs")
        for i, link in enumerate(self.links):
            is_simple = self.has_convolutions and not (self.keeps or link.has_factor or other)
            if link.convolution is None and link.norm is None and not is_simple:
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

    def operands_of_norm(self, number: int) -> dict[str, str]:
        """For the plan of a last link or of the residual's norm, each operand's name in the region.

        x and dx are those of a lone norm. "statistics2" stands for that norm's part of "kept".
        """
        last, residual = self.links[-1], len(self.links)
        own = ["constants", "leak", "factor"]
        if self.step == "forward":
            own += *NORM_INPUTS, "eps", "momentum"
            tensors = {"x": "x", "y": "y"} if number < residual else {"x": "residual"}
        else:
            own += "dweight", "dbias", "dleak"
            tensors = {"x": "x", "dy": "dy", "dx": "dx"}
            if number == residual:
                dy = "dresidual" if last.activates_the_sum else "dy"
                tensors = {"x": "residual", "dy": dy, "dx": "dresidual"}
            elif last.activates_the_sum:
                tensors |= {"dresidual": "dresidual"} | ({"z": "y"} if self.reads_y else {})
        adds = last.activates_the_sum and not self.reads_y if self.step == "backward" else True
        if number < residual and last.has_residual and adds:
            tensors["residual"] = "residual"
            tensors |= (
                {"residual_statistics": f"statistics{residual}"} if self.residual_norm else {}
            )
        absent = {"dx", "dresidual"} - self.dtypes.keys()
        named = {name: f"{name}{number}" for name in own if f"{name}{number}" in self.operands}
        named |= {name: given for name, given in tensors.items() if given not in absent}
        return named | {"statistics": f"statistics{number}"}

    @property
    def last_norms(self) -> list[int]:
        """The numbers of a last link and of its residual's norm, in the order of their passes."""
        last = len(self.links) - 1
        if self.links[last].convolution is not None:
            return []
        if self.residual_norm is None:
            return [last]
        if self.step == "forward":
            return [last + 1, last]
        return [last, last + 1] if "dresidual" in self.dtypes else [last]

    def dtype_of(self, name: str) -> DType:
        return self.dtypes["x"] if name in TENSORS else self.dtypes.get(name, FLOAT64)

    def plan_of_norm(self, number: int, dtypes: Mapping[str, DType], part: Part = "whole") -> Plan:
        """The plan of a norm's pass, from the dtypes of its operands by the plan's names."""
        rule, shape = self.norms[number], self.shapes[number]
        assert rule is not None
        order = order_of(self.y_is_channels_last if number else self.x_is_channels_last)
        ghost = DEFAULT._replace(ghost=rule.options.ghost)
        arranged = call.arrange(rule.mode, shape, 1, order, {}, ghost)
        specs = {
            name: ArraySpec.dense((shape[0], 1, 1, 1) if name == "factor" else shape, dtype, order)
            for name, dtype in dtypes.items()
            if name in TENSORS
        }
        if self.residual_strides and "residual" in specs and self.step == "forward":
            specs["residual"] = specs["residual"]._replace(strides=self.residual_strides)
        plan = call.decide(self.step, specs, {}, arranged, is_whole_batch=False).plan
        vectors = {name: dtype for name, dtype in dtypes.items() if name in _TYPED}
        link = self.links[number] if number < len(self.links) else Link()
        # A norm before a convolution leaves its activation to that.
        activation = None if link.convolution else link.activation
        return replace(
            plan,
            dtypes={**plan.dtypes, **vectors},
            activation=activation,
            options=rule.options,
            part=part,
            activates_first=link.activates_first,
        )
