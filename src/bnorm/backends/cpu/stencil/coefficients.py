"""The first stage of either pass, which lays out what each vector of channels is computed with."""

from bnorm.backends.cpu.kernels.frame import CHANNEL_LANES
from bnorm.backends.cpu.stencil.frame import (
    AFTER,
    BEFORE,
    KERNEL_BIAS,
    WEIGHTS,
    ChannelBlock,
    Frame,
    channels,
)
from bnorm.backends.vector import Lanes, Value
from bnorm.core import formulas, passes
from bnorm.core.formulas import Moments, Statistics
from bnorm.core.options import DEFAULT


def _store_affine(frame: Frame, block: ChannelBlock, first: int, used: Statistics[Value]) -> None:
    for i, value in enumerate(formulas.affine(used, frame.narrow)):
        block.coefficients[frame.slot(first + i)] = value


def _find_statistics(frame: Frame, rule: passes.Rule) -> None:
    b, stop = frame.b, frame.stop_channel
    with b.loop(frame.first_channel, stop, CHANNEL_LANES) as start:
        at = b.partial(start, stop, CHANNEL_LANES)
        moments = frame.record("moments", len(Moments._fields))
        batch = None if rule.mode == "given" else Moments(*moments[at])
        frame.statistics()[at] = passes.statistics(channels(frame, at), batch, rule)


def prepare(frame: Frame, rule: passes.Rule | None) -> None:
    """The stage that fills in the coefficients of a slab. With a `rule` it first finds the norm's
    statistics, and updates the running ones."""
    b, t = frame.b, frame.tiles
    after = Frame(b, frame.signature, "after_")
    if rule is not None:
        _find_statistics(frame, rule)
    with frame.blocks() as block:
        at = Lanes(block.channel, frame.lanes)
        if frame.signature.has_norm:
            _store_affine(frame, block, BEFORE, Statistics(*frame.statistics()[at]))
        if after.has("mean"):
            given = passes.statistics(channels(after, at), None, passes.Rule("given", DEFAULT))
            _store_affine(frame, block, AFTER, given)
        if frame.has("kernel_bias"):
            block.coefficients[frame.slot(KERNEL_BIAS)] = frame.vector("kernel_bias")[at]
        kernel, places = frame.vector("kernel") + block.channel * t.taps, frame.table("places")
        with b.loop(0, t.taps) as tap:
            source, target = (
                kernel + places[tap],
                block.coefficients + (tap + WEIGHTS) * frame.lanes,
            )
            for lane in range(frame.lanes):
                target[lane] = source[t.taps * lane]
