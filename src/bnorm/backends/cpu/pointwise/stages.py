"""The pointwise convolution's two passes over one part of a slab."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from bnorm.backends.cpu import settings
from bnorm.backends.cpu.kernels import Kernel
from bnorm.backends.cpu.kernels.geometry import Words
from bnorm.backends.cpu.links import edges
from bnorm.backends.cpu.links.edges import Stretch
from bnorm.backends.cpu.links.fetching import Cursor, Patch
from bnorm.backends.cpu.links.frame import CHUNK, Frame, Rows
from bnorm.backends.cpu.links.program import LinkPlan, Work
from bnorm.backends.cpu.pointwise import pairs, product, tiling
from bnorm.backends.cpu.pointwise.product import LEFT_PITCH, VECTORS, Blocked
from bnorm.backends.cpu.program import thread_count
from bnorm.backends.vector import Pointer, Value
from bnorm.core import sizes
from bnorm.core.activation import Function
from bnorm.core.dtypes import compute_dtype
from bnorm.core.region import Link
from bnorm.core.term import where

# These are the buffers with a tile of the slab. Forward has only the first.
_RESULTS, _INPUTS, _US, _SLOPES = range(4)
_BUFFERS = {"forward": 1, "backward": 4}
# A panel of the kernel has `VECTORS` blocks, and the last one takes in a block that would be alone.
_PANEL_BLOCKS = VECTORS + 1


class _Left(NamedTuple):
    """What the left buffer holds."""

    start: Value
    """Its first block on the side that is summed over."""
    rows: Value
    depth: Value


class _Task:
    """The loops and buffers that both passes have."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self.tiles = frame, Words(frame.tiling, tiling.Tiling._fields)
        self.summed = frame.inputs if frame.is_forward else frame.outputs
        self.first, self.stop = frame.divided.slab()
        self.columns = (self.stop - self.first) * frame.lanes
        self.first_row = frame.part * self.tiles.part_rows
        self._stop_row = (self.first_row + self.tiles.part_rows).min(frame.sizes.rows)
        self.left = frame.local(edges.BUFFERS_AT).first
        buffers = _BUFFERS["forward" if frame.is_forward else "backward"]
        self._panel = self.buffer(buffers, self.first).first
        self.room = self._panel + _PANEL_BLOCKS * CHUNK * frame.lanes

    def _rows_from(self, row: Value) -> Value:
        return (self._stop_row - row).min(self.tiles.tile_rows).max(0)

    @contextmanager
    def each_tile(self) -> Iterator[tuple[Value, Value]]:
        """Loops over the part's tiles, and yields the first row and the number of rows."""
        with self._frame.b.loop(self.first_row, self._stop_row, self.tiles.tile_rows) as row:
            yield row, self._rows_from(row)

    @contextmanager
    def each_depth(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over the side that is summed over. Yields the start and stop of some blocks, and
        how many channels they have."""
        side, lanes = self.summed, self._frame.lanes
        with self._frame.b.loop(0, side.blocks, self.tiles.depth_blocks) as start:
            stop = (start + self.tiles.depth_blocks).min(side.blocks)
            yield start, stop, (stop * lanes).min(side.channels) - start * lanes

    def coming(self, row: Value, stop: Value) -> Patch:
        """What is brought in after the blocks before `stop` of the tile at `row`."""
        is_last = stop == self.summed.blocks
        start, row = where(is_last, 0, stop), where(is_last, row + self.tiles.tile_rows, row)
        blocks = self.tiles.depth_blocks.min(self.summed.blocks - start)
        return Patch(start, blocks, row, self._rows_from(row))

    def share(self, row: Value, start: Value, stop: Value) -> Patch:
        """The rows of the slab's tile at `row` that are fetched while those blocks are summed."""
        first, last = (self._rows_from(row) * n // self.summed.blocks for n in (start, stop))
        return Patch(self.first, self.stop - self.first, row + first, last - first)

    def turns(self, rows: Value, depth: Value, products: int) -> Value:
        """About how many turns the inner loops take to bring in and multiply that depth."""
        turns = product.turns(self._frame.b.target, self._frame.real, rows, self.columns, depth)
        return turns * products + rows * depth // self._frame.lanes

    def in_left(self, blocks: Value) -> Rows:
        return Rows(self.left + blocks * self._frame.lanes, LEFT_PITCH, self._frame.lanes)

    def buffer(self, number: int, block: Value) -> Rows:
        start = edges.BUFFERS_AT + _left_vectors(self._frame.lanes)
        blocks = self.tiles.slab_blocks * number + (block - self.first)
        return self._frame.local(blocks * self.tiles.tile_rows + start)

    def matrix(self, number: int) -> Blocked:
        step = self.tiles.tile_rows * self._frame.lanes
        return Blocked(self.buffer(number, self.first).first, step, self._frame.lanes)

    def _in_blocks(self, copy: Rows, start: Value) -> Blocked:
        lanes = self._frame.lanes
        step = self._frame.sizes.kernel_rows * lanes
        return Blocked(copy.first + start * (lanes * lanes), step, lanes)

    def of_kernel(self, name: str, copy: Rows, start: Value) -> Blocked:
        """For backward, the slab of "kernel" or "dkernel" from the outputs' block `start`, in the
        tensor itself or else in its copy."""
        frame, lanes, copied = self._frame, self._frame.lanes, self._in_blocks(copy, start)
        is_direct, channels = getattr(frame.sizes, f"{name}_is_direct") != 0, frame.inputs.channels
        own = Pointer.at(frame.word(name), frame.real) + (start * channels + self.first) * lanes
        return Blocked(
            Pointer.at(where(is_direct, own.address, copied.first.address), frame.real),
            where(is_direct, lanes, copied.block_step),
            where(is_direct, channels, copied.row_step),
        )

    def multiply(
        self, weights: Blocked, first: Value, stop: Value, left: _Left, lines: Cursor
    ) -> None:
        """Adds the product of the left buffer and the weights to those blocks of the results."""
        shape = left.rows, (stop - first) * self._frame.lanes, left.depth
        results = self.matrix(_RESULTS)._replace(first=self.buffer(_RESULTS, first).first)
        adds = left.start > 0
        product.call(
            self.tiles.multiply, results, self.left, weights, shape, adds, self.room, lines
        )

    def multiply_by_copy(self, left: _Left, lines: Cursor) -> None:
        weights = self._in_blocks(self._frame.weights(self.first), left.start)
        self.multiply(weights, self.first, self.stop, left, lines)

    def multiply_by_panels(self, left: _Left, lines: Cursor) -> None:
        """Transposes the kernel as it is needed, a few blocks at a time, which then stay in L1."""
        frame, b, lanes = self._frame, self._frame.b, self._frame.lanes
        panel = Blocked(self._panel, left.depth * lanes, lanes)
        sides, done = (frame.outputs.channels, frame.inputs.channels), b.variable(self.first)
        with b.loop_while(lambda: done.value < self.stop):
            first = done.value
            stop = where(self.stop - first > _PANEL_BLOCKS, first + VECTORS, self.stop)
            with b.loop(first, stop) as block:
                target = panel.first + (block - first) * panel.block_step
                rows = block * lanes, left.start * lanes, left.depth
                b.call(
                    frame.sizes.gather_kernel, frame.word("kernel"), target.address, *sides, *rows
                )
            self.multiply(panel, first, stop, left, lines)
            done.value = stop


def _left_vectors(lanes: int) -> int:
    return CHUNK * LEFT_PITCH // lanes


def convolve(frame: Frame, activation: Function | None, after: Link) -> None:
    b, task, edge = frame.b, _Task(frame), edges.Forward(frame, activation, after)
    with task.each_tile() as (row, rows):
        with task.each_depth() as (start, stop, depth):
            edge.will_read("x", task.coming(row, stop))
            edge.will_write(task.share(row, start, stop))
            edge.queue.close(task.turns(rows, depth, 1))
            with b.loop(start, stop) as block:
                edge.read_x(Stretch(block, row, rows), task.in_left(block - start))
            for is_direct in b.either(frame.sizes.kernel_is_direct != 0):
                multiply = task.multiply_by_panels if is_direct else task.multiply_by_copy
                multiply(_Left(start, rows, depth), edge.queue)
        with b.loop(task.first, task.stop) as block:
            edge.write_y(Stretch(block, row, rows), task.buffer(_RESULTS, block))


def differentiate(frame: Frame, activation: Function | None, after: Link) -> None:
    b, task, edge = frame.b, _Task(frame), edges.Backward(frame, activation, after)
    # Every slab sees all of dy, and the first one counts it for the bias.
    edge.clear_bias_sums(0, where(frame.slab == 0, frame.outputs.blocks, 0))
    with task.each_tile() as (row, rows):
        with b.loop(task.first, task.stop) as block:
            buffers = (task.buffer(number, block) for number in (_INPUTS, _US, _SLOPES))
            edge.read_x(Stretch(block, row, rows), *buffers)
        with task.each_depth() as (start, stop, depth):
            edge.will_read_dy(task.coming(row, stop))
            edge.will_write(task.share(row, start, stop))
            edge.will_read("x", task.share(row + task.tiles.tile_rows, start, stop))
            edge.queue.close(task.turns(rows, depth, frame.has("dkernel") + edge.needs_by_inputs))
            with b.loop(start, stop) as block:
                counted_from = where(frame.slab == 0, 0, rows)
                edge.read_dy(Stretch(block, row, rows), task.in_left(block - start), counted_from)
            if frame.has("dkernel"):
                copy = frame.kernel_sums(task.first, frame.part, frame.real)
                sums = task.of_kernel("dkernel", copy, start)
                factors = task.left, task.matrix(_INPUTS), (depth, task.columns, rows)
                adds = row > task.first_row
                product.call(
                    task.tiles.multiply_transposed, sums, *factors, adds, task.room, edge.queue
                )
            if edge.needs_by_inputs:
                weights = task.of_kernel("kernel", frame.weights(task.first), start)
                task.multiply(weights, task.first, task.stop, _Left(start, rows, depth), edge.queue)
        if edge.needs_by_inputs:
            with b.loop(task.first, task.stop) as block:
                buffers = (task.buffer(number, block) for number in (_RESULTS, _US, _SLOPES))
                edge.write_dx(Stretch(block, row, rows), *buffers)


def work_of(plan: LinkPlan, allowed: int, are_lent: bool) -> Work:
    is_forward, real = plan.step == "forward", compute_dtype(plan.dtypes["x"])
    threads = thread_count(tiling.work(plan), allowed, are_lent)
    tiles, slabs, parts = tiling.cut(plan, threads)
    (_, inputs, *_), (_, outputs, *_) = plan.shapes
    products = (product.Signature(real, is_transposed) for is_transposed in (False, not is_forward))
    is_paired = settings.takes_dot_products(plan.dtypes["x"])
    target = pairs.with_instructions(settings.target()) if is_paired else settings.target()
    call = pairs.PairedProduct if is_paired else product.Product
    has_few_rows = plan.rows[0] <= tiling.MAX_DIRECT_ROWS
    # Backward takes the kernel by its rows, as they lie.
    fits = has_few_rows & (inputs % plan.lanes == 0)
    return Work(
        convolve if is_forward else differentiate,
        threads,
        slabs,
        parts,
        keeps_channels_apart=False,
        kernel_rows=inputs if is_forward else outputs,
        kernel_plane=inputs if is_forward else 1,
        kernel_sums_dtype=real,
        buffer_vectors=_left_vectors(plan.lanes)
        + _BUFFERS[plan.step] * tiles.slab_blocks * tiles.tile_rows
        + _PANEL_BLOCKS * CHUNK
        + pairs.ROOM * is_paired,
        tiling=lambda plain, transposed: sizes.packed(
            tiles._replace(multiply=plain, multiply_transposed=transposed)
        ),
        part_rows=tiles.part_rows,
        kernel_is_direct=has_few_rows if is_forward else fits & (plan.dtypes["kernel"] == real),
        dkernel_is_direct=fits & (plan.dtypes.get("dkernel") == real) & (parts == 1),
        helpers=tuple(
            Kernel(product.multiply, signature, (), call, call.ARGUMENTS).compile(target)
            for signature in products
        ),
    )
