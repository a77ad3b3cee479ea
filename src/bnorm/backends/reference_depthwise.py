"""The definition of a depthwise convolution's step, in float64 NumPy and the reference's norm."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bnorm.backends import reference
from bnorm.core import depthwise, plan
from bnorm.core.depthwise import DepthwisePlan
from bnorm.core.dtypes import Array
from bnorm.core.plan import Host, Runner


def _norm(step: DepthwisePlan, **given: Any) -> None:
    alone = replace(step.of_the_norm(), activation=step.activation, options=step.options)
    reference.prepare(alone).bind(Host(1))(*map(given.get, plan.OPERANDS[step.step]))


def _normalized(step: DepthwisePlan, x: Array, given: dict[str, Any]) -> Array:
    """Returns x after the norm and the activation. Without a norm, an identity stands in for it."""
    own = {name: given.get(name) for name in (*depthwise.VECTORS, "count", "constants", "momentum")}
    own |= {"eps": given.get("eps"), "statistics": given.get("statistics")}
    if step.mode is None:
        step = replace(step, mode="given")
        own |= {"mean": np.zeros(step.shape[1]), "var": np.ones(step.shape[1]), "eps": 0.0}
    if own["statistics"] is None:
        own["statistics"] = np.empty(step.statistics_shape)
    _norm(step, x=x, y=(y := np.empty(step.shape)), **own)
    return y


def _padded(step: DepthwisePlan, x: Array) -> Array:
    return np.pad(x, [(0, 0), (0, 0), *((w.before, w.after) for w in step.windows)])


def _taps(step: DepthwisePlan) -> Iterator[tuple[Any, Any]]:
    """Each tap's place in the kernel, and the positions of the padded input that it reads."""
    for place in np.ndindex(*(window.size for window in step.windows)):
        along = zip(place, step.windows, step.output_shape[2:], strict=True)
        read = (slice(i * w.dilation, i * w.dilation + n * w.stride, w.stride) for i, w, n in along)
        yield (slice(None), *place), (..., *read)


def _kernel(step: DepthwisePlan, given: dict[str, Any]) -> Array:
    """The kernel in float64, shaped so that each tap broadcasts against a tensor."""
    shape = step.shape[1], *(window.size for window in step.windows), 1, 1
    return np.array(given["kernel"], np.float64).reshape(shape)


def _forward(step: DepthwisePlan, given: dict[str, Any]) -> None:
    inputs, kernel = _padded(step, _normalized(step, given["x"], given)), _kernel(step, given)
    y: Any = sum(inputs[read] * kernel[place] for place, read in _taps(step))
    if "kernel_bias" in given:
        y += np.array(given["kernel_bias"], np.float64).reshape(-1, 1, 1)
    after = {name.removeprefix("after_"): v for name, v in given.items() if "after_" in name}
    mode: Any = "given" if "mean" in after else None
    last = replace(step, shape=y.shape, mode=mode, activation=step.after_activation)
    given["y"][...] = _normalized(last, y, after)


def _backward(step: DepthwisePlan, given: dict[str, Any]) -> None:
    x, dy = given["x"].astype(np.float64), given["dy"].astype(np.float64)
    activated, kernel = x.copy(), _kernel(step, given)
    saved = {name: given.get(name) for name in ("x", "statistics", "constants")}
    if step.mode is not None:
        again = replace(step, step="forward").of_the_norm()
        again = replace(again, activation=step.activation, part="output")
        operands = map((saved | {"y": activated}).get, plan.OPERANDS["forward"])
        reference.prepare(again).bind(Host(1))(*operands)
    inputs = _padded(step, activated)
    by_inputs, by_kernel = np.zeros_like(inputs), np.zeros(kernel.shape[:3])
    for place, read in _taps(step):
        by_inputs[read] += dy * kernel[place]
        by_kernel[place] = (dy * inputs[read]).sum(axis=(0, 2, 3))
    for name, values in {"dkernel": by_kernel, "dkernel_bias": dy.sum(axis=(0, 2, 3))}.items():
        if name in given:
            given[name][...] = values.reshape(given[name].shape)
    inside: Any = (
        slice(w.before, w.before + n) for w, n in zip(step.windows, x.shape[2:], strict=True)
    )
    by_activated = by_inputs[:, :, *inside]
    if step.mode is None:
        given["dx"][...] = by_activated
    else:
        results = {name: given.get(name) for name in ("dx", "dweight", "dbias")}
        _norm(step, dy=by_activated, scale=1.0, **saved, **results)


def _run(step: DepthwisePlan, *operands: Any) -> None:
    named = zip(depthwise.OPERANDS[step.step], operands, strict=True)
    with np.errstate(all="ignore"):
        run = _forward if step.step == "forward" else _backward
        run(step, {name: operand for name, operand in named if operand is not None})


def bind(step: DepthwisePlan, host: Host) -> Runner:
    """Returns the function that runs the step. Its tensors are arrays with the plan's four axes."""
    return functools.partial(_run, step)
