"""Makes the job of a link, from what its convolution asks for."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Literal, NamedTuple

from bnorm.backends.cpu import settings
from bnorm.backends.cpu.kernels import Kernel
from bnorm.backends.cpu.links import edges, moving, vectors
from bnorm.backends.cpu.links.frame import COEFFICIENTS, SUMS, Frame, Geometry, Side, Signature
from bnorm.backends.cpu.program import Job
from bnorm.backends.cpu.runtime import job
from bnorm.backends.vector import CACHE_LINE
from bnorm.backends.vector.jit import Code
from bnorm.core import region, sizes
from bnorm.core.dtypes import FLOAT64, DType, Shape, compute_dtype
from bnorm.core.layout import ceil_div
from bnorm.core.region import Link

# From this size, a tensor within a region is stored without passing through the caches.
STREAM_FROM_BYTES = 4 << 20
# Tensors that are smaller than this together are likely to be in the cores' own caches.
FETCH_FROM_BYTES = 1 << 20
# Laying out this many values of a kernel, or adding up so many sums, is worth a task of its own.
VALUES_OF_A_SHARE = 4096

_OF_THE_LINK = ("y", "statistics", "leak", "factor")
_OF_THE_CONVOLUTION = {
    "forward": (
        *(*_OF_THE_LINK, "residual", "kernel_bias"),
        *("after_mean", "after_leak", "after_moments"),
    ),
    "backward": (
        *(*_OF_THE_LINK, "dy", "dx", "dkernel", "dkernel_bias", "dfactor", "dleak"),
        *("sums", "after_sums", "after_factor", "dresidual"),
    ),
}
_PREPARED = {
    "forward": (
        *(*region.NORM_INPUTS, *region.CONVOLUTION_INPUTS, "statistics", "leak"),
        *(f"after_{name}" for name in (*region.NORM_VECTORS, "leak")),
    ),
    "backward": ("kernel", "dfactor", "statistics", "leak", "after_sums"),
}
_FINISHED = (*(f"d{name}" for name in region.PARAMETERS), "statistics", "sums")

# Within a region a tensor lies in "blocks": all rows of its first block, then all of the next.
Lying = Literal["first", "last", "blocks"]


class LinkPlan(NamedTuple):
    """A link with a convolution, as a job of its own."""

    step: str
    link: Link
    shapes: tuple[Shape, Shape]
    """Those of its input and its output."""
    lying: tuple[Lying, Lying]
    dtypes: Mapping[str, DType]
    """The dtype of each of `frame.OPERANDS` that is present."""
    after: Link = Link()
    """The next link's activation and its place, if this job applies that."""
    records: int = 1
    is_reversed: bool = False
    """Whether the parts run from the last to the first."""

    @property
    def lanes(self) -> int:
        return region.block_channels(self.dtypes["x"])

    @property
    def has_channels_first(self) -> bool:
        """Whether both sides have. A lone norm's threads then divide the channels."""
        return self.lying == ("first", "first")

    @property
    def rows(self) -> list[int]:
        return [samples * math.prod(lengths) for samples, _, *lengths in self.shapes]

    @property
    def blocks(self) -> list[int]:
        return [ceil_div(shape[1], self.lanes) for shape in self.shapes]


class Work(NamedTuple):
    """What a kind of convolution asks for. Its stage runs on each part of each slab."""

    stage: Callable[..., None]
    threads: int
    slabs: int
    parts: int
    keeps_channels_apart: bool
    """Whether a slab needs no other channels than its own."""
    kernel_rows: int
    kernel_plane: int
    kernel_sums_dtype: DType
    buffer_vectors: int
    """How much of a thread's scratch it needs, from `edges.BUFFERS_AT` on."""
    tiling: Callable[..., bytes]
    """Makes the end of the job's table, from the addresses of the `helpers`."""
    helpers: tuple[Code, ...] = ()
    part_rows: int = 0
    kernel_is_direct: bool = False
    dkernel_is_direct: bool = False


