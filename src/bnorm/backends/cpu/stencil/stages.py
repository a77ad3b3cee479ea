"""The depthwise convolution's two passes over one part of a slab.

In backward a band owns rows of x. It reads every row of dy that those have entered, and so shares
some with the band before.
"""

import itertools
import math

import numpy as np

from bnorm.backends.cpu.links import edges
from bnorm.backends.cpu.links.frame import Frame
from bnorm.backends.cpu.links.program import LinkPlan, Work
from bnorm.backends.cpu.program import thread_count
from bnorm.backends.cpu.stencil import correlation, tiling
from bnorm.backends.cpu.stencil.bands import Task
from bnorm.core import sizes
from bnorm.core.activation import Function
from bnorm.core.convolutions import Depthwise, Window
from bnorm.core.dtypes import FLOAT64
from bnorm.core.region import Link

# Forward has buffers for the convolution's inputs and outputs. Backward has those for the inputs,
# dy, the gradient by the inputs, the norm's `u`, and the activation's slopes.
_BUFFERS = {"forward": 2, "backward": 5}
# A convolution does about this many times a norm's work on an element.
_WORK_PER_ELEMENT = 2


def convolve(frame: Frame, activation: Function | None, after: Link) -> None:
    task, edge = Task(frame), edges.Forward(frame, activation, after)
    t, (inputs, outputs) = task.tiles, map(task.buffer, range(_BUFFERS["forward"]))
    with task.bands() as (band, is_stale):
        with frame.b.when(is_stale):
            task.clear(inputs, t.planes)
        (x, x_slots), (y, y_slots) = task.stretch("x", band), task.stretch("y", band)
        edge.will_write(y.patch)
        edge.will_read("x", task.stretch("x", task.after(band))[0].patch)
        edge.queue.close(x.rows + 2 * y.rows)
        edge.read_x(x, task.slotted(inputs, x_slots))
        slots = 0, (t.band_rows.min(t.output_rows - band.row) - 1) * t.pitch + t.output_columns
        weights = frame.weights(band.block).first
        correlation.correlate(
            task, inputs.first, outputs.first, slots, weights, (0, t.taps), edge.queue
        )
        edge.write_y(y, task.slotted(outputs, y_slots))


def differentiate(frame: Frame, activation: Function | None, after: Link) -> None:
    b, lanes, task = frame.b, frame.lanes, Task(frame)
    t, edge = task.tiles, edges.Backward(frame, activation, after)
    inputs, by_outputs, by_inputs, *kept = map(task.buffer, range(_BUFFERS["backward"]))
    edge.clear_bias_sums(task.first, task.stop)
    if frame.has("dkernel"):
        with b.loop(0, (task.stop - task.first) * t.taps) as row:
            frame.kernel_sums(task.first, frame.part, FLOAT64)[row] = 0
    # The rows of dy that a band shares come before its own first row in the buffer.
    own_dy = by_outputs.first + t.shared_rows * t.pitch * lanes
    with task.bands() as (band, is_stale):
        with b.when(is_stale):
            task.clear(inputs, t.planes)
            task.clear(by_outputs, 1)
        (x, x_slots), (dy, dy_slots) = task.stretch("x", band), task.stretch("dy", band)
        edge.will_write(x.patch)
        edge.will_read_dy(task.stretch("dy", task.after(band))[0].patch)
        edge.will_read("x", task.stretch("x", task.after(band))[0].patch)
        edge.queue.close(2 * dy.rows + 3 * x.rows)
        shared = band.row.min(t.shared_rows)
        edge.read_dy(dy, task.slotted(by_outputs, dy_slots), shared * t.output_columns)
        edge.read_x(x, task.slotted(inputs, x_slots), *kept)

        if frame.has("dkernel"):
            last = t.band_rows.min(t.output_rows - band.row) - 1
            slots = -shared * t.pitch, last * t.pitch + t.output_columns
            totals = frame.kernel_sums(band.block, frame.part, FLOAT64).first
            correlation.add_tap_gradients(task, inputs.first, own_dy, slots, totals, edge.queue)

        if edge.needs_by_inputs:
            with b.when(x.rows > 0):
                slots = x_slots[0] // lanes % t.plane, x_slots[x.rows - 1] // lanes % t.plane + 1
                weights, first_taps = frame.weights(band.block).first, task.table("first_taps")
                with b.loop(0, t.planes) as plane:
                    target = by_inputs.first + plane * t.plane * lanes
                    taps = first_taps[plane], first_taps[plane + 1]
                    correlation.correlate(task, own_dy, target, slots, weights, taps, edge.queue)
            edge.write_dx(x, task.slotted(by_inputs, x_slots), *kept)


def _table(windows: tuple[Window, Window], tiles: tiling.Tiling, lanes: int) -> bytes:
    """The tiling, the position of each list of `Tables`, and the lists."""
    tables = tiling.tables(windows, tiles)
    scaled = [*(slots * lanes for slots in tables[:5]), *tables[5:]]
    starts = itertools.accumulate(map(len, tables[:-1]), initial=len(tiles) + len(tables))
    return sizes.pack(*tiles, *starts) + np.concatenate(scaled, dtype=np.int64).tobytes()


def work_of(plan: LinkPlan, allowed: int, are_lent: bool) -> Work:
    convolution = plan.link.convolution
    assert isinstance(convolution, Depthwise)
    threads = thread_count(_WORK_PER_ELEMENT * math.prod(plan.shapes[0]), allowed, are_lent)
    tiles, slabs, parts = tiling.cut(plan, convolution, threads)
    return Work(
        convolve if plan.step == "forward" else differentiate,
        threads,
        slabs,
        parts,
        keeps_channels_apart=True,
        kernel_rows=convolution.taps,
        kernel_plane=convolution.taps,
        kernel_sums_dtype=FLOAT64,
        buffer_vectors=_BUFFERS[plan.step] * tiling.buffer_slots(tiles),
        tiling=lambda: sizes.later(_table, convolution.windows, tiles, plan.lanes),
    )
