"""The stages before and after a convolution, which work on its vectors and its kernel."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from bnorm.backends.cpu.kernels import moments
from bnorm.backends.cpu.kernels.frame import CHANNEL_LANES, SlabVectors
from bnorm.backends.cpu.links import edges
from bnorm.backends.cpu.links import frame as slots
from bnorm.backends.cpu.links.frame import CHUNK, Frame, SideOfFrame
from bnorm.backends.vector import Lanes, Value, Variable
from bnorm.core import formulas, passes
from bnorm.core.dtypes import FLOAT64, DType
from bnorm.core.formulas import Statistics, Sums
from bnorm.core.options import DEFAULT

_STATISTICS, _SUMS = len(Statistics._fields), len(Sums._fields)


@contextmanager
def _channels(frame: Frame, side: SideOfFrame) -> Iterator[tuple[Value, Lanes, Value]]:
    """Loops over the task's channels, a few at a time, up to the end of their last block.

    It yields their block, their place in a vector, and their first lane in the block.
    """
    with side.share() as block, frame.b.loop(0, frame.lanes, CHANNEL_LANES) as lane:
        start = (block * frame.lanes + lane).min(side.channels)
        yield block, frame.b.partial(start, side.channels, CHANNEL_LANES), lane


def _store(
    side: SideOfFrame, block: Value, lane: Value, slot: int, values: Iterable[Value]
) -> None:
    rows = side.coefficients(block)
    for i, value in enumerate(values, slot):
        rows.first[Lanes(lane + i * rows.lanes, CHANNEL_LANES)] = value


def _statistics(frame: Frame, at: Lanes, rule: passes.Rule | None) -> Statistics[Value]:
    """The statistics of the link's own norm. With a `rule` they are found first, and the running
    ones updated."""
    saved = frame.inputs.record("statistics", _STATISTICS)
    if rule is not None:
        record_of = partial(frame.inputs.record, "moments", moments.FIELDS)
        is_given = rule.mode == "given"
        batch = None if is_given else moments.merge_all(frame.sizes.records, record_of, at)
        saved[at] = passes.statistics(SlabVectors(frame, at), batch, rule)
    return Statistics(*saved[at])


def _prepare_outputs(frame: Frame) -> None:
    side = frame.outputs
    with _channels(frame, side) as (block, at, lane):
        if frame.has("kernel_bias"):
            _store(side, block, lane, slots.KERNEL_BIAS, [frame.vector("kernel_bias")[at]])
        if frame.has("after_leak"):
            _store(side, block, lane, slots.LEAK, [frame.vector("after_leak")[at]])
        if frame.has("after_mean"):
            given = passes.Rule("given", DEFAULT)
            used = passes.statistics(SlabVectors(frame, at, "after_"), None, given)
            _store(side, block, lane, 0, formulas.affine(used, frame.narrow))
        if frame.has("after_sums"):
            used = Statistics(*side.record("after_statistics", _STATISTICS)[at])
            slope = formulas.slope(used, Sums(*side.record("after_sums", _SUMS)[at]), frame.narrow)
            _store(side, block, lane, 0, [*formulas.affine(used, frame.narrow), *slope])


def prepare(frame: Frame, rule: passes.Rule | None) -> None:
    """The stage that lays out each block's coefficients and weights."""
    b, sizes = frame.b, frame.sizes
    frame.count_batch()
    if frame.has("statistics"):
        with _channels(frame, frame.inputs) as (block, at, lane):
            affine = formulas.affine(_statistics(frame, at, rule), frame.narrow)
            _store(frame.inputs, block, lane, 0, affine)
    if frame.has("leak"):
        with _channels(frame, frame.inputs) as (block, at, lane):
            _store(frame.inputs, block, lane, slots.LEAK, [frame.vector("leak")[at]])
    _prepare_outputs(frame)
    if frame.has("dfactor"):
        records = sizes.parts + sizes.rows // frame.inputs.positions
        with frame.inputs.share() as block, b.loop(0, records) as record:
            frame.inputs.sums(block, record)[slots.SUM_GU] = 0
    if frame.has("kernel"):
        with b.when(sizes.kernel_is_direct == 0), frame.divided.share() as block:
            rows = frame.divided.channels, sizes.kernel_plane, block * frame.lanes, 0
            weights = frame.weights(block).first.address
            b.call(sizes.gather_kernel, frame.word("kernel"), weights, *rows, sizes.kernel_rows)


