"""The backward pass: in one launch, or as `reduce`, `finish` and `apply`."""

from collections.abc import Callable, Sequence

from bnorm.backends.triton.families import tile_of
from bnorm.backends.triton.frame import Channels, Frame
from bnorm.backends.triton.records import Records
from bnorm.backends.triton.source import Value
from bnorm.backends.triton.tile import Addend, Block, Tile
from bnorm.core import formulas, passes
from bnorm.core.dtypes import FLOAT64
from bnorm.core.formulas import Slope, Statistics, Sums
from bnorm.core.passes import Sweep

_SUMS = len(Sums._fields)


def _gradient(
    tile: Tile, used: Statistics[Value], job: Sweep, slope: Slope[Value] | None = None
) -> Callable[[Block], tuple[Value, Value]]:
    affine = tile.coefficients(formulas.affine(used, tile.channels.narrow))
    slope = slope and tile.coefficients(slope)
    constants = tile.frame.constants(job.activation.constants) if job.activation else []
    return lambda block: passes.gradient(block, job, affine, slope, constants)


def _sums(tile: Tile, used: Statistics[Value], job: Sweep) -> Sums[Value]:
    gradient = _gradient(tile, used, job)

    def addends(block: Block) -> Sequence[Addend]:
        g, u = map(block.counted, gradient(block))
        return g, (g, u)

    return Sums(*tile.sums(addends, _SUMS - 1))


def _finish(
    channels: Channels, used: Statistics[Value], sums: Sums[Value], accumulate: frozenset[str]
) -> Slope[Value]:
    sums = Sums(*(value.to(FLOAT64) for value in sums))
    passes.write_parameter_gradients(channels, used, sums, accumulate)
    return formulas.slope(used, sums, channels.narrow)


def whole(frame: Frame, jobs: tuple[Sweep, ...], accumulate: frozenset[str]) -> None:
    tile = tile_of(frame)
    used, slope = tile.channels.statistics(), None
    for job in jobs:
        if job.sums:
            slope = _finish(tile.channels, used, _sums(tile, used, job), accumulate)
        else:
            tile.each(_gradient(tile, used, job, slope))


def reduce(frame: Frame, job: Sweep) -> None:
    tile = tile_of(frame)
    tile.channels.write_record("scratch", _sums(tile, tile.channels.statistics(), job), tile.record)


def finish(frame: Frame, accumulate: frozenset[str], for_ranks: bool) -> None:
    records = Records(frame)
    channels, sums = records.channels, Sums(*records.sums(_SUMS, lambda values: values, _SUMS))
    slope = _finish(channels, channels.statistics(), sums, accumulate)
    channels.write_record("sums" if for_ranks else "scratch", sums if for_ranks else slope)


def resume(frame: Frame) -> None:
    """From the sums of all ranks."""
    channels = Records(frame).channels
    sums = Sums(*channels.read_record("sums", _SUMS))
    channels.write_record("scratch", formulas.slope(channels.statistics(), sums, channels.narrow))


def apply(frame: Frame, job: Sweep) -> None:
    tile = tile_of(frame, backwards=True)
    slope = Slope(*tile.channels.read_record("scratch", len(Slope._fields)))
    tile.each(_gradient(tile, tile.channels.statistics(), job, slope))
