"""The backward pass: in one launch, or as `reduce`, `finish` and `apply`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bnorm.backends.triton.families import tile_of
from bnorm.backends.triton.frame import Frame, SlabVectors
from bnorm.backends.triton.records import Records
from bnorm.backends.triton.source import Value
from bnorm.backends.triton.tile import Block, Tile
from bnorm.core import passes
from bnorm.core.dtypes import FLOAT64
from bnorm.core.formulas import Affine, Slope, Statistics, Sums
from bnorm.core.passes import Sweep

_SUMS = len(Sums._fields)


def _gradient(
    tile: Tile, job: Sweep, affine: Affine[Value], slope: Slope[Value] | None = None
) -> Callable[[Block], list[Value]]:
    coefficients = tile.channels.coefficients(affine, job.activation, slope)
    return lambda block: passes.gradient(block, job, coefficients)


def _sums(tile: Tile, job: Sweep, affine: Affine[Value]) -> list[Value]:
    """The tile's `Sums`, and then its share of any gradient by the leak."""
    gradient = _gradient(tile, job, affine)

    def addends(block: Block) -> Sequence[Value]:
        g, u, *by_leak = gradient(block)
        return [*map(block.counted, (g, g * u, *by_leak))]

    return tile.sums(addends, _SUMS - 1 + tile.frame.has("dleak"))


def _leave_coefficients(channels: SlabVectors, used: Statistics[Value], sums: Sums[Value]) -> None:
    channels.write_record("scratch", [*channels.affine(used), *channels.slope(used, sums)])


class Parameters(NamedTuple):
    """How the gradients of the norm's parameters are formed, and where they go."""

    accumulate: frozenset[str]
    saved_fields: int
    leaves_shares: bool
    """Whether each run's share is left for `join_runs`."""

    def saved(self, channels: SlabVectors) -> passes.SavedChannel[Value]:
        return passes.SavedChannel.of(channels.read_record("statistics", self.saved_fields))

    def write(
        self, channels: SlabVectors, saved: passes.SavedChannel[Value], totals: list[Value]
    ) -> Sums[Value]:
        """`totals` are as `_sums` gives them, in float64."""
        sums = Sums(*totals[:_SUMS])
        gradients = passes.parameter_gradients(channels, saved, sums, *totals[_SUMS:])
        if self.leaves_shares:
            shares = (gradients[name] for name in passes.shared_by_runs(channels))
            channels.write_run_record([sums.size, *shares])
        else:
            passes.write_gradients(channels, gradients, self.accumulate)
        return sums


def whole(frame: Frame, jobs: tuple[Sweep, ...], parameters: Parameters) -> None:
    tile = tile_of(frame)
    saved = parameters.saved(tile.channels)
    used, slope = saved.used, None
    affine = tile.channels.affine(used)
    for job in jobs:
        if job.sums:
            totals = [value.to(FLOAT64) for value in _sums(tile, job, affine)]
            slope = tile.channels.slope(used, parameters.write(tile.channels, saved, totals))
            if job.written:  # The second sweep may read that in other threads.
                frame.k.barrier()
        else:
            tile.each(_gradient(tile, job, affine, slope))


def reduce(frame: Frame, job: Sweep) -> None:
    tile = tile_of(frame)
    sums = _sums(tile, job, tile.channels.affine(tile.channels.statistics()))
    tile.channels.write_own_record(sums, tile.record)


def finish(frame: Frame, parameters: Parameters, for_ranks: bool) -> None:
    records, fields = Records(frame), _SUMS + frame.has("dleak")
    channels, totals = records.channels, records.sums(fields, lambda values: values, fields)
    saved = parameters.saved(channels)
    sums = parameters.write(channels, saved, totals)
    if for_ranks:
        channels.write_record("sums", sums)
    else:
        _leave_coefficients(channels, saved.used, sums)


def join_runs(frame: Frame, accumulate: frozenset[str]) -> None:
    records = Records(frame, "runs")
    names = passes.shared_by_runs(records.channels)
    _, *totals = records.sums(1 + len(names), lambda values: values, 1 + len(names))
    gradients = dict(zip(names, totals, strict=True))
    passes.write_gradients(records.channels, gradients, accumulate)


def resume(frame: Frame) -> None:
    """Leaves the coefficients for `apply`, from the sums of all ranks."""
    channels = Records(frame).channels
    _leave_coefficients(channels, channels.statistics(), Sums(*channels.read_record("sums", _SUMS)))


def apply(frame: Frame, job: Sweep) -> None:
    tile = tile_of(frame, backwards=True)
    *affine, tilt, level = tile.channels.read_record("scratch", len(Affine._fields + Slope._fields))
    tile.each(_gradient(tile, job, Affine(*affine), Slope(tilt, level)))
