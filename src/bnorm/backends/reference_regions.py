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
from bnorm.core.layout import Runs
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
        self._records: dict[int, Array] = {}

    def _kernel(self, number: int) -> Array:
        kernel = np.array(self._given[f"kernel{number}"], np.float64)
        return kernel.reshape(self._region.shapes[number + 1][1], -1)

    def _gate(self, number: int) -> Array:
        gate = np.array(self._given[f"factor{number}"], np.float64)
        return gate.reshape(*self._region.shapes[number][:2], 1, 1)

    def _statistics(self, number: int) -> Array:
        """Where a norm keeps them. Those of an identity stand in for a missing norm's."""
        if number not in self._records:
            region, channels = self._region, self._region.shapes[number][1]
            record = np.array([[0.0], [0.0], [1.0], [1.0], [0.0]]).repeat(channels, axis=1)
            if (norm := region.norms[number]) is not None:
                runs = Runs.of(region.shapes[number], norm.options.ghost)
                record = np.tile(record, runs.number if runs else 1)
                if region.keeps:
                    kept = self._given["kept"][region.statistics_offsets[number] :]
                    record = kept[: record.nbytes].view(FLOAT64).reshape(record.shape)
            self._records[number] = record
        return self._records[number]

    def _norm(self, number: int, step: Any, part: Any, **operands: Any) -> None:
        """Runs a link's steps before its convolution, or else the residual's norm."""
        region, links = self._region, [*self._region.links]
        if number < len(links):
            link = links[number]
            part = "output" if step == "forward" and link.norm is None else part
            links[number] = link._replace(norm=link.norm or Rule("given", DEFAULT))
            if link.convolution is None and link.has_factor:
                operands["factor"] = self._given[f"factor{number}"].reshape(-1, 1, 1, 1)
        tensors = {name: FLOAT64 for name, tensor in operands.items() if tensor is not None}
        plan = replace(region, step=step, links=tuple(links)).plan_of_norm(number, tensors, part)
        if number < len(links):
            plan = replace(plan, activation=links[number].activation)
        own = (*NORM_VECTORS, "leak", "constants", "eps", "momentum", "dweight", "dbias", "dleak")
        operands |= {name: self._given.get(f"{name}{number}") for name in own}
        operands |= {"statistics": self._statistics(number), "scale": 1.0}
        if operands.get("residual") is not None and region.residual_norm:
            operands["residual_statistics"] = self._statistics(len(links))
        self._of_norm(plan).bind(Host(1))(*map(operands.get, plan.operands))
        if part == "whole" and (counter := self._given.get(f"counter{number}")) is not None:
            counter += 1

    def _through(self, number: int, x: Array, part: str) -> tuple[Array, Array]:
        """Returns what enters a link's convolution, and the link's result."""
        link, activated = self._region.links[number], np.empty(x.shape)
        residual = self._given.get("residual") if link.has_residual else None
        self._norm(number, "forward", part, x=x, y=activated, residual=residual)
        if link.convolution is None:
            return activated, activated
        if link.has_factor:
            activated *= self._gate(number)
        y = _convolved(link.convolution, activated, self._kernel(number))
        if (bias := self._given.get(f"kernel_bias{number}")) is not None:
            y += np.array(bias, np.float64).reshape(-1, 1, 1)
        return activated, y

    def forward(self) -> None:
        x, links = self._given["x"], self._region.links
        if self._region.residual_norm:
            self._norm(len(links), "forward", "whole", x=self._given["residual"])
        for number in range(len(links)):
            _, x = self._through(number, x, "whole")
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
        by_residual = dy.copy()
        for number, link in reversed([*enumerate(region.links)]):
            last = {}
            if link.convolution is not None:
                self._store(f"dkernel_bias{number}", dy.sum(axis=(0, 2, 3)))
                kernel = self._kernel(number)
                dy, by_kernel = _gradients(link.convolution, activated[number], kernel, dy)
                self._store(f"dkernel{number}", by_kernel)
                if link.has_factor:
                    self._store(f"dfactor{number}", (dy * inputs[number]).sum(axis=(2, 3)))
                    dy = dy * self._gate(number)
            elif link.activates_the_sum:
                last = {"residual": self._given["residual"], "dresidual": by_residual}
                last["z"] = self._given["y"] if region.reads_y else None
            dx = np.empty(dy.shape)
            self._norm(number, "backward", "whole", x=inputs[number], dy=dy, dx=dx, **last)
            dy = dx
        self._store("dx", dy + by_residual if region.adds_x else dy)
        if region.residual_norm:
            given = {"x": self._given["residual"], "dy": by_residual.copy(), "dx": by_residual}
            self._norm(len(region.links), "backward", "whole", **given)
        self._store("dresidual", by_residual)


class RegionReference:
    def __init__(self, region: Region, of_norm: Callable[[Plan], Program]) -> None:
        self._region, self._of_norm = region, of_norm

    def bind(self, host: Host) -> Runner:
        return self._run

    def _run(self, *operands: Any) -> None:
        with np.errstate(all="ignore"):
            getattr(_Call(self._region, self._of_norm, operands), self._region.step)()
