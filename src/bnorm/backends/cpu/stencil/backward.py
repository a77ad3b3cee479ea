"""The backward pass over one part of a slab, and the gradients from the sums of all parts.

A band owns rows of x. It reads every row of dy that those have entered, and so shares some with
the band before. If the norm used the batch's statistics, dx is left as the gradient by z,
for `correction` to finish.
"""

from bnorm.backends.cpu.stencil import correlation, transfer
from bnorm.backends.cpu.stencil import frame as places
from bnorm.backends.cpu.stencil.fetching import Fetcher
from bnorm.backends.cpu.stencil.frame import BEFORE, WEIGHTS, ChannelBlock, Frame, Stretch, channels
from bnorm.backends.vector import Lanes, Pointer, Value, Variable
from bnorm.core import formulas, passes
from bnorm.core.activation import Function
from bnorm.core.derivative import chain
from bnorm.core.dtypes import FLOAT64
from bnorm.core.formulas import Statistics, Sums
from bnorm.core.graph import replay
from bnorm.core.term import TRANSCENDENTALS, where

BUFFERS = 5
_TENSORS = ("x", "dy", "dx")


class _Pass:
    """A thread's buffers for backward, and the steps that move a band into and out of them.

    They hold the convolution's inputs, dy, the gradient by those inputs, the norm's `u`, and the
    activation's slopes.
    """

    def __init__(self, frame: Frame, activation: Function | None, is_given: bool) -> None:
        self._frame, self._activation, self._is_given = frame, activation, is_given
        self._constants = frame.constants(activation.constants) if activation else []
        self.inputs, self.dy, self.by_inputs, self._us, self._slopes = map(
            frame.buffer, range(BUFFERS)
        )
        # A costly activation shares most of its work with its slope, so `read_x` keeps the slope.
        nodes = activation.graph if activation else ()
        self._keeps_slopes = any(node.op in TRANSCENDENTALS for node in nodes)

    def _zero(self) -> Variable:
        return Variable(self._frame.b.value(0, self._frame.real, self._frame.lanes))

    def read_dy(self, dy: Stretch, shared: Value, sums: Pointer) -> None:
        """Brings dy into its buffer, and sums it for the bias's gradient. The first `shared`
        positions belong to the band before, and are left out of the sum."""
        frame = self._frame
        with transfer.chunks(frame, dy, inward=True) as chunk:
            total = self._zero()
            with chunk.positions() as (i, at):
                self.dy[Lanes(dy.slots[i], frame.lanes)] = value = chunk.values[at]
                if frame.has("dkernel_bias"):
                    total.value += where(i >= shared, value, 0.0)
            if frame.has("dkernel_bias"):
                sums[frame.slot(places.SUM_DY)] += total.value.to(FLOAT64)

    def read_x(self, x: Stretch, block: ChannelBlock, fetcher: Fetcher) -> None:
        frame, activation = self._frame, self._activation
        affine = frame.affine(block, BEFORE) if frame.signature.has_norm else None
        with transfer.chunks(frame, x, inward=True) as chunk, chunk.positions(fetcher) as (i, at):
            z = chunk.values[at]
            if affine is not None:
                self._us[frame.slot(i)] = u = formulas.scaled_deviation(z, affine)
                z = formulas.preactivation(u, affine, None)
            value = replay(activation.graph, [z, *self._constants]) if activation else z
            if activation and self._keeps_slopes:
                one = frame.b.value(1, frame.real, frame.lanes)
                self._slopes[frame.slot(i)] = chain(activation.graph, [z, *self._constants], one)
            self.inputs[Lanes(x.slots[i], frame.lanes)] = value

    def write_dx(self, dx: Stretch, block: ChannelBlock, sums: Pointer, fetcher: Fetcher) -> None:
        frame, activation = self._frame, self._activation
        affine = frame.affine(block, BEFORE) if frame.signature.has_norm else None
        with transfer.chunks(frame, dx, inward=False) as chunk:
            of_g, of_gu = self._zero(), self._zero()
            with chunk.positions(fetcher) as (i, at):
                g = self.by_inputs[Lanes(dx.slots[i], frame.lanes)]
                if affine is not None:
                    u = self._us[frame.slot(i)]
                    if self._keeps_slopes:
                        g *= self._slopes[frame.slot(i)]
                    elif activation:
                        z = formulas.preactivation(u, affine, None)
                        g = chain(activation.graph, [z, *self._constants], g)
                    of_g.value += g
                    of_gu.value += g * u
                    g = formulas.input_gradient(g, u, affine, None) if self._is_given else g
                chunk.values[at] = g
            if affine is not None:
                sums[frame.slot(places.SUM_G)] += of_g.value.to(FLOAT64)
                sums[frame.slot(places.SUM_GU)] += of_gu.value.to(FLOAT64)