def _side(plan: LinkPlan, index: int, coefficients_at: int, sums_at: int) -> Side:
    (_, channels, *lengths), lying, lanes = plan.shapes[index], plan.lying[index], plan.lanes
    blocks, rows, places = plan.blocks[index], plan.rows[index], (coefficients_at, sums_at)
    counts = channels, math.prod(lengths), blocks
    if lying == "blocks":
        streams = rows * channels * plan.dtypes["x"].itemsize >= STREAM_FROM_BYTES
        return Side(*counts, blocks, lanes, rows * lanes, 1, streams, *places)
    plane = math.prod(lengths) if lying == "first" else 1
    direct = sizes.choose(plane == 1, channels // lanes, 0)
    return Side(*counts, direct, sizes.choose(plane == 1, channels, 1), lanes, plane, 0, *places)


def _stages(plan: LinkPlan, work: Work) -> list[Kernel]:
    def kernel(stage: Callable[..., None], names: Iterable[str], *options: Hashable) -> Kernel:
        dtypes = tuple((n, plan.dtypes[n]) for n in ("x", *names) if n in plan.dtypes)
        return Kernel(stage, Signature(plan.step, dtypes), options, Frame)

    prepared, convolved, link = _PREPARED[plan.step], _OF_THE_CONVOLUTION[plan.step], plan.link
    convolve = kernel(work.stage, convolved, link.activation, plan.after)
    if plan.step == "forward":
        return [kernel(vectors.prepare, prepared, link.norm), convolve]
    return [
        kernel(vectors.prepare, prepared, None),
        convolve,
        kernel(vectors.finish, _FINISHED, work.kernel_sums_dtype),
    ]


def _movers(plan: LinkPlan) -> list[Kernel]:
    """The functions of `moving`, in the order of `Geometry`."""
    dtype, kernel = plan.dtypes["x"], plan.dtypes["kernel"]
    real, gradient = compute_dtype(dtype), plan.dtypes.get("dkernel", kernel)
    pairs = (
        (dtype, dtype, True),
        (dtype, dtype, False),
        (kernel, real, True),
        (gradient, real, False),
    )
    return [
        Kernel(
            moving.move,
            moving.Signature(tensor, buffer, plan.lanes, is_inward),
            frame=moving.Move,
            arguments=moving.Move.ARGUMENTS,
        )
        for tensor, buffer, is_inward in pairs
    ]


def job_of(plan: LinkPlan, work: Work) -> Job:
    target, is_backward = settings.target(), plan.step == "backward"
    kernels = _stages(plan, work), _movers(plan)
    code = [*([k.compile(target) for k in own] for own in kernels), work.helpers]
    stages, movers, helpers = ([c.addresses["stage"] for c in own] for own in code)

    (inputs, outputs), lanes = plan.blocks, plan.lanes
    records = work.parts + plan.link.has_factor * plan.shapes[0][0]
    wide = is_backward * records * lanes * FLOAT64.itemsize
    kernel_vectors = (inputs if is_backward else outputs) * work.kernel_rows
    copied = sizes.choose(work.kernel_is_direct, 0, kernel_vectors)
    copies = sizes.choose(work.dkernel_is_direct, 0, work.parts * ("dkernel" in plan.dtypes))
    kernel_sums = copies * kernel_vectors * lanes
    *at, shared_bytes = itertools.accumulate(
        (
            *(inputs * COEFFICIENTS * CACHE_LINE, inputs * SUMS * wide),
            *(outputs * COEFFICIENTS * CACHE_LINE, outputs * SUMS * wide),
            *(copied * CACHE_LINE, kernel_sums * work.kernel_sums_dtype.itemsize),
        ),
        initial=0,
    )
    threads = sizes.minimum(work.threads, work.slabs * work.parts)
    values = copied * lanes + kernel_sums + (inputs + outputs) * lanes * plan.records
    shares = sizes.minimum(ceil_div(threads, work.slabs), ceil_div(values, VALUES_OF_A_SHARE))
    tensor_bytes = sum(map(math.prod, plan.shapes)) * plan.dtypes["x"].itemsize
    geometry = Geometry(
        *(plan.rows[0], work.part_rows, work.slabs, work.parts, shares, plan.records),
        *(tensor_bytes >= FETCH_FROM_BYTES, work.kernel_rows, work.kernel_plane),
        *(work.kernel_is_direct, work.dkernel_is_direct, *at[4:], *movers),
    )
    header = job.JobHeader(
        threads=threads,
        by_slab=work.keeps_channels_apart & (work.parts == 1),
        slabs=work.slabs,
        stages=len(stages),
        shared_bytes=shared_bytes,
        local_bytes=(edges.BUFFERS_AT + work.buffer_vectors) * CACHE_LINE,
        divides_slabs=work.keeps_channels_apart and plan.has_channels_first,
        reversed_stage=1 if plan.is_reversed else -1,
    )
    listed = [job.Stage(stage, work.parts if i == 1 else shares) for i, stage in enumerate(stages)]
    words = [*geometry, *_side(plan, 0, *at[:2]), *_side(plan, 1, *at[2:4])]
    start = sizes.packed(job.table(header, listed, words))
    table = sizes.later(bytes.__add__, start, work.tiling(*helpers))
    return Job([c for own in code for c in own], threads, table, job.scratch_bytes(header))
