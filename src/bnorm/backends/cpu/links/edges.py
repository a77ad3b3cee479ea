"""The way into a convolution and out of it, on which the norms and activations do their work.

Each function takes a `Stretch` of a tensor, and a buffer that is indexed from the stretch's start.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Protocol

from bnorm.backends.cpu.links import fetching
from bnorm.backends.cpu.links import frame as slots
from bnorm.backends.cpu.links.fetching import Patch
from bnorm.backends.cpu.links.frame import CHUNK, Frame, Rows, SideOfFrame
from bnorm.backends.vector import CACHE_LINE, Lanes, Pointer, Value, Variable
from bnorm.core import formulas
from bnorm.core.activation import Function
from bnorm.core.derivative import chain
from bnorm.core.dtypes import FLOAT64
from bnorm.core.formulas import Affine, Moments, Slope
from bnorm.core.graph import Graph, replay
from bnorm.core.region import Link
from bnorm.core.term import fma, where

# A thread's scratch has its list of lines, then room for a chunk of each of two tensors, and from
# this vector on the convolution's own buffers.
BUFFERS_AT = fetching.ROOM + 2 * CHUNK


class Buffer(Protocol):
    def __getitem__(self, position: Value) -> Value: ...

    def __setitem__(self, position: Value, value: Value) -> None: ...


class Stretch(NamedTuple):
    """Consecutive rows of one block of a tensor."""

    block: Value
    row: Value
    rows: Value

    @property
    def patch(self) -> Patch:
        return Patch(self.block, self.block.b.value(1), self.row, self.rows)


def _normalized(
    x: Value, affine: Affine[Value] | None, factor: Value | None = None
) -> tuple[Value, Value]:
    """Returns `u` and `z`. Without a norm, `u` is x."""
    if affine is None:
        return x, x if factor is None else x * factor
    u = formulas.scaled_deviation(x, affine)
    return u, formulas.preactivation(u, affine, None)


class _Activation(NamedTuple):
    """An activation with its constants. Without a graph it changes nothing."""

    graph: Graph
    constants: list[Value]
    is_costly: bool = False

    @staticmethod
    def of(frame: Frame, function: Function | None, prefix: str = "") -> "_Activation":
        if function is None:
            return _Activation((), [])
        return _Activation(
            function.graph, frame.constants(function.constants, prefix), function.is_costly
        )

    def with_leak(self, side: SideOfFrame, block: Value) -> "_Activation":
        return self._replace(constants=[side.coefficients(block)[slots.LEAK]])

    def __call__(self, z: Value) -> Value:
        return replay(self.graph, [z, *self.constants]) if self.graph else z

    def gradient(self, z: Value, by_result: Value) -> Value:
        return chain(self.graph, [z, *self.constants], by_result) if self.graph else by_result


class _Target(NamedTuple):
    rows: Rows
    streams: Value

    def store(self, row: Value, value: Value) -> None:
        first, step, lanes = self.rows.first, self.rows.step, self.rows.lanes
        for streams in value.b.either(self.streams):
            if streams:
                first.stream(Lanes(row * step, lanes), value)
            else:
                self.rows[row] = value


class _Edges:
    def __init__(self, frame: Frame, activation: Function | None, after: Link) -> None:
        self._frame, self.queue = frame, fetching.Queue(frame)
        self._own = _Activation.of(frame, activation)
        self._after = _Activation.of(frame, after.activation, "after_")

    def _activation(self, block: Value) -> _Activation:
        frame = self._frame
        return self._own.with_leak(frame.inputs, block) if frame.has("leak") else self._own

    def _affine(self, block: Value) -> Affine[Value] | None:
        return self._frame.inputs.affine(block) if self._frame.has("statistics") else None

    @contextmanager
    def _chunks(self, whole: Stretch) -> Iterator[tuple[Value, Stretch]]:
        """Loops over a stretch in chunks, and yields each with its start in the stretch."""
        with self._frame.b.loop(0, whole.rows, CHUNK) as start:
            yield start, Stretch(whole.block, whole.row + start, (whole.rows - start).min(CHUNK))

    @contextmanager
    def _factored_chunks(
        self, whole: Stretch, name: str = "factor"
    ) -> Iterator[tuple[Value, Stretch, Value | None]]:
        """As `_chunks`, and yields any factor of that name. A chunk then ends with its sample."""
        frame = self._frame
        if not frame.has(name):
            with self._chunks(whole) as (start, chunk):
                yield start, chunk, None
            return
        side, done = frame.inputs if name == "factor" else frame.outputs, frame.b.variable(0)
        with frame.b.loop_while(lambda: done.value < whole.rows):
            start, row = done.value, whole.row + done.value
            rows = (whole.rows - start).min(side.positions - row % side.positions).min(CHUNK)
            factors, sample = frame.vector(name), row // side.positions
            if name == "factor":
                factor = (factors + sample * side.channels)[side.lanes_of(whole.block)]
            else:
                factor = factors[sample].to(frame.real).repeated(frame.lanes)
            yield start, Stretch(whole.block, row, rows), factor
            done.value = start + rows

    @contextmanager
    def _positions(self, chunk: Stretch) -> Iterator[Value]:
        self.queue.before_chunk()
        with self._frame.b.loop(0, chunk.rows) as i:
            self.queue.fetch_one()
            yield i

    def _rows(self, name: str, side: SideOfFrame, chunk: Stretch, room: int) -> Rows:
        """The chunk in the tensor itself, or else the room that stands for it."""
        frame, is_direct = self._frame, chunk.block < side.direct_blocks
        direct = frame.vector(name) + (chunk.block * side.block_step + chunk.row * side.row_step)
        aside = frame.local(fetching.ROOM + room * CHUNK).first
        first = Pointer.at(where(is_direct, direct.address, aside.address), direct.dtype)
        return Rows(first, where(is_direct, side.row_step, frame.lanes), frame.lanes)

    def _move(self, move: Value, name: str, side: SideOfFrame, chunk: Stretch, rows: Rows) -> None:
        frame = self._frame
        with frame.b.when(chunk.block >= side.direct_blocks):
            where_to = side.channels, side.plane, chunk.block * frame.lanes, chunk.row, chunk.rows
            frame.b.call(move, frame.word(name), rows.first.address, *where_to)

    def _source(self, name: str, side: SideOfFrame, chunk: Stretch, room: int = 0) -> Rows:
        rows = self._rows(name, side, chunk, room)
        self._move(self._frame.sizes.gather, name, side, chunk, rows)
        return rows

    @contextmanager
    def _target(self, name: str, side: SideOfFrame, chunk: Stretch) -> Iterator[_Target]:
        rows = self._rows(name, side, chunk, 0)
        yield _Target(rows, (side.streams != 0) & (self._frame.word(name) % CACHE_LINE == 0))
        self._move(self._frame.sizes.scatter, name, side, chunk, rows)

    def will_read(self, name: str, patch: Patch) -> None:
        side = self._frame.inputs if name in ("x", "dresidual") else self._frame.outputs
        self.queue.add(name, side, patch)

    def will_write(self, patch: Patch) -> None:
        frame, name = self._frame, "y" if self._frame.is_forward else "dx"
        if frame.has(name):
            with frame.b.when(frame.divided.streams == 0):
                self.queue.add(name, frame.divided, patch)
        if frame.has("dresidual"):
            self.will_read("dresidual", patch)


class Forward(_Edges):
    def __init__(self, frame: Frame, activation: Function | None, after: Link) -> None:
        super().__init__(frame, activation, after)
        self._activates_first = after.activates_first
        if frame.has("after_moments"):
            self._moments = frame.outputs.record("after_moments", len(Moments._fields), frame.part)
            with frame.b.loop(*frame.outputs.slab()) as block:
                self._moments[frame.outputs.lanes_of(block)] = [frame.zeros(FLOAT64)] * 4

    def read_x(self, stretch: Stretch, buffer: Buffer) -> None:
        affine, activation = self._affine(stretch.block), self._activation(stretch.block)
        with self._factored_chunks(stretch) as (start, chunk, factor):
            x = self._source("x", self._frame.inputs, chunk)
            with self._positions(chunk) as i:
                buffer[start + i] = activation(_normalized(x[i], affine, factor)[1])

    def write_y(self, stretch: Stretch, buffer: Buffer) -> None:
        frame, side = self._frame, self._frame.outputs
        bias = side.coefficients(stretch.block)[slots.KERNEL_BIAS]
        affine = side.affine(stretch.block) if frame.has("after_mean") else None
        after = (
            self._after.with_leak(side, stretch.block) if frame.has("after_leak") else self._after
        )

        def convolved(position: Value) -> Value:
            return buffer[position] + bias if frame.has("kernel_bias") else buffer[position]

        with self._chunks(stretch) as (start, chunk), self._target("y", side, chunk) as y:
            if frame.has("after_moments"):
                self._store_and_measure(chunk, y, lambda i: convolved(start + i))
            else:
                residual = (
                    self._source("residual", side, chunk, 1) if frame.has("residual") else None
                )
                with self._positions(chunk) as i:
                    _, z = _normalized(convolved(start + i), affine)
                    if residual is None:
                        y.store(i, after(z))
                    elif self._activates_first:
                        y.store(i, after(z) + residual[i])
                    else:
                        y.store(i, after(z + residual[i]))

    def _store_and_measure(
        self, chunk: Stretch, y: _Target, value_at: Callable[[Value], Value]
    ) -> None:
        """Stores the chunk, and merges the moments of the stored values into the part's.

        The sums are in float64. For narrower data any value of a chunk is near enough as a pivot,
        and float64 data first finds its mean.
        """
        frame, size = self._frame, chunk.rows.to(FLOAT64)

        def wide(value: Value) -> Value:
            return y.rows.first.as_stored(value).to(FLOAT64)

        pivot = wide(value_at(frame.b.value(0)))
        if frame.real == FLOAT64:
            total = Variable(frame.zeros(FLOAT64))
            with frame.b.loop(0, chunk.rows) as i:
                total.value += value_at(i) - pivot
            pivot += total.value / size
        deviations, squares = Variable(frame.zeros(FLOAT64)), Variable(frame.zeros(FLOAT64))
        with self._positions(chunk) as i:
            y.store(i, value := value_at(i))
            deviation = wide(value) - pivot
            deviations.value += deviation
            squares.value = fma(deviation, deviation, squares.value)
        at = frame.outputs.lanes_of(chunk.block)
        so_far = Moments(*self._moments[at])._replace(size=self._moments.fields[0][at.start])
        own = formulas.moments_about(pivot, size, deviations.value, squares.value)
        self._moments[at] = formulas.merge(so_far, own)


class Backward(_Edges):
    def __init__(self, frame: Frame, activation: Function | None, after: Link) -> None:
        super().__init__(frame, activation, after)
        self.needs_by_inputs = any(map(frame.has, ("dx", "statistics", "dfactor", "dleak")))
        """Whether `write_dx` has anything to do."""
        if frame.has("statistics") or frame.has("dleak"):
            with frame.b.loop(*frame.inputs.slab()) as block:
                sums = frame.inputs.sums(block, frame.part)
                sums[slots.SUM_G] = sums[slots.SUM_GU] = sums[slots.SUM_LEAK] = 0

    def clear_bias_sums(self, first: Value | int, stop: Value) -> None:
        """Call this for the blocks of dy that the task is to count."""
        if self._frame.has("dkernel_bias"):
            with self._frame.b.loop(first, stop) as block:
                self._frame.outputs.sums(block, self._frame.part)[slots.SUM_DY] = 0

    def will_read_dy(self, patch: Patch) -> None:
        for name in filter(self._frame.has, ("dy", "y")):
            self.will_read(name, patch)

    def read_dy(self, stretch: Stretch, buffer: Buffer, counted_from: Value) -> None:
        """Forms the gradient by y. The bias's gradient counts it from that position on."""
        frame, side = self._frame, self._frame.outputs
        own, affine = side.coefficients(stretch.block), side.affine(stretch.block)
        slope = Slope(own[slots.SLOPE], own[slots.SLOPE + 1])
        with self._factored_chunks(stretch, "after_factor") as (start, chunk, factor):
            dy, total = self._source("dy", side, chunk), Variable(frame.zeros(frame.real))
            y = self._source("y", side, chunk, 1) if frame.has("after_sums") else None
            with self._positions(chunk) as i:
                value = dy[i] if factor is None else dy[i] * factor
                if y is not None:
                    u, z = _normalized(y[i], affine)
                    value = self._after.gradient(z, value)
                    value = formulas.input_gradient(value, u, affine, slope)
                buffer[start + i] = value
                total.value += where(start + i >= counted_from, value, 0.0)
            if frame.has("dkernel_bias"):
                with frame.b.when(counted_from < stretch.rows):
                    side.sums(stretch.block, frame.part)[slots.SUM_DY] += total.value.to(FLOAT64)

    def read_x(self, stretch: Stretch, buffer: Buffer, us: Rows, slopes: Rows) -> None:
        """Forms the convolution's input again, and leaves in `us` and `slopes` what `write_dx`
        needs. A costly activation shares most of its work with its slope."""
        frame, affine = self._frame, self._affine(stretch.block)
        activation = self._activation(stretch.block)
        with self._factored_chunks(stretch) as (start, chunk, factor):
            x = self._source("x", frame.inputs, chunk)
            with self._positions(chunk) as i:
                u, z = _normalized(x[i], affine, factor)
                buffer[start + i] = activation(z)
                if affine is not None or activation.graph or frame.has("dfactor"):
                    us[start + i] = u
                if activation.is_costly:
                    one = frame.b.value(1, frame.real, frame.lanes)
                    slopes[start + i] = activation.gradient(z, one)

    def write_dx(self, stretch: Stretch, buffer: Buffer, us: Rows, slopes: Rows) -> None:
        """Takes the gradient by the convolution's input back through the activation and norm."""
        frame, side, affine = self._frame, self._frame.inputs, self._affine(stretch.block)
        activation = self._activation(stretch.block)
        with self._factored_chunks(stretch) as (start, chunk, factor), ExitStack() as stack:
            dx = stack.enter_context(self._target("dx", side, chunk)) if frame.has("dx") else None
            added = self._source("dresidual", side, chunk, 1) if frame.has("dresidual") else None
            of_g, of_gu, of_leak = (Variable(frame.zeros(frame.real)) for _ in range(slots.SUMS))
            with self._positions(chunk) as i:
                g, u = buffer[start + i], us[start + i]
                if activation.is_costly:
                    g *= slopes[start + i]
                else:
                    z = u if affine is None else formulas.preactivation(u, affine, None)
                    of_leak.value += formulas.by_leak(z, g)
                    g = activation.gradient(z, g)
                of_g.value, of_gu.value = of_g.value + g, fma(g, u, of_gu.value)
                if affine is not None and not frame.has("sums"):
                    g = formulas.input_gradient(g, u, affine, None)
                g = g if factor is None else g * factor
                if dx is not None:
                    dx.store(i, g if added is None else g + added[i])
            if frame.has("dfactor"):
                sums = side.sums(stretch.block, frame.part + chunk.row // side.positions)
                sums[slots.SUM_GU] += of_gu.value.to(FLOAT64)
            if frame.has("dleak"):
                side.sums(stretch.block, frame.part)[slots.SUM_LEAK] += of_leak.value.to(FLOAT64)
            if affine is not None:
                sums = side.sums(stretch.block, frame.part)
                sums[slots.SUM_G] += of_g.value.to(FLOAT64)
                sums[slots.SUM_GU] += of_gu.value.to(FLOAT64)
