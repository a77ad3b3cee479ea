"""The multiply-adds of a convolution and of its gradients, over the slots of buffers."""

from bnorm.backends.cpu.stencil.fetching import Fetcher
from bnorm.backends.cpu.stencil.frame import Frame
from bnorm.backends.cpu.stencil.tiling import OUTPUTS_AT_ONCE, TAPS_AT_ONCE
from bnorm.backends.cpu.vector import Lanes, Pointer, Value, Variable
from bnorm.core.dtypes import FLOAT64
from bnorm.core.term import fma

# A tap's gradient moves to float64 after this many additions, which lose 8e-6 at the very worst.
SHORT_SUM = 128


def correlate(
    frame: Frame,
    source: Pointer,
    target: Pointer,
    slots: tuple[Value | int, Value],
    weights: Pointer,
    offsets: Pointer,
    taps: tuple[Value | int, Value],
    fetcher: Fetcher,
) -> None:
    """Sets each slot of `target` to the sum, over the taps, of a weight times a slot of `source`.

    `slots` and `taps` are each a start and a stop. A few slots past the stop are written too.
    """
    b, lanes, width = frame.b, frame.lanes, frame.register_lanes
    with b.loop(*slots, OUTPUTS_AT_ONCE) as first:
        fetcher.keep_pace(first, OUTPUTS_AT_ONCE)
        with frame.registers() as lane:
            sums = [Variable(b.value(0, frame.real, width)) for _ in range(OUTPUTS_AT_ONCE)]
            start = source + (first * lanes + lane)
            with b.loop(*taps) as tap:
                weight, read = weights[Lanes(tap * lanes + lane, width)], start + offsets[tap]
                for i, total in enumerate(sums):
                    total.value = fma(read[Lanes(i * lanes, width)], weight, total.value)
            written = target + (first * lanes + lane)
            for i, total in enumerate(sums):
                written[Lanes(i * lanes, width)] = total.value


def add_tap_gradients(
    frame: Frame, inputs: Pointer, dy: Pointer, slots: tuple[Value, Value], totals: Pointer
) -> None:
    """Adds to each tap's total the sum, over `slots`, of dy times the input that the tap read."""
    b, lanes, width, offsets = frame.b, frame.lanes, frame.register_lanes, frame.table("offsets")
    with (
        b.loop(*slots, SHORT_SUM) as start,
        b.loop(0, frame.tiles.taps, TAPS_AT_ONCE) as first_tap,
        frame.registers() as lane,
    ):
        reads = [inputs + offsets[first_tap + i] for i in range(TAPS_AT_ONCE)]
        sums = [Variable(b.value(0, frame.real, width)) for _ in reads]
        with b.loop(
            start * lanes + lane, slots[1].min(start + SHORT_SUM) * lanes, lanes
        ) as element:
            at = Lanes(element, width)
            gradient = dy[at]
            for total, read in zip(sums, reads, strict=True):
                total.value = fma(read[at], gradient, total.value)
        for i, total in enumerate(sums):
            totals[Lanes((first_tap + i) * lanes + lane, width)] += total.value.to(FLOAT64)