def differentiate(frame: Frame, activation: Function | None, is_given: bool) -> None:
    b, t, lanes = frame.b, frame.tiles, frame.lanes
    work = _Pass(frame, activation, is_given)
    with frame.blocks() as block:
        frame.clear_sums(block)
    with frame.pieces() as (band, is_stale):
        with b.when(is_stale):
            frame.clear(work.inputs, t.planes)
            frame.clear(work.dy, 1)
        row = band.row
        # The rows of dy that the band shares come before its own first row in the buffer.
        own_dy = work.dy + t.shared_rows * t.pitch * lanes
        with frame.blocks() as block:
            sums = frame.sums(block, frame.part)
            x, dy, dx = (frame.stretch(name, block.channel, band) for name in _TENSORS)
            next_x, next_dy, next_dx = (Fetcher(frame, name, block, band) for name in _TENSORS)
            work.read_dy(dy, row.min(t.shared_rows) * t.output_columns, sums)
            work.read_x(x, block, next_x)

            if frame.has("dkernel"):
                last = t.band_rows.min(t.output_rows - row) - 1
                slots = -row.min(t.shared_rows) * t.pitch, last * t.pitch + t.output_columns
                totals = sums + places.TAP_SUMS * lanes
                correlation.add_tap_gradients(frame, work.inputs, own_dy, slots, totals)

            with b.when(x.length > 0):
                slots = x.slots[0] // lanes % t.plane, x.slots[x.length - 1] // lanes % t.plane + 1
                weights = block.coefficients + WEIGHTS * lanes
                first_taps = frame.table("first_taps")
                with b.loop(0, t.planes) as plane:
                    target = work.by_inputs + plane * t.plane * lanes
                    taps = first_taps[plane], first_taps[plane + 1]
                    correlation.correlate(frame, own_dy, target, slots, weights, taps, next_dy)
            work.write_dx(dx, block, sums, next_dx)


def finish(frame: Frame, is_given: bool) -> None:
    """The stage that adds up the parts' sums, and writes the gradients of the kernel and the norm.
    Unless the statistics are given, it leaves the slopes for `correction`."""
    b, t = frame.b, frame.tiles
    with frame.blocks() as block:

        def total(index: Value | int) -> Value:
            result = Variable(b.value(0, FLOAT64, frame.lanes))
            with b.loop(0, t.parts) as part:
                result.value += frame.sums(block, part)[frame.slot(index)]
            return result.value

        at = Lanes(block.channel, frame.lanes)
        if frame.has("dkernel_bias"):
            frame.vector("dkernel_bias")[at] = total(places.SUM_DY)
        if frame.has("dkernel"):
            kernel, lane_by_lane = frame.vector("dkernel"), frame.chunk().view(FLOAT64)
            with b.loop(0, t.taps) as tap:
                lane_by_lane[frame.slot(0)] = total(tap + places.TAP_SUMS)
                target = kernel + (block.channel * t.taps + frame.table("places")[tap])
                for lane in range(frame.lanes):
                    target[t.taps * lane] = lane_by_lane[lane]
        if frame.signature.has_norm:
            size = (t.pieces // t.bands * t.rows * t.columns).to(FLOAT64).repeated(frame.lanes)
            sums = Sums(size, total(places.SUM_G), total(places.SUM_GU))
            used = Statistics(*frame.statistics()[at])
            own = channels(frame, at)
            gradients = passes.parameter_gradients(own, passes.SavedChannel(used, None), sums)
            passes.write_gradients(own, gradients, frozenset())
            if not is_given:
                for i, value in enumerate(formulas.slope(used, sums, frame.narrow)):
                    block.coefficients[frame.slot(places.SLOPE + i)] = value
