"""What a stage of a link sees: its operands, its two sides, its task and its scratch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from bnorm.backends.cpu.kernels.frame import Operands, Record
from bnorm.backends.cpu.kernels.geometry import Words
from bnorm.backends.vector import INT, Builder, Lanes, Pointer, Value
from bnorm.core import region
from bnorm.core.dtypes import FLOAT64, DType
from bnorm.core.formulas import Affine, Slope

# The names with "after_" belong to the norm of the next link. Forward leaves that norm's moments,
# one record for each part, or else applies it on the way out, with its residual and activation.
# If backward has "after_sums", it finishes that norm's gradient: "dy" has yet to pass through any
# activation of the next link that the stage is given, and any "after_factor". Likewise it leaves
# the gradient by its own norm's z in "dx", if it has "sums" to write. It adds any "dresidual".
_OF_A_NORM = (*region.NORM_INPUTS, "leak", "statistics", "constants", "eps", "momentum", "moments")
OPERANDS = {
    "forward": (
        *("x", "y", "residual", "factor", *region.CONVOLUTION_INPUTS),
        *(prefix + name for prefix in ("", "after_") for name in _OF_A_NORM),
    ),
    "backward": (
        *("x", "y", "dy", "dx", "kernel", "leak", "factor", "after_factor", "dresidual"),
        *(f"d{name}" for name in region.PARAMETERS),
        *(
            "constants",
            "after_constants",
            "scale",
            "statistics",
            "sums",
            "after_statistics",
            "after_sums",
        ),
    ),
}

# Positions are brought in and out at most this many at a time, and so no sum in the type of x's
# arithmetic is longer. That many additions lose 8e-6 at the very worst.
CHUNK = 128

# These are the slots of a block's coefficients. They start with its `Affine`.
SLOPE = len(Affine._fields)
KERNEL_BIAS = SLOPE + len(Slope._fields)
LEAK = KERNEL_BIAS + 1
COEFFICIENTS = LEAK + 1
# These are the slots of a block's sums in each part. The inputs have three, and the outputs one.
# With a factor, the inputs have them for each sample of each part, at the sum of those two numbers.
SUM_G, SUM_GU, SUM_LEAK = range(3)
SUM_DY = 0
SUMS = 3


class Signature(NamedTuple):
    step: str
    dtypes: tuple[tuple[str, DType], ...]
    """The names and dtypes of x, and of the other operands that the stage uses."""


class Side(NamedTuple):
    """The channels of a link's input or output, and how the tensors with that shape lie.

    A tensor is a matrix with a row for each position of each sample.
    """

    channels: int
    positions: int
    """How many rows each sample has."""
    blocks: int
    direct_blocks: int
    """How many blocks, from the first on, have a whole vector at each row."""
    row_step: int
    block_step: int
    plane: int
    """How many rows of a channel follow each other in memory: 1 unless the channels come first."""
    streams: int
    """Whether the tensor is written past the caches, if its address is aligned."""
    coefficients_at: int
    sums_at: int
    """This and the field before count bytes from the start of the shared scratch."""


class Geometry(NamedTuple):
    """The start of a link's table. Its two `Side`s follow, and then the convolution's tiling."""

    rows: int
    """How many rows the input has."""
    part_rows: int
    """How many a part has, if the convolution takes a factor."""
    slabs: int
    parts: int
    shares: int
    """How many tasks each slab makes in the stages before and after the convolution."""
    records: int
    """How many records "moments" has."""
    fetches: int
    """Whether the tensors are too large to be in cache."""
    kernel_rows: int
    kernel_plane: int
    """The kernel is a tensor with these rows, and the channels of the side that slabs divide."""
    kernel_is_direct: int
    dkernel_is_direct: int
    """Whether the convolution works on these tensors themselves, and not on copies in blocks."""
    weights_at: int
    kernel_sums_at: int
    gather: int
    scatter: int
    gather_kernel: int
    scatter_kernel: int
    """These four are the addresses of functions in `moving`."""


_NAMES = (*Geometry._fields, *(f"{side}{name}" for side in "xy" for name in Side._fields))


class SideOfFrame:
    """A `Side` as generated code sees it."""

    def __init__(self, frame: "Frame", letter: str) -> None:
        self._frame, self._letter = frame, letter

    def __getattr__(self, name: str) -> Value:
        value: Value = getattr(self._frame.sizes, self._letter + name)
        return value

    def lanes_of(self, block: Value) -> Lanes:
        """Where the block's channels lie in a vector over all channels."""
        lanes = self._frame.lanes
        return self._frame.b.partial(block * lanes, self.channels, lanes)

    def record(self, name: str, fields: int, number: Value | int = 0) -> Record:
        first = Pointer.at(self._frame.word(name), FLOAT64) + self.channels * fields * number
        return Record(first, self.channels, fields)

    def coefficients(self, block: Value) -> "Rows":
        return self._frame.shared(self.coefficients_at, self._frame.real, block * COEFFICIENTS)

    def affine(self, block: Value) -> Affine[Value]:
        return Affine(*map(self.coefficients(block).__getitem__, range(SLOPE)))

    def sums(self, block: Value, part: Value) -> "Rows":
        return self._frame.shared(self.sums_at, FLOAT64, (part * self.blocks + block) * SUMS)

    def slab(self) -> tuple[Value, Value]:
        """The start and stop of the blocks in the task's slab."""
        slab, slabs = self._frame.slab, self._frame.sizes.slabs
        return self.blocks * slab // slabs, self.blocks * (slab + 1) // slabs

    @contextmanager
    def share(self) -> Iterator[Value]:
        """Loops over the task's blocks, in a stage before or after the convolution."""
        frame, (first, stop) = self._frame, self.slab()
        ends = (first + (stop - first) * (frame.part + n) // frame.sizes.shares for n in (0, 1))
        with frame.b.loop(*ends) as block:
            yield block


@dataclass(frozen=True)
class Rows:
    """Vectors that lie evenly spaced, indexed by their number."""

    first: Pointer
    step: Value | int
    lanes: int

    def __getitem__(self, row: Value | int) -> Value:
        return self.first[Lanes(row * self.step, self.lanes)]

    def __setitem__(self, row: Value | int, value: Value | float) -> None:
        self.first[Lanes(row * self.step, self.lanes)] = value


class Frame(Operands):
    """What one call of a stage works on."""

    def __init__(self, b: Builder, signature: Signature) -> None:
        super().__init__(b, OPERANDS[signature.step], signature.dtypes)
        self.is_forward = signature.step == "forward"
        self.lanes = region.block_channels(self.dtypes["x"])
        geometry, _, self._shared, self._local, self.slab, self.part = b.arguments
        with b.at_entry():
            words = Pointer.at(geometry, INT)
            self.tiling = words + len(_NAMES)
        self.sizes = Words(words, _NAMES)
        self.inputs, self.outputs = SideOfFrame(self, "x"), SideOfFrame(self, "y")
        self.divided = self.outputs if self.is_forward else self.inputs
        """The side that is written, whose channels the slabs divide."""

    def record(self, name: str, fields: int) -> Record:
        return self.inputs.record(name, fields)

    def shared(self, offset: Value, dtype: DType, row: Value | int) -> Rows:
        first = Pointer.at(self._shared + offset, dtype) + row * self.lanes
        return Rows(first, self.lanes, self.lanes)

    def local(self, row: Value | int) -> Rows:
        """The thread's own scratch from that vector on."""
        return Rows(Pointer.at(self._local, self.real) + row * self.lanes, self.lanes, self.lanes)

    def weights(self, block: Value) -> Rows:
        """The kernel's rows for a block, in the type of x's arithmetic."""
        return self.shared(self.sizes.weights_at, self.real, block * self.sizes.kernel_rows)

    def kernel_sums(self, block: Value, part: Value, dtype: DType) -> Rows:
        """A part's share of the gradient by those rows."""
        number = part * self.inputs.blocks + block
        return self.shared(self.sizes.kernel_sums_at, dtype, number * self.sizes.kernel_rows)

    def zeros(self, dtype: DType) -> Value:
        return self.b.value(0, dtype, self.lanes)
