"""A depthwise convolution as an operation of `bnorm.jax.primitives`.

On a CPU, XLA's own takes most of a mobile network's training step.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from bnorm.core import depthwise
from bnorm.core.depthwise import DepthwisePlan, Window
from bnorm.core.dtypes import in_plan
from bnorm.core.plan import Step
from bnorm.jax import kernels, paths, primitives
from bnorm.jax.settings import Operands

_run = jax.jit(primitives.run, static_argnums=0)


@dataclass(frozen=True)
class ConvolutionOperation:
    """A convolution of "x", which has four axes, with "kernel" and an optional "kernel_bias". All
    three have the same dtype."""

    windows: tuple[Window, Window]
    is_channels_last: bool
    precision: Any = None
    """The precision of XLA's convolution, wherever that runs in the place of the kernels."""

    def _plan(self, x: Any) -> DepthwisePlan:
        unsized = DepthwisePlan("forward", (), self.windows, self.is_channels_last, {})
        return replace(unsized, shape=tuple(x.shape[a] for a in np.argsort(unsized.order)))

    def try_to_run(self, operands: Operands) -> Any:
        """The output, or None if the framework should convolve these itself."""
        if paths.reason_when_traced(operands) or not self._plan(operands["x"]).fits():
            return None
        return _run(self, operands)["y"]

    def results(self, operands: Operands) -> Operands:
        plan = self._plan(operands["x"])
        y = jax.ShapeDtypeStruct([plan.output_shape[a] for a in plan.order], operands["x"].dtype)
        return {"y": y, "statistics": jax.ShapeDtypeStruct((0,), np.uint32)}

    def plain(self, operands: Operands) -> Operands:
        kernel, layout = operands["kernel"], "NHWC" if self.is_channels_last else "NCHW"
        y = jax.lax.conv_general_dilated(
            operands["x"],
            kernel.transpose(1, 2, 0)[:, :, None],
            [window.stride for window in self.windows],
            [(window.before, window.after) for window in self.windows],
            rhs_dilation=[window.dilation for window in self.windows],
            dimension_numbers=(layout, "HWIO", layout),
            feature_group_count=len(kernel),
            precision=self.precision,
        )
        if (bias := operands.get("kernel_bias")) is not None:
            y = y + bias.reshape([-1 if letter == "C" else 1 for letter in layout])
        return {"y": y}

    def differentiable(self, operands: Operands) -> Collection[str]:
        return operands.keys()

    def additive_operand(self, operands: Operands) -> str | None:
        return None

    def on_kernels(self, step: Step, operands: Operands, results: Operands) -> kernels.Pass:
        read = [name for name in depthwise.OPERANDS[step] if name != "statistics"]
        unwanted = {"dx": "x"} if step == "backward" and "dx" not in results else {}
        arrays = {**operands, **results, **{n: operands[own] for n, own in unwanted.items()}}
        dtypes = {name: in_plan(array.dtype) for name, array in arrays.items() if name in read}
        plan = replace(self._plan(operands["x"]), step=step, dtypes=dtypes)  # type: ignore[arg-type]
        return kernels.Pass(plan, None, read, unwanted)
