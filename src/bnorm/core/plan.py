"""The contract between front ends and back ends: a checked plan, and the operands that go with it.

A back end turns a `Plan` into a `Program`, once. The front end then calls `run` with the operands
of the plan's step, in the order given here and with None for those that are absent. Back ends
check nothing.

- Tensors have x's shape and the layout's strides. The mask is boolean and may broadcast.
- Addresses need not be aligned.
- Vectors are dense, with one value per channel in the layout's order.
- `statistics`, `moments` and `sums` are float64, with one such vector for each field of the formula
  of that name. Forward writes `statistics`, and backward reads it. A "reduce" writes `moments`, or
  `sums` and the parameters' gradients. Its "finish" reads them, and is given the same outputs.
- `z` is the activation's input. Forward can store it, and backward then needs no residual. The
  operands from it on may be left off.
- `constants` is the activation's, in float64. Scalars are Python floats.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from bnorm.core.activation import Function
from bnorm.core.dtypes import DType
from bnorm.core.layout import Layout

Step: TypeAlias = Literal["moments", "forward", "backward"]

# Where the statistics come from. "batch" also updates the running `mean` and `var`, if present;
# "online" updates them and then uses them; "given" only reads `mean`, and `var` or `inv_std`.
Mode: TypeAlias = Literal["batch", "online", "given"]

# How much of a step a plan does. Between "reduce" and "finish" the caller adds in what other ranks
# have found. "output" only writes y again, from the statistics of an earlier forward pass.
Part: TypeAlias = Literal["whole", "reduce", "finish", "output"]

TENSORS = ("x", "mask", "residual", "y", "dy", "dx", "dresidual", "z")
PARAMETERS = ("mean", "var", "inv_std", "weight", "bias")
PARAMETER_GRADIENTS = tuple(f"d{name}" for name in PARAMETERS)

OPERANDS: dict[Step, tuple[str, ...]] = {
    "moments": ("x", "mask", "moments"),
    "forward": (
        *("x", "mask", "residual", "y", *PARAMETERS, "count"),
        *("statistics", "constants", "eps", "momentum", "z", "moments"),
    ),
    "backward": (
        *("x", "mask", "residual", "dy", "dx", "dresidual", *PARAMETER_GRADIENTS),
        *("statistics", "constants", "scale", "z", "sums"),
    ),
}
SCALARS: dict[Step, tuple[str, ...]] = {
    "moments": (),
    "forward": ("eps", "momentum"),
    "backward": ("scale",),
}


@dataclass(frozen=True)
class Plan:
    step: Step
    mode: Mode
    layout: Layout
    dtypes: Mapping[str, DType]
    """Of the tensors and vectors that are present."""
    activation: Function | None = None
    unbiased: bool = True
    skip_nonfinite: bool = False
    accumulate: frozenset[str] = frozenset()
    """The gradients that are added to their buffers."""
    part: Part = "whole"
    records: int = 1
    """How many sets of `moments` a "finish" merges, in their order."""


class Program(Protocol):
    def run(self, operands: list[Any]) -> None: ...

    def describe(self) -> dict[str, str]:
        """What `run` would do now, as lines of `explain` by their headings."""
