"""The multiply-adds of a convolution and of its gradients, over the slots of buffers."""

from bnorm.backends.cpu.links.fetching import Cursor
from bnorm.backends.cpu.links.frame import CHUNK
from bnorm.backends.cpu.stencil.bands import Task
from bnorm.backends.cpu.stencil.tiling import LONGEST_RUN, OUTPUTS_AT_ONCE, TAPS_AT_ONCE
from bnorm.backends.vector import Lanes, Pointer, Value, Variable
from bnorm.core.dtypes import FLOAT64
from bnorm.core.term import fma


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
    task: Task,
    source: Pointer,
    target: Pointer,
    slots: tuple[Value | int, Value],
    weights: Pointer,
    taps: tuple[Value | int, Value],
    lines: Cursor,
) -> None:
    """Sets each slot of `target` to the sum, over the taps, of a weight times a slot of `source`.

    `slots` and `taps` are each a start and a stop. A few slots past the stop are written too. In
    a backward pass the taps reach back, from an input to the outputs that it has entered.
    """
    frame, runs, places = task.frame, task.table("runs"), task.table("places")
    b, lanes, width, is_forward = frame.b, frame.lanes, task.register_lanes, frame.is_forward
    offsets = task.table("offsets" if is_forward else "reversed_offsets")
    with b.loop(*slots, OUTPUTS_AT_ONCE) as first:
        lines.before_chunk()
        for _ in range(OUTPUTS_AT_ONCE):
            lines.fetch_one()
        with task.registers() as lane:
            sums = [Variable(b.value(0, frame.real, width)) for _ in range(OUTPUTS_AT_ONCE)]
            start = source + (first * lanes + lane)
            tap = b.variable(taps[0])
            with b.loop_while(lambda: tap.value < taps[1]):
                read, length = start + offsets[tap.value], runs[tap.value]
                for n in b.cases(length, range(LONGEST_RUN, 0, -1)):
                    loaded = [weights[Lanes(places[tap.value + i] + lane, width)] for i in range(n)]
                    _add_run(sums, read, loaded, lanes if is_forward else -lanes)
                    tap.value += n
            written = target + (first * lanes + lane)
            for i, total in enumerate(sums):
                written[Lanes(i * lanes, width)] = total.value


def add_tap_gradients(
    task: Task,
    inputs: Pointer,
    dy: Pointer,
    slots: tuple[Value, Value],
    totals: Pointer,
    lines: Cursor,
) -> None:
    """Adds to each tap's total the sum, over `slots`, of dy times the input that the tap read."""
    frame, offsets, places = task.frame, task.table("offsets"), task.table("places")
    b, lanes, width, taps = frame.b, frame.lanes, task.register_lanes, task.tiles.taps
    with (
        b.loop(*slots, CHUNK) as start,
        b.loop(0, taps, TAPS_AT_ONCE) as first_tap,
        task.registers() as lane,
    ):
        reads = [inputs + offsets[first_tap + i] for i in range(TAPS_AT_ONCE)]
        sums = [Variable(b.value(0, frame.real, width)) for _ in reads]
        lines.before_chunk()
        with b.loop(start * lanes + lane, slots[1].min(start + CHUNK) * lanes, lanes) as element:
            lines.fetch_one()
            at = Lanes(element, width)
            gradient = dy[at]
            for total, read in zip(sums, reads, strict=True):
                total.value = fma(read[at], gradient, total.value)
        for i, total in enumerate(sums):
            with b.when(first_tap + i < taps):
                totals[Lanes(places[first_tap + i] + lane, width)] += total.value.to(FLOAT64)
