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
from bnorm.core.graph import replay
from bnorm.core.passes import Rule
from bnorm.core.plan import Step
from bnorm.core.region import PARAMETERS, Link, Region, order_of
from bnorm.jax import kernels, paths, primitives
from bnorm.jax.activating import JaxTerm, activate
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
    activates_first: bool = False


def _rule(norm: Settings | None) -> Rule | None:
    return norm and Rule(norm.mode, norm.options)


@dataclass(frozen=True)
class RegionOperation:
    links: tuple[JaxLink, ...]
    is_channels_last: bool
    residual_norm: Settings | None = None
    keeps: bool = False

    @property
    def _norms(self) -> list[Settings | None]:
        return [*(link.norm for link in self.links), self.residual_norm]

    def _region(self, operands: Operands) -> Region:
        links = tuple(
            Link(
                _rule(norm),
                convolution is None and "residual" in operands,
                norm.activation.function if norm and norm.activation else None,
                convolution,
                f"factor{i}" in operands,
                activates_first,
            )
            for i, (norm, convolution, _, activates_first) in enumerate(self.links)
        )
        is_last, typed = self.is_channels_last, self._arrays(operands)
        shape = tuple(operands["x"].shape[a] for a in np.argsort(order_of(is_last)))
        dtypes = {name: in_plan(operands[name].dtype) for name in typed if name != "residual"}
        region = Region("forward", shape, links, dtypes, is_last, is_last, self.keeps)
        return replace(region, residual_norm=_rule(self.residual_norm))

    def _arrays(self, operands: Operands) -> list[str]:
        names = (f"{n}{i}" for i in range(len(self._norms)) for n in ("mean", "var", *PARAMETERS))
        return [name for name in ("x", "residual", *names) if name in operands]

    def _updated(self, operands: Operands) -> list[str]:
        training = (i for i, norm in enumerate(self._norms) if norm and norm.training)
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
        dtype, wide = x.dtype, np.float64 if x.dtype == np.float64 else np.float32

        def normalized(i: int, x: Any) -> Any:
            if (norm := self._norms[i]) is None:
                return x.astype(wide)
            own = {name: operands[f"{name}{i}"] for name in _OF_A_NORM if f"{name}{i}" in operands}
            alone = NormOperation(norm._replace(activation=None))
            results = {**alone.plain({"x": x.astype(wide), **own})}
            running.update((f"{name}{i}", new) for name, new in results.items() if name != "y")
            return results["y"]

        def lined_up(array: Any, *shape: int) -> Any:
            return (
                array.astype(wide).reshape(*shape, 1, 1).transpose(order_of(self.is_channels_last))
            )

        def activated(i: int, z: Any) -> Any:
            activation = norm.activation if (norm := self._norms[i]) else None
            if activation is None or f"leak{i}" not in operands:
                return activate(z, activation)
            leak = lined_up(operands[f"leak{i}"], 1, -1)
            return replay(activation.function.graph, [JaxTerm(z), JaxTerm(leak)]).array

        for i, link in enumerate(self.links):
            z = normalized(i, x)
            z = activated(i, z) if link.activates_first else z
            if f"factor{i}" in operands:
                z *= lined_up(operands[f"factor{i}"], len(z), -1)
            if link.convolution is None and "residual" in operands:
                z += normalized(i + 1, operands["residual"])
            x = (z if link.activates_first else activated(i, z)).astype(dtype)
            if link.convolution is not None:
                kernel, bias = operands[f"kernel{i}"], operands.get(f"kernel_bias{i}")
                x = self._convolved(link, x, kernel, bias)
        return {"y": x, **{name: running[name] for name in self._updated(operands)}}

    def differentiable(self, operands: Operands) -> Collection[str]:
        return {*self._arrays(operands)} - {*self._updated(operands)}

    def additive_operand(self, operands: Operands) -> str | None:
        last = self._region(operands).links[-1]
        is_added = last.has_residual and not (last.activates_the_sum or self.residual_norm)
        return "residual" if is_added else None

    def on_kernels(self, step: Step, operands: Operands, results: Operands) -> kernels.Pass | None:
        region, unasked = self._region(operands), list[str]()
        if step == "backward":
            of_a_sample = [f"dfactor{i}" for i in region.last_norms]
            if any(name.startswith(("dmean", "dvar", *of_a_sample)) for name in results):
                return None
            gradients = {name: in_plan(array.dtype) for name, array in results.items()}
            if self.residual_norm and "dresidual" not in results:
                unasked, gradients["dresidual"] = ["residual"], region.dtypes["x"]
            region = region.for_backward(gradients)
        activations = (link.norm and link.norm.activation for link in self.links)
        constants = {
            f"constants{i}": a.constants
            for i, a in enumerate(activations)
            if a and a.constants is not None
        }
        numbers = [name for name in operands if name.startswith("numbers") and step == "forward"]
        return kernels.Pass(region, constants, [*region.operands, "statistics", *numbers], unasked)
