"""The definition of a region, in float64 NumPy and the reference's norm.

Tensors are arrays with the region's four axes. Nothing is rounded between the links, and of "kept"
only the statistics are used: backward computes the links' inputs again.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bnorm.core.convolutions import Convolution, Depthwise
from bnorm.core.dtypes import FLOAT64, Array
from bnorm.core.options import DEFAULT
from bnorm.core.passes import Rule
from bnorm.core.plan import Host, Plan, Program, Runner
from bnorm.core.region import NORM_VECTORS, Region


def _padded(convolution: Depthwise, x: Array) -> Array:
    return np.pad(x, [(0, 0), (0, 0), *((w.before, w.after) for w in convolution.windows)])


def _taps(convolution: Depthwise, x: Array) -> Iterator[tuple[int, Any]]:
    """Each tap's place in a channel's kernel, and the positions of the padded x that it reads."""
    windows, outputs = convolution.windows, convolution.output_shape(x.shape)[2:]
    for number, place in enumerate(np.ndindex(*(window.size for window in windows))):
        along = zip(place, windows, outputs, strict=True)
        read = (slice(i * w.dilation, i * w.dilation + n * w.stride, w.stride) for i, w, n in along)
        yield number, (..., *read)


def _convolved(convolution: Convolution, x: Array, kernel: Array) -> Any:
    if not isinstance(convolution, Depthwise):
        return np.einsum("oc,nchw->nohw", kernel, x)
    inputs = _padded(convolution, x)
    return sum(inputs[read] * kernel[:, tap, None, None] for tap, read in _taps(convolution, x))


def _gradients(convolution: Convolution, x: Array, kernel: Array, dy: Array) -> tuple[Any, Any]:
    """The gradients of `_convolved` by x and by the kernel."""
    if not isinstance(convolution, Depthwise):
        return np.einsum("oc,nohw->nchw", kernel, dy), np.einsum("nohw,nchw->oc", dy, x)
    inputs = _padded(convolution, x)
    by_inputs, by_kernel = np.zeros_like(inputs), np.zeros_like(kernel)
    for tap, read in _taps(convolution, x):
        by_inputs[read] += dy * kernel[:, tap, None, None]
        by_kernel[:, tap] = (dy * inputs[read]).sum(axis=(0, 2, 3))
    along = zip(convolution.windows, x.shape[2:], strict=True)
    inside: Any = (slice(w.before, w.before + n) for w, n in along)
    return by_inputs[:, :, *inside], by_kernel


class _Call:
    def __init__(self, region: Region, of_norm: Callable[[Plan], Program], operands: Any) -> None:
        self._region, self._of_norm = region, of_norm
        self._given = dict(zip(region.operands, operands, strict=True))

    def _kernel(self, number: int) -> Array:
        kernel = np.array(self._given[f"kernel{number}"], np.float64)
        return kernel.reshape(self._region.shapes[number + 1][1], -1)

    def _factor(self, number: int) -> Array:
        factor = np.array(self._given[f"factor{number}"], np.float64)
        return factor.reshape(*self._region.shapes[number][:2], 1, 1)

    def _norm(self, number: int, step: Any, part: Any, **operands: Any) -> None:
        """Runs a link's steps before its convolution. An identity stands in for a missing norm."""
        region, link = self._region, self._region.links[number]
        channels = region.shapes[number][1]
        statistics = np.array([[0.0], [0.0], [1.0], [1.0], [0.0]]).repeat(channels, axis=1)
        if link.norm is None:
            part = "output" if step == "forward" else part
        elif region.keeps:
            start = region.statistics_offsets[number]
            kept = self._given["kept"][start : start + statistics.nbytes]
            statistics = kept.view(FLOAT64).reshape(statistics.shape)
        links = [*region.links]
        links[number] = link._replace(norm=link.norm or Rule("given", DEFAULT))
        tensors = {name: FLOAT64 for name, tensor in operands.items() if tensor is not None}
        plan = replace(region, step=step, links=tuple(links)).plan_of_norm(number, tensors)
        own = (*NORM_VECTORS, "constants", "eps", "momentum", "dweight", "dbias")
        operands |= {name: self._given.get(f"{name}{number}") for name in own}
        operands |= {"statistics": statistics, "scale": 1.0}
        program = self._of_norm(replace(plan, part=part, activation=link.activation))
        program.bind(Host(1))(*map(operands.get, plan.operands))

    def _through(self, number: int, x: Array, part: str) -> tuple[Array, Array]:
        """Returns what enters a link's convolution, and the link's result."""
        link, activated = self._region.links[number], np.empty(x.shape)
        residual = self._given.get("residual") if link.has_residual else None
        self._norm(number, "forward", part, x=x, y=activated, residual=residual)
        if link.has_factor:
            activated *= self._factor(number)
        if link.convolution is None:
            return activated, activated
        y = _convolved(link.convolution, activated, self._kernel(number))
        if (bias := self._given.get(f"kernel_bias{number}")) is not None:
            y += np.array(bias, np.float64).reshape(-1, 1, 1)
        return activated, y

    def forward(self) -> None:
        x = self._given["x"]
        for number in range(len(self._region.links)):
            _, x = self._through(number, x, "whole")
            if (counter := self._given.get(f"counter{number}")) is not None:
                counter += 1
        self._given["y"][...] = x

    def _store(self, name: str, values: Array) -> None:
        if (target := self._given.get(name)) is not None:
            target[...] = values.reshape(target.shape)

    def backward(self) -> None:
        region, inputs = self._region, [self._given["x"]]
        activated: list[Array] = []
        for number in range(len(region.links)):
            own, y = self._through(number, inputs[-1], "output")
            inputs, activated = [*inputs, y], [*activated, own]
        dy = self._given["dy"].astype(np.float64)
        for number, link in reversed([*enumerate(region.links)]):
            last = {}
            if link.convolution is not None:
                self._store(f"dkernel_bias{number}", dy.sum(axis=(0, 2, 3)))
                kernel = self._kernel(number)
                dy, by_kernel = _gradients(link.convolution, activated[number], kernel, dy)
                self._store(f"dkernel{number}", by_kernel)
            else:
                last = {name: self._given[name] for name in ("residual", "dresidual")}
                last["z"] = self._given["y"] if region.reads_y else None
            if link.has_factor:
                self._store(f"dfactor{number}", (dy * inputs[number]).sum(axis=(2, 3)))
                dy = dy * self._factor(number)
            dx = np.empty(dy.shape)
            self._norm(number, "backward", "whole", x=inputs[number], dy=dy, dx=dx, **last)
            dy = dx
        self._store("dx", dy)


class RegionReference:
    def __init__(self, region: Region, of_norm: Callable[[Plan], Program]) -> None:
        self._region, self._of_norm = region, of_norm

    def bind(self, host: Host) -> Runner:
        return self._run

    def _run(self, *operands: Any) -> None:
        with np.errstate(all="ignore"):
            getattr(_Call(self._region, self._of_norm, operands), self._region.step)()
