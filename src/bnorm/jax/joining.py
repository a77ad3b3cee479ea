"""Joins the norms and convolutions of a jaxpr that feed only each other into regions."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from bnorm.core import region
from bnorm.core.convolutions import Depthwise
from bnorm.jax import finding
from bnorm.jax.finding import Convolution
from bnorm.jax.region import JaxLink, RegionOperation


class _Step(NamedTuple):
    """A norm's equation, or a convolution's with the one that adds its bias."""

    equations: tuple[JaxprEqn, ...]
    convolution: Convolution | None = None
    bias: Any = None

    @property
    def y(self) -> Var:
        return self.equations[-1].outvars[0]

    @property
    def operands(self) -> dict[str, Any]:
        first = self.equations[0]
        if self.convolution is None:
            return dict(first.params["site"].named(first.invars))
        own = dict(zip(("x", "kernel"), first.invars, strict=True))
        return own if self.bias is None else own | {"kernel_bias": self.bias}

    @property
    def channel_axis(self) -> int:
        if self.convolution is not None:
            return self.convolution.of_x[1]
        return int(self.equations[0].params["site"].operation.settings.axes[0])


def _is_usual_norm(equation: JaxprEqn, reads: Counter[Any]) -> bool:
    site = equation.params["site"]
    settings, operands = site.operation.settings, site.named(equation.invars)
    x = operands["x"].aval
    vectors = (operands[n].aval.shape for n in ("mean", "var", "weight", "bias") if n in operands)
    return (
        not (site.mapped or reads[equation.outvars[1]] or region.refused_option(settings.options))
        and operands.keys().isdisjoint(("mask", "inv_std"))
        and len(settings.axes) == 1
        and all(shape == (x.shape[settings.axes[0]],) for shape in vectors)
        and x.size > x.shape[settings.axes[0]]
        and operands.get("residual", operands["x"]).aval.dtype == x.dtype
    )


def _with_bias(step: _Step, reader: JaxprEqn | None) -> _Step:
    """The step with its only reader, if that adds a value for each channel."""
    assert step.convolution is not None
    if reader is None or reader.primitive.name != "add":
        return step
    (bias,), y, axis = (
        (v for v in reader.invars if v is not step.y),
        step.y.aval,
        step.convolution.of_y[1],
    )
    lined_up = tuple(size if a == axis else 1 for a, size in enumerate(y.shape))
    is_bias = isinstance(bias, Var) and (bias.aval.shape, bias.aval.dtype) == (lined_up, y.dtype)
    return step._replace(equations=(*step.equations, reader), bias=bias) if is_bias else step


def _is_pointwise(step: _Step) -> bool:
    return step.convolution is not None and not isinstance(step.convolution.kind, Depthwise)


def _may_follow(steps: Sequence[_Step], step: _Step) -> bool:
    last = steps[-1]
    convolutions = [s.convolution for s in (*steps, step) if s.convolution]
    if "residual" in last.operands or last.channel_axis != step.channel_axis or not convolutions:
        return False
    if any(not c.of_x == c.of_y == convolutions[0].of_x for c in convolutions):
        return False
    if step.convolution is None:
        return last.convolution is not None
    widens = step.y.aval.shape[step.channel_axis] > last.y.aval.shape[step.channel_axis]
    return region.has_room(len(convolutions) - 1, widens)


def regions(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> list[list[_Step]]:
    """The lists of steps that run as one. Pointwise convolutions alone stay XLA's."""
    atoms = [*(atom for equation in equations for atom in equation.invars), *results]
    reads = Counter(atom for atom in atoms if not isinstance(atom, Literal))
    only_reader = {
        v: e for e in equations for v in e.invars if isinstance(v, Var) and reads[v] == 1
    }
    ending_in: dict[Var, list[_Step]] = {}
    for equation in equations:
        kind = finding.kind_of(equation)
        if kind == "norm" and _is_usual_norm(equation, reads):
            step = _Step((equation,))
        elif kind == "convolution" and isinstance(
            found := finding.convolution(equation), Convolution
        ):
            step = _with_bias(_Step((equation,), found), only_reader.get(equation.outvars[0]))
        else:
            continue
        x = step.operands["x"]
        steps = ending_in.get(x) if isinstance(x, Var) and reads[x] == 1 else None
        joins = steps is not None and _may_follow(steps, step)
        ending_in[step.y] = [*ending_in.pop(x), step] if joins else [step]
    return [
        steps
        for steps in ending_in.values()
        if not all(map(_is_pointwise, steps)) and any(s.convolution for s in steps)
    ]


