"""A checked call of `batch_norm`, as an operation of `bnorm.jax.primitives`."""

from collections.abc import Collection
from dataclasses import dataclass

import jax
import numpy as np

from bnorm.core import call
from bnorm.core.dtypes import FLOAT64
from bnorm.core.plan import OPERANDS, Plan, Step
from bnorm.jax import kernels, paths, plain
from bnorm.jax.settings import Operands, Settings, label


@dataclass(frozen=True)
class NormOperation:
    settings: Settings

    def reason_against_kernels(self, operands: Operands) -> str | None:
        """Why the call needs plain operators, or None if tracing shows no reason.
        `paths.reason_when_lowered` may still find one later."""
        settings = self.settings
        if settings.backend == "plain":
            return "backend is 'plain'"
        if settings.axis_name is not None:
            return "axis_name joins several batches"
        if settings.has_layer_rules and "mask" in operands:
            return "a layer's mask leaves its outputs in place"
        return paths.reason_when_traced(operands)

    def results(self, operands: Operands) -> Operands:
        # The statistics are float64, and travel as pairs of words since JAX may have no such type.
        shape = *self.settings.arrange(operands).statistics_shape, 2
        running = ("mean", "var") if self.settings.updates(operands) else ()
        own = {"y": operands["x"], "statistics": jax.ShapeDtypeStruct(shape, np.uint32)}
        return own | {name: operands[name] for name in running}

    def plain(self, operands: Operands) -> Operands:
        with jax.numpy_dtype_promotion("standard"):
            return plain.forward(operands, self.settings)

    def differentiable(self, operands: Operands) -> Collection[str]:
        return (
            "x",
            "residual",
            "weight",
            "bias",
            *(() if self.settings.training else ("mean", "var")),
        )

    def additive_operand(self, operands: Operands) -> str | None:
        is_last = self.settings.activation is None and "mask" not in operands
        return "residual" if is_last and "residual" in operands else None

    def for_gradients(self) -> "NormOperation":
        return self

    def plan(self, step: Step, operands: Operands, results: Operands) -> Plan:
        settings, arranged = self.settings, self.settings.arrange(operands)
        if step == "backward":
            arranged = arranged._replace(options=arranged.options.for_backward())
        specs = {
            name: call.ArraySpec.dense(array.shape, array.dtype)
            for name, array in operands.items()
            if name in OPERANDS[step] and name != "statistics"
        }
        dtypes = {name: FLOAT64 if name == "statistics" else a.dtype for name, a in results.items()}
        plan, _, copies = call.decide(
            step,
            specs,
            {name: dtype for name, dtype in dtypes.items() if name not in specs},
            arranged,
            activation=settings.activation.function if settings.activation else None,
            label=label,
            is_whole_batch=not settings.has_layer_rules,
        )
        assert not copies, "the parameters have been broadcast, and all arrays are dense"
        return plan

    def on_kernels(self, step: Step, operands: Operands, results: Operands) -> kernels.Pass:
        activation = self.settings.activation
        read = *OPERANDS[step], *["numbers"] * (step == "forward")
        constants = (
            {"constants": activation.constants}
            if activation and activation.constants is not None
            else {}
        )
        return kernels.Pass(self.plan(step, operands, results), constants, read)
