"""The contract between front ends and back ends: a checked plan, and the operands that go with it.

A back end turns a `Plan` into a `Program`, and that is bound to a `Host`. The front end then calls
the result with the operands of the plan's step, in the order given here and with None for those
that are absent. Back ends check nothing.

- Tensors have x's shape and the layout's strides. The mask is boolean and may broadcast.
- Addresses need not be aligned.
- Vectors are dense, with one value per channel in the layout's order.
- `statistics`, `moments` and `sums` are float64, with one such vector for each field of the formula
  of that name. Forward writes `statistics`, and backward reads it. A "reduce" writes `moments`, or
  `sums` and the parameters' gradients. Its "finish" reads them, and is given the same outputs.
- With `ghost`, each field of `statistics` has such a vector for each run. With `renorm`, the fields
  of a `Correction` follow the others, and forward takes the limits as scalars.
- `z` is the activation's input. Forward can store it, and backward then needs no residual. The
  operands from `z` on may be left off.
- `gate` holds where z was positive or NaN, and the mask true. Forward sets those bits in zeroed
  memory, and backward then needs no activation. It is a tensor of bits: the element at offset `i`
  is bit `i % n` of byte `i // n`, for the back end's `n` in `GATE_BITS_IN_A_BYTE`.
- `factor` has one value for each sample. It multiplies the norm's result before the add.
- `leak` is a vector that stands for the activation's one constant, as PReLU's slopes do.
- With `residual_statistics`, the residual is normalized with those before it is added. `dresidual`
  is then the gradient by that result. A forward pass without y leaves only its statistics.
- `counter` is one int64, to which forward adds 1. Only Triton and the CPU take it.
- `constants` is the activation's, in float64. Scalars are Python floats.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from bnorm.core.activation import Function
from bnorm.core.dtypes import DType
from bnorm.core.layout import Layout
from bnorm.core.options import DEFAULT, Mode, Options

Step: TypeAlias = Literal["moments", "forward", "backward"]

# How much of a step a plan does. Between "reduce" and "finish" the caller adds in what other ranks
# have found. "output" only writes y again, from the statistics of an earlier forward pass.
Part: TypeAlias = Literal["whole", "reduce", "finish", "output"]

TENSORS = ("x", "mask", "residual", "y", "dy", "dx", "dresidual", "z", "gate", "factor")
# What only a region's last norm has.
FURTHER = ("factor", "leak", "residual_statistics")
PARAMETERS = ("mean", "var", "inv_std", "weight", "bias")
# The names by which callers know the operands that training updates.
RUNNING = {"mean": "running_mean", "var": "running_var", "count": "running_count"}
PARAMETER_GRADIENTS = tuple(f"d{name}" for name in PARAMETERS)
SUMMED_GRADIENTS = (*PARAMETER_GRADIENTS, "dleak")
LIMITS = ("r_max", "d_max")

OPERANDS: dict[Step, tuple[str, ...]] = {
    "moments": ("x", "mask", "moments"),
    "forward": (
        *("x", "mask", "residual", "y", *PARAMETERS, "count"),
        *("statistics", "constants", "eps", "momentum", *LIMITS),
        *("z", "gate", "counter", *FURTHER, "moments"),
    ),
    "backward": (
        *("x", "mask", "residual", "dy", "dx", "dresidual", *PARAMETER_GRADIENTS),
        *("statistics", "constants", "scale", "z", "gate", *FURTHER, "dleak", "sums"),
    ),
}
_SCALARS: dict[Step, tuple[str, ...]] = {
    "moments": (),
    "forward": ("eps", "momentum"),
    "backward": ("scale",),
}


# A GPU's thread has only four float32 values in a row. A byte of their own needs no atomic write.
GATE_BITS_IN_A_BYTE = {"cpu": 8, "triton": 4}


def gate_bytes(elements: int, backend: str) -> int:
    """The size of a gate: whole words and one more, so that kernels can reach any bit by a word."""
    return (elements // (8 * GATE_BITS_IN_A_BYTE[backend]) + 2) * 8


@dataclass(frozen=True)
class Plan:
    step: Step
    mode: Mode
    layout: Layout
    dtypes: Mapping[str, DType]
    """The dtype of each tensor and vector that is present."""
    activation: Function | None = None
    options: Options = DEFAULT
    """An option that has no effect in this plan has its default here."""
    accumulate: frozenset[str] = frozenset()
    """The gradients that are added to their buffers."""
    part: Part = "whole"
    records: int = 1
    """How many sets of `moments` a "finish" merges, in their order."""
    is_in_place: bool = False
    """Whether dx is known to be dy. Kernels are right in that case without knowing it."""
    activates_first: bool = False
    """Whether the activation comes before the factor and the add, and not after them."""

    @property
    def operands(self) -> tuple[str, ...]:
        return OPERANDS[self.step]

    @property
    def scalars(self) -> tuple[str, ...]:
        """The operands that are numbers."""
        has_limits = self.step == "forward" and self.part != "output" and self.options.renorm
        return _SCALARS[self.step] + (LIMITS if has_limits else ())

    @property
    def joins_runs(self) -> bool:
        """Whether a last stage has to write vectors from what it finds for each run."""
        written = SUMMED_GRADIENTS if self.step == "backward" else ("mean",)
        writes = not (self.options.paused or self.dtypes.keys().isdisjoint(written))
        return writes and self.layout.runs is not None


# The C library reuses smaller blocks of memory by itself, without page faults.
LENT_FROM_BYTES = 128 << 10


class Host(NamedTuple):
    """What a front end lends to the kernels."""

    threads: int
    """The most threads that a call may use."""
    executor: Callable[[int], int] | None = None
    """Returns the address of an executor for that many threads. None means bnorm's own pool."""
    device: int = -1
    """The number of the GPU, which has to be the current one during a call."""
    allocator: Callable[[int, DType], Callable[[], Any]] | None = None
    """Returns a function that makes a vector of that length and dtype on the GPU."""
    scratch: Callable[[int], Any] | None = None
    """Lends at least that many bytes on the CPU, for as long as what it returns is alive."""


Runner: TypeAlias = Callable[..., None]


class Program(Protocol):
    """A plan as a back end has prepared it.

    On the CPU and Triton back ends, the plan may hold the sizes of `bnorm.core.sizes`.
    """

    def bind(self, host: Host) -> Runner:
        """Returns the function that runs the plan.

        All code is compiled by then, so that a failure comes before anything is written.
        """

    def describe(self) -> dict[str, str]:
        """What a call would do now, as lines of `explain` by their headings."""
