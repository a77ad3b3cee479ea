"""Joins the norms and convolutions of a jaxpr that feed only each other into regions."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from bnorm.core import region
from bnorm.core.convolutions import Depthwise
from bnorm.jax import finding
from bnorm.jax.finding import Flow, Left
from bnorm.jax.norm import NormOperation
from bnorm.jax.region import JaxLink, RegionOperation
from bnorm.jax.steps import Step, of_convolution, of_norm


def _may_follow(steps: Sequence[Step], step: Step) -> bool:
    last = steps[-1]
    convolutions = [s.convolution for s in (*steps, step) if s.convolution]
    if "residual" in last.operands or last.channel_axis != step.channel_axis or not convolutions:
        return False
    if any(not c.of_x == c.of_y == convolutions[0].of_x for c in convolutions):
        return False
    # A gate can only start a region, and a norm's factor goes by the first axis.
    if "factor" in step.operands and (step.convolution or convolutions[0].of_x[0] != 0):
        return False
    if step.convolution is None:
        return last.convolution is not None
    axis = step.convolution.of_x[1]
    widens = step.y.aval.shape[axis] > last.y.aval.shape[axis]
    return region.has_room(len(convolutions) - 1, widens)


def _join_residual_norms(ending_in: dict[Var, list[Step]], flow: Flow) -> None:
    """Hands each norm that only makes a residual to the step that adds it."""
    for steps in [*ending_in.values()]:
        last, residual = steps[-1], steps[-1].operands.get("residual")
        if not (last.may_be_a_region and flow.is_read_once(residual) and residual in ending_in):
            continue
        other, *more = ending_in[residual]
        is_bare = other.norm and not (more or other.norm.activation or "residual" in other.operands)
        if is_bare and other.channel_axis == last.channel_axis:
            del ending_in[residual]
            both = last.then("the residual's norm", *other.equations, residual=other.operands["x"])
            steps[-1] = both._replace(y=last.y, residual_norm=other)


def _gains(steps: Sequence[Step]) -> bool:
    """Pointwise convolutions alone stay XLA's, and a norm that nothing joins stays as it is."""
    if len(steps) == 1 and steps[0].norm:
        return bool(steps[0].joined)
    return not all(step.is_pointwise for step in steps)


def found_in(equations: Sequence[JaxprEqn], flow: Flow) -> dict[JaxprEqn, Step | Left]:
    """The step that each norm and convolution starts, or why it starts none."""
    gather = {"norm": of_norm, "convolution": of_convolution}
    return {e: gather[kind](e, flow) for e in equations if (kind := finding.kind_of(e))}


def _chains(equations: Sequence[JaxprEqn], flow: Flow) -> list[list[Step]]:
    """The lists of steps that could run as one."""
    ending_in: dict[Var, list[Step]] = {}
    for step in found_in(equations, flow).values():
        if isinstance(step, Step):
            x = step.operands["x"]
            joins = flow.is_read_once(x) and x in ending_in and _may_follow(ending_in[x], step)
            ending_in[step.y] = [*ending_in.pop(x), step] if joins else [step]
    _join_residual_norms(ending_in, flow)
    return [*filter(_gains, ending_in.values())]


class _Axes(NamedTuple):
    """Where a jaxpr's arrays have their samples, their channels and their other axes."""

    of_x: tuple[int, ...]
    of_y: tuple[int, ...]
    of_kernels: tuple[tuple[int, ...], ...]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run(
    operation: RegionOperation,
    axes: _Axes,
    names: tuple[str, ...],
    scales: tuple[tuple[str, float], ...],
    *arrays: Any,
) -> Any:
    """Runs the operation on a jaxpr's arrays, and returns y and the new running statistics."""
    is_last, rank = operation.is_channels_last, len(axes.of_x)
    order = region.order_of(is_last, rank)
    missing = tuple(range(rank - 1, 3) if is_last else range(rank, 4))
    operands = dict(zip(names, arrays, strict=True))
    for name, own in {"x": axes.of_x, "residual": axes.of_y}.items():
        if name in operands:
            moved = operands[name].transpose([own[axis] for axis in order])
            operands[name] = jax.numpy.expand_dims(moved, missing)
    for name, scale in scales:
        operands[name] *= scale
    channels = operands["x"].shape[3 if is_last else 1]
    for i, link in enumerate(operation.links):
        if (leak := operands.get(f"leak{i}")) is not None:
            operands[f"leak{i}"] = jax.numpy.broadcast_to(leak.ravel(), channels)
        if (factor := operands.get(f"factor{i}")) is not None:
            operands[f"factor{i}"] = factor.transpose(axes.of_x).ravel()
        if (kind := link.convolution) is not None:
            kernel = operands[f"kernel{i}"].transpose(axes.of_kernels[i])
            taps = [window.size for window in kind.windows] if isinstance(kind, Depthwise) else [-1]
            channels = len(kernel)
            operands[f"kernel{i}"] = kernel.reshape(channels, *taps)
        if (bias := operands.get(f"kernel_bias{i}")) is not None:
            operands[f"kernel_bias{i}"] = bias.ravel()
    results = operation.try_to_run(operands)
    assert results is not None
    y = results["y"].squeeze(missing).transpose(np.argsort([axes.of_y[axis] for axis in order]))
    return y, *(results[name] for name in sorted(results) if name != "y")


