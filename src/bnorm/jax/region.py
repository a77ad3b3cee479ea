"""A region as an operation of `bnorm.jax.primitives`. Its operands are those of `core.region`.

On a CPU, XLA's own depthwise convolution takes most of a mobile network's training step.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from bnorm.core.convolutions import Convolution, Depthwise
from bnorm.core.dtypes import in_plan
from bnorm.core.passes import Rule
from bnorm.core.plan import Step
from bnorm.core.region import PARAMETERS, Link, Region, order_of
from bnorm.jax import kernels, paths, primitives
from bnorm.jax.norm import NormOperation
from bnorm.jax.settings import Operands, Settings

_run = jax.jit(primitives.run, static_argnums=0)
_OF_A_NORM = ("mean", "var", "weight", "bias", "numbers")
_KEPT_WORD = np.dtype(np.uint32)


class JaxLink(NamedTuple):
    norm: Settings | None
    """Those of the norm and its activation, for tensors with the region's four axes."""
    convolution: Convolution | None
    precision: Any = None
    """The precision of XLA's convolution, wherever that runs in the place of the kernels."""


@dataclass(frozen=True)
class RegionOperation:
    links: tuple[JaxLink, ...]
    is_channels_last: bool
    keeps: bool = False

    def _region(self, operands: Operands) -> Region:
        links = []
        for norm, convolution, _ in self.links:
            has_residual = convolution is None and "residual" in operands
            activation = norm.activation.function if norm and norm.activation else None
            links.append(
                Link(norm and Rule(norm.mode, norm.options), has_residual, activation, convolution)
            )
        is_last, typed = self.is_channels_last, self._arrays(operands)
        shape = tuple(operands["x"].shape[a] for a in np.argsort(order_of(is_last)))
        dtypes = {name: in_plan(operands[name].dtype) for name in typed if name != "residual"}
        return Region("forward", shape, tuple(links), dtypes, is_last, is_last, self.keeps)

    def _arrays(self, operands: Operands) -> list[str]:
        names = (f"{n}{i}" for i in range(len(self.links)) for n in ("mean", "var", *PARAMETERS))
        return [name for name in ("x", "residual", *names) if name in operands]

    def _updated(self, operands: Operands) -> list[str]:
        training = (i for i, link in enumerate(self.links) if link.norm and link.norm.training)
        return [name for i in training for name in (f"mean{i}", f"var{i}") if name in operands]

    def try_to_run(self, operands: Operands) -> Operands | None:
        """The results, or None if the framework should compute these itself."""
        if paths.reason_when_traced(operands) or self._region(operands).misfit():
            return None
        results: Operands = _run(self, operands)
        return results

    def for_gradients(self) -> "RegionOperation":
        return replace(self, keeps=True)

    def results(self, operands: Operands) -> Operands:
        region = self._region(operands)
        shape = [region.shapes[-1][a] for a in order_of(self.is_channels_last)]
        words = region.kept_bytes // _KEPT_WORD.itemsize if self.keeps else 0
        return {
            "y": jax.ShapeDtypeStruct(shape, operands["x"].dtype),
            "statistics": jax.ShapeDtypeStruct((words,), _KEPT_WORD),
            **{name: operands[name] for name in self._updated(operands)},
        }

    def _convolved(self, link: JaxLink, x: Any, kernel: Any, bias: Any) -> Any:
        layout = "NHWC" if self.is_channels_last else "NCHW"
        if isinstance(link.convolution, Depthwise):
            windows = link.convolution.windows
            y = jax.lax.conv_general_dilated(
                x,
                kernel.transpose(1, 2, 0)[:, :, None],
                [window.stride for window in windows],
                [(window.before, window.after) for window in windows],
                rhs_dilation=[window.dilation for window in windows],
                dimension_numbers=(layout, "HWIO", layout),
                feature_group_count=len(kernel),
                precision=link.precision,
            )
        else:
            spelled = f"{layout},OC->{layout.replace('C', 'O')}"
            y = jax.numpy.einsum(spelled, x, kernel, precision=link.precision)
        return y if bias is None else y + bias.reshape([-1 if a == "C" else 1 for a in layout])

    def plain(self, operands: Operands) -> Operands:
        x, running = operands["x"], dict[str, Any]()
        for i, link in enumerate(self.links):
            if link.norm is not None:
                own = {
                    name: operands[f"{name}{i}"] for name in _OF_A_NORM if f"{name}{i}" in operands
                }
                if link.convolution is None and "residual" in operands:
                    own["residual"] = operands["residual"]
                results = {**NormOperation(link.norm).plain({"x": x, **own})}
                x = results.pop("y")
                running |= {f"{name}{i}": value for name, value in results.items()}
            if link.convolution is not None:
                x = self._convolved(
                    link, x, operands[f"kernel{i}"], operands.get(f"kernel_bias{i}")
                )
        return {"y": x, **running}

    def differentiable(self, operands: Operands) -> Collection[str]:
        return {*self._arrays(operands)} - {*self._updated(operands)}

    def additive_operand(self, operands: Operands) -> str | None:
        norm = self.links[-1].norm
        return "residual" if "residual" in operands and norm and not norm.activation else None

    def on_kernels(self, step: Step, operands: Operands, results: Operands) -> kernels.Pass | None:
        region = self._region(operands)
        if step == "backward":
            if any(name.startswith(("dmean", "dvar")) for name in results):
                return None
            region = region.for_backward({name: in_plan(a.dtype) for name, a in results.items()})
        activations = (link.norm and link.norm.activation for link in self.links)
        constants = {
            f"constants{i}": a.constants
            for i, a in enumerate(activations)
            if a and a.constants is not None
        }
        numbers = [name for name in operands if name.startswith("numbers") and step == "forward"]
        return kernels.Pass(region, constants, [*region.operands, "statistics", *numbers])