def _total(frame: Frame, of_part: Callable[[Value], Value]) -> Value:
    """Adds up the parts' values in their order, in float64."""
    total = Variable(of_part(frame.b.value(0)).to(FLOAT64))
    with frame.b.loop(1, frame.sizes.parts) as part:
        total.value += of_part(part).to(FLOAT64)
    return total.value


def _total_in_slot(frame: Frame, side: SideOfFrame, block: Value, lane: Value, slot: int) -> Value:
    at = Lanes(lane + slot * frame.lanes, CHANNEL_LANES)
    return _total(frame, lambda part: side.sums(block, part).first[at])


def _finish_kernel(frame: Frame, sums_dtype: DType) -> None:
    b, sizes, side = frame.b, frame.sizes, frame.inputs
    totals = frame.local(edges.BUFFERS_AT - CHUNK)
    with side.share() as block, b.loop(0, sizes.kernel_rows, CHUNK) as start:
        count = (sizes.kernel_rows - start).min(CHUNK)
        with b.loop(0, count) as i:
            totals[i] = _total(frame, lambda p: frame.kernel_sums(block, p, sums_dtype)[start + i])
        rows = side.channels, sizes.kernel_plane, block * frame.lanes, start, count
        b.call(sizes.scatter_kernel, frame.word("dkernel"), totals.first.address, *rows)


def _finish_factor(frame: Frame) -> None:
    b, sizes, side = frame.b, frame.sizes, frame.inputs
    with side.share() as block, b.loop(0, sizes.rows // side.positions) as sample:
        row, total = sample * side.positions, Variable(frame.zeros(FLOAT64))
        last = row + side.positions - 1
        with b.loop(row // sizes.part_rows, last // sizes.part_rows + 1) as part:
            total.value += side.sums(block, part + sample)[slots.SUM_GU]
        (frame.vector("dfactor") + sample * side.channels)[side.lanes_of(block)] = total.value


def finish(frame: Frame, sums_dtype: DType) -> None:
    """The stage that adds up the parts' sums, and writes them and the parameters' gradients."""
    if frame.has("dkernel"):
        with frame.b.when(frame.sizes.dkernel_is_direct == 0):
            _finish_kernel(frame, sums_dtype)
    if frame.has("dfactor"):
        _finish_factor(frame)
    if frame.has("dkernel_bias"):
        with _channels(frame, frame.outputs) as (block, at, lane):
            total = _total_in_slot(frame, frame.outputs, block, lane, slots.SUM_DY)
            frame.vector("dkernel_bias")[at] = total
    if frame.has("dleak"):
        with _channels(frame, frame.inputs) as (block, at, lane):
            total = _total_in_slot(frame, frame.inputs, block, lane, slots.SUM_LEAK)
            frame.vector("dleak")[at] = total
    if frame.has("statistics"):
        side, size = frame.inputs, frame.sizes.rows.to(FLOAT64).repeated(CHANNEL_LANES)
        with _channels(frame, side) as (block, at, lane):
            own = (slots.SUM_G, slots.SUM_GU)
            sums = Sums(size, *(_total_in_slot(frame, side, block, lane, slot) for slot in own))
            if frame.has("sums"):
                side.record("sums", _SUMS)[at] = sums
            saved = passes.SavedChannel(_statistics(frame, at, None), None)
            vectors = SlabVectors(frame, at)
            gradients = passes.parameter_gradients(vectors, saved, sums)
            passes.write_gradients(vectors, gradients, frozenset())
