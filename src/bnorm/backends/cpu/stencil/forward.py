"""The convolution's forward pass over one part of a slab."""

from bnorm.backends.cpu.stencil import correlation, transfer
from bnorm.backends.cpu.stencil.fetching import Fetcher
from bnorm.backends.cpu.stencil.frame import AFTER, BEFORE, KERNEL_BIAS, WEIGHTS, Frame
from bnorm.backends.vector import Lanes, Value
from bnorm.core import formulas
from bnorm.core.activation import Function
from bnorm.core.formulas import Affine
from bnorm.core.graph import replay

# A thread has one buffer for the convolution's inputs, and one for its outputs.
BUFFERS = 2


def activated(
    x: Value, affine: Affine[Value] | None, activation: Function | None, constants: list[Value]
) -> Value:
    if affine is not None:
        x = formulas.preactivation(formulas.scaled_deviation(x, affine), affine, None)
    return replay(activation.graph, [x, *constants]) if activation else x


def convolve(frame: Frame, activation: Function | None, after_activation: Function | None) -> None:
    b, t, lanes = frame.b, frame.tiles, frame.lanes
    after = Frame(b, frame.signature, "after_")
    constants = frame.constants(activation.constants) if activation else []
    after_constants = after.constants(after_activation.constants) if after_activation else []
    inputs, outputs = frame.buffer(0), frame.buffer(1)
    with frame.pieces() as (band, is_stale):
        with b.when(is_stale):
            frame.clear(inputs, t.planes)
        with frame.blocks() as block:
            x, y = (frame.stretch(name, block.channel, band) for name in ("x", "y"))
            next_x, next_y = (Fetcher(frame, name, block, band) for name in ("x", "y"))
            affine = frame.affine(block, BEFORE) if frame.signature.has_norm else None
            with (
                transfer.chunks(frame, x, inward=True) as chunk,
                chunk.positions(next_x) as (i, at),
            ):
                value = activated(chunk.values[at], affine, activation, constants)
                inputs[Lanes(x.slots[i], lanes)] = value

            slots = 0, (t.band_rows.min(t.output_rows - band.row) - 1) * t.pitch + t.output_columns
            weights = block.coefficients + WEIGHTS * lanes
            correlation.correlate(frame, inputs, outputs, slots, weights, (0, t.taps), next_y)

            affine = frame.affine(block, AFTER) if after.has("mean") else None
            bias = block.coefficients[frame.slot(KERNEL_BIAS)] if frame.has("kernel_bias") else None
            with transfer.chunks(frame, y, inward=False) as chunk, chunk.positions() as (i, at):
                value = outputs[Lanes(y.slots[i], lanes)]
                value = value if bias is None else value + bias
                chunk.values[at] = activated(value, affine, after_activation, after_constants)
