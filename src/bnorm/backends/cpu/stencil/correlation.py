"""The multiply-adds of a convolution and of its gradients, over the slots of buffers."""

from bnorm.backends.cpu.stencil.fetching import Fetcher
from bnorm.backends.cpu.stencil.frame import Frame
from bnorm.backends.cpu.stencil.tiling import LONGEST_RUN, OUTPUTS_AT_ONCE, TAPS_AT_ONCE
from bnorm.backends.vector import Lanes, Pointer, Value, Variable
from bnorm.core.dtypes import FLOAT64
from bnorm.core.term import fma

# A tap's gradient moves to float64 after this many additions, which lose 8e-6 at the very worst.
SHORT_SUM = 128


def _add_run(sums: list[Variable], read: Pointer, weights: list[Value], step: int) -> None:
    """Adds a run of taps to the sums of neighbouring outputs, to each in the order of the taps.

    A tap reads `step` elements after the tap before it, which is one slot forward or back. The
    slots are loaded in that direction, and so the outputs are taken in it too.
    """
    totals = [total.value for total in sums]
    outputs = [*range(len(sums))][:: 1 if step > 0 else -1]
    read += outputs[0] * abs(step)
    for steps in range(len(sums) + len(weights) - 1):
        value = read[Lanes(steps * step, weights[0].lanes)]
        for tap, weight in enumerate(weights):
            if 0 <= steps - tap < len(sums):
                output = outputs[steps - tap]
                totals[output] = fma(value, weight, totals[output])
    for total, value in zip(sums, totals, strict=True):
        total.value = value


def correlate(
    frame: Frame,
    source: Pointer,
    target: Pointer,
    slots: tuple[Value | int, Value],
    weights: Pointer,
    taps: tuple[Value | int, Value],
    fetcher: Fetcher,
) -> None:
    """Sets each slot of `target` to the sum, over the taps, of a weight times a slot of `source`.

    `slots` and `taps` are each a start and a stop. A few slots past the stop are written too. In
    a backward pass the taps reach back, from an input to the outputs that it has entered.
    """
    b, lanes, width = frame.b, frame.lanes, frame.register_lanes
    is_forward, runs = frame.signature.step == "forward", frame.table("runs")
    offsets = frame.table("offsets" if is_forward else "reversed_offsets")
    with b.loop(*slots, OUTPUTS_AT_ONCE) as first:
        fetcher.keep_pace(first, OUTPUTS_AT_ONCE)
        with frame.registers() as lane:
            sums = [Variable(b.value(0, frame.real, width)) for _ in range(OUTPUTS_AT_ONCE)]
            start = source + (first * lanes + lane)
            tap = b.variable(taps[0])
            with b.loop_while(lambda: tap.value < taps[1]):
                own, read = weights + (tap.value * lanes + lane), start + offsets[tap.value]
                length = runs[tap.value]
                for n in b.cases(length, range(LONGEST_RUN, 0, -1)):
                    loaded = [own[Lanes(i * lanes, width)] for i in range(n)]
                    _add_run(sums, read, loaded, lanes if is_forward else -lanes)
                    tap.value += n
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
