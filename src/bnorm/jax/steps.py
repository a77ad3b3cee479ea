"""Gathers each norm and convolution of a jaxpr with the elementwise equations that can join it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from bnorm.core import region
from bnorm.core.convolutions import Pointwise
from bnorm.jax import finding, recognizing
from bnorm.jax.finding import Convolution, Flow, Left
from bnorm.jax.settings import Settings


class Step(NamedTuple):
    """A norm or a convolution, with all that joins it."""

    equations: tuple[JaxprEqn, ...]
    """The norm's or the convolution's own comes first."""
    operands: Mapping[str, Any]
    y: Var
    channel_axis: int | None
    """That of x, or None for a norm that no region can hold."""
    norm: Settings | None = None
    convolution: Convolution | None = None
    joined: tuple[str, ...] = ()
    """What has joined it, in the words of `explain`."""
    scales: tuple[tuple[str, float], ...] = ()
    """The operands that have yet to be multiplied by a number."""
    activates_first: bool = False
    residual_norm: "Step | None" = None

    @property
    def is_pointwise(self) -> bool:
        return self.convolution is not None and isinstance(self.convolution.kind, Pointwise)

    @property
    def may_be_a_region(self) -> bool:
        """Whether a norm's tensor lies as a region's does, even without a convolution."""
        rank = self.y.aval.ndim
        return 2 <= rank <= 4 and self.channel_axis in (1, rank - 1)

    @property
    def is_lone_call(self) -> bool:
        """Whether a norm's own call does all of this. Anything more takes a region."""
        is_more = self.convolution or self.activates_first or self.residual_norm
        return not is_more and self.operands.keys().isdisjoint(("leak", "factor"))

    def then(self, name: str | None, *equations: JaxprEqn, **operands: Any) -> "Step":
        """The step, followed by these equations."""
        return self._replace(
            equations=(*self.equations, *equations),
            operands={**self.operands, **operands},
            y=equations[-1].outvars[0],
            joined=(*self.joined, name) if name else self.joined,
        )


def _varies_along(atom: Any, value: Var, *axes: int | None) -> bool:
    """Whether the atom has one number of the value's dtype for each place along those axes."""
    shape = tuple(size if a in axes else 1 for a, size in enumerate(value.aval.shape))
    return isinstance(atom, Var) and (atom.aval.shape, atom.aval.dtype) == (shape, value.aval.dtype)


def _with_gate(step: Step, flow: Flow) -> Step:
    """The step with a product before it, whose factor has a value for each sample and channel."""
    assert step.convolution is not None
    x = step.operands["x"]
    product = flow.maker.get(x) if step.is_pointwise and flow.is_read_once(x) else None
    if product is None or product.primitive.name != "mul":
        return step
    for gated, gate in (product.invars, product.invars[::-1]):
        is_whole = gated.aval == x.aval and gate.aval.size < x.aval.size
        if is_whole and _varies_along(gate, x, *step.convolution.of_x[:2]):
            return step.then("gate", product, x=gated, factor=gate)._replace(y=step.y)
    return step


def of_convolution(equation: JaxprEqn, flow: Flow) -> Step | Left:
    if isinstance(found := finding.convolution(equation), Left):
        return found
    operands = dict(zip(("x", "kernel"), equation.invars, strict=True))
    step = Step((equation,), operands, equation.outvars[0], found.of_x[1], convolution=found)
    add, bias = flow.only_reader(step.y, "add")
    if add and _varies_along(bias, step.y, found.of_y[1]):
        step = step.then(None, add, kernel_bias=bias)
    return _with_gate(step, flow)


def _with_activation(step: Step, flow: Flow) -> Step:
    assert step.norm is not None
    mapped = step.equations[0].params["site"].mapped
    if step.norm.activation or not (found := flow.activation(step.y, mapped)):
        return step
    activated = step._replace(norm=step.norm._replace(activation=found.activation))
    if found.leak is None:
        return activated.then(found.name, *found.equations)
    has_slopes = found.leak.aval.size == 1 or _varies_along(found.leak, step.y, step.channel_axis)
    if not (has_slopes and step.may_be_a_region):
        return step
    activated = activated._replace(scales=(*step.scales, ("leak", found.leak_sign)))
    return activated.then(found.name, *found.equations, leak=found.leak)


def _with_divisor(step: Step, flow: Flow) -> Step:
    """The step with a division by drop path's chance of keeping a sample."""
    division, chance = flow.only_reader(step.y, "div")
    is_chance = recognizing.is_number(chance) and 0 < chance.val <= 1
    if not (division and is_chance and division.invars[0] is step.y):
        return step
    scales = *step.scales, ("factor", 1 / float(chance.val))
    return step.then(None, division)._replace(scales=scales)


def _with_factor(step: Step, flow: Flow) -> Step:
    """The step with a product by one value for each sample. A `where` is no such product, since it
    also drops a NaN."""
    divided = _with_divisor(step, flow)
    product, factor = flow.only_reader(divided.y, "mul")
    if not (product and _varies_along(factor, step.y, 0)):
        return step
    return _with_divisor(divided.then("drop path", product, factor=factor), flow)


def _with_add(step: Step, flow: Flow) -> Step:
    """The step with the add of a residual, and with any factor before that."""
    assert step.norm is not None
    is_activated = step.norm.activation is not None
    if "residual" in step.operands or (is_activated and not step.may_be_a_region):
        return step
    scaled = _with_factor(step, flow) if step.may_be_a_region else step
    add, residual = flow.only_reader(scaled.y, "add")
    is_alike = isinstance(residual, Var) and residual.aval.update(weak_type=False) == step.y.aval
    if not (add and is_alike) or add in flow.joined_adds:
        return step
    flow.joined_adds.add(add)
    return scaled.then("add", add, residual=residual)._replace(activates_first=is_activated)


def _channel_axis(equation: JaxprEqn) -> int | None:
    site = equation.params["site"]
    settings, operands = site.operation.settings, site.named(equation.invars)
    x, (axis, *others) = operands["x"].aval, settings.axes
    vectors = (operands[n].aval.shape for n in ("mean", "var", "weight", "bias") if n in operands)
    is_usual = (
        not (others or site.mapped or region.refused_option(settings.options))
        and all(shape == (x.shape[axis],) for shape in vectors)
        and x.size > x.shape[axis]
        and operands.get("residual", operands["x"]).aval.dtype == x.dtype
    )
    return axis if is_usual else None


def of_norm(equation: JaxprEqn, flow: Flow) -> Step | Left:
    site, (y, statistics, *_) = equation.params["site"], equation.outvars
    if "mask" in site.primals:
        return Left("its mask would also zero what follows")
    if flow.readers[statistics]:
        return Left("it is already differentiated; put fuse inside grad")
    operands, settings = site.named(equation.invars), site.operation.settings
    step = Step((equation,), operands, y, _channel_axis(equation), settings)
    return _with_activation(_with_add(_with_activation(step, flow), flow), flow)