class _Axes(NamedTuple):
    """Where a jaxpr's arrays have their samples, their channels and their other axes."""

    of_x: tuple[int, ...]
    of_y: tuple[int, ...]
    of_kernels: tuple[tuple[int, ...], ...]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(operation: RegionOperation, axes: _Axes, names: tuple[str, ...], *arrays: Any) -> Any:
    """Runs the operation on a jaxpr's arrays, and returns y and the new running statistics."""
    is_last, rank = operation.is_channels_last, len(axes.of_x)
    order = region.order_of(is_last, rank)
    missing = tuple(range(rank - 1, 3) if is_last else range(rank, 4))
    operands = dict(zip(names, arrays, strict=True))
    for name, own in {"x": axes.of_x, "residual": axes.of_y}.items():
        if name in operands:
            moved = operands[name].transpose([own[axis] for axis in order])
            operands[name] = jax.numpy.expand_dims(moved, missing)
    for i, (link, own) in enumerate(zip(operation.links, axes.of_kernels, strict=False)):
        kind, kernel = link.convolution, operands[f"kernel{i}"].transpose(own)
        taps = [window.size for window in kind.windows] if isinstance(kind, Depthwise) else [-1]
        operands[f"kernel{i}"] = kernel.reshape(len(kernel), *taps)
        if (bias := operands.get(f"kernel_bias{i}")) is not None:
            operands[f"kernel_bias{i}"] = bias.ravel()
    results = operation.try_to_run(operands)
    assert results is not None
    y = results["y"].squeeze(missing).transpose(np.argsort([axes.of_y[axis] for axis in order]))
    return y, *(results[name] for name in sorted(results) if name != "y")


def equation_of(steps: Sequence[_Step]) -> JaxprEqn:
    """One equation that does what all the steps' equations do."""
    convolutions = [step.convolution for step in steps if step.convolution]
    axes = _Axes(
        convolutions[0].of_x, convolutions[-1].of_y, tuple(c.of_kernel for c in convolutions)
    )
    is_last, links, norm = axes.of_x[1] != 1 or len(axes.of_x) == 2, list[JaxLink](), None
    operands, running = {"x": steps[0].operands["x"]}, dict[str, Var]()
    for step in steps:
        for name, atom in step.operands.items():
            operands.setdefault(name if name in ("x", "residual") else f"{name}{len(links)}", atom)
        if step.convolution is None:
            (equation,) = step.equations
            norm = equation.params["site"].operation.settings._replace(axes=(3 if is_last else 1,))
            running |= zip(
                (f"mean{len(links)}", f"var{len(links)}"), equation.outvars[2:], strict=False
            )
        else:
            links, norm = (
                [*links, JaxLink(norm, step.convolution.kind, step.convolution.precision)],
                None,
            )
    operation = RegionOperation((*links, *([JaxLink(norm, None)] if norm else [])), is_last)
    old, run = steps[-1].equations[-1], functools.partial(_run, operation, axes, tuple(operands))
    with old.ctx.manager:
        (new,) = jax.make_jaxpr(run)(*(atom.aval for atom in operands.values())).eqns
    outvars = [steps[-1].y, *(running[name] for name in sorted(running))]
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


def joined(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> list[JaxprEqn] | None:
    """The equations with each region as one, in the place of its last. None if there is none."""
    found = regions(equations, results)

    def replaced(chosen: list[list[_Step]]) -> list[JaxprEqn] | None:
        changes = {id(e): None for steps in chosen for step in steps for e in step.equations}
        changes |= {id(steps[-1].equations[-1]): equation_of(steps) for steps in chosen}
        return _in_order([new for e in equations if (new := changes.get(id(e), e)) is not None])

    # Where new running statistics are read on the way, the convolutions run by themselves.
    lone = [
        [s]
        for steps in found
        for s in steps
        if s.convolution and isinstance(s.convolution.kind, Depthwise)
    ]
    return replaced(found) or replaced(lone) if found else None