def _axes_of(steps: Sequence[Step]) -> _Axes:
    if convolutions := [step.convolution for step in steps if step.convolution]:
        of_kernels = tuple(convolution.of_kernel for convolution in convolutions)
        return _Axes(convolutions[0].of_x, convolutions[-1].of_y, of_kernels)
    channel = steps[0].channel_axis
    assert channel is not None
    own = 0, channel, *(axis for axis in range(1, steps[0].y.aval.ndim) if axis != channel)
    return _Axes(own, own, ())


def _lone_call(step: Step) -> JaxprEqn:
    assert step.norm is not None
    equation, operation = step.equations[0], NormOperation(step.norm)
    site = equation.params["site"]._replace(operation=operation, primals=tuple(step.operands))
    invars, outvars = [*step.operands.values()], [step.y, *equation.outvars[1:]]
    return equation.replace(invars=invars, outvars=outvars, params={"site": site})


def is_region(steps: Sequence[Step]) -> bool:
    return not all(step.is_lone_call for step in steps)


def _equation_of(steps: Sequence[Step]) -> JaxprEqn:
    """One equation that does what all the steps' equations do."""
    if not is_region(steps):
        return _lone_call(steps[0])
    axes, last = _axes_of(steps), steps[-1]
    is_last, links = axes.of_x[1] != 1 or len(axes.of_x) == 2, list[JaxLink]()
    operands, running, scales = {"x": steps[0].operands["x"]}, dict[str, Var](), list[Any]()
    norm = None
    for step in (*steps, *filter(None, [last.residual_norm])):
        i = len(links)
        for name, atom in step.operands.items():
            operands.setdefault(name if name in ("x", "residual") else f"{name}{i}", atom)
        scales += [(f"{name}{i}", scale) for name, scale in step.scales]
        if step.norm is not None:
            norm = step.norm._replace(axes=(3 if is_last else 1,))
            running |= zip((f"mean{i}", f"var{i}"), step.equations[0].outvars[2:], strict=False)
        if step.convolution is not None:
            links.append(JaxLink(norm, step.convolution.kind, step.convolution.precision))
            norm = None
        elif step is last:
            links.append(JaxLink(norm, None, activates_first=step.activates_first))
            norm = None
    operation, old = RegionOperation(tuple(links), is_last, norm), last.equations[0]
    run = functools.partial(_run, operation, axes, tuple(operands), tuple(scales))
    with old.ctx.manager:
        (new,) = jax.make_jaxpr(run)(*(atom.aval for atom in operands.values())).eqns
    outvars = [last.y, *(running[name] for name in sorted(running))]
    return new.replace(invars=[*operands.values()], outvars=outvars, source_info=old.source_info)


def _in_order(equations: Sequence[JaxprEqn]) -> list[JaxprEqn] | None:
    """Moves each equation behind those whose results it reads. None means that this cannot be done,
    or would move an effect."""
    to_come = {v for equation in equations for v in equation.outvars}
    ordered, waiting = [], []
    for equation in equations:
        waiting.append(equation)
        while ready := [
            e for e in waiting if to_come.isdisjoint(v for v in e.invars if isinstance(v, Var))
        ]:
            ordered += ready
            to_come.difference_update(v for e in ready for v in e.outvars)
            waiting = [e for e in waiting if all(e is not other for other in ready)]
        if any(e.effects for e in waiting):
            return None
    return None if waiting else ordered


def _replaced(equations: Sequence[JaxprEqn], chains: list[list[Step]]) -> list[JaxprEqn] | None:
    """The equations with each chain as one, in the place of its last. None is as in `_in_order`."""
    gone = {e for steps in chains for step in steps for e in step.equations}
    new = {steps[-1].y: _equation_of(steps) for steps in chains}
    changed = (new.get(e.outvars[0]) if e in gone else e for e in equations)
    return _in_order([equation for equation in changed if equation is not None])


def joined(
    equations: Sequence[JaxprEqn], results: Sequence[Any]
) -> tuple[Sequence[JaxprEqn], list[list[Step]]]:
    """The new equations, and the lists of steps that each run as one of them."""
    chains, chosen = _chains(equations, Flow(equations, results)), []
    if new := _replaced(equations, chains):
        return new, chains
    # Some chain reads new running statistics of its own. Its steps then run by themselves.
    for steps in chains:
        if new := _replaced(equations, [steps]):
            equations = new
            chosen.append(steps)
        elif len(steps) > 1:
            chains += [[step] for step in steps if _gains([step])]
    return equations, chosen
