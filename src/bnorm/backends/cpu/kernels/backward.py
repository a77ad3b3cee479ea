"""The backward pass: sums over each tile, each channel's gradients, then the gradient by x."""

from collections.abc import Sequence
from typing import Literal

from bnorm.backends.cpu.kernels.cursor import Addend, Cursor, Work
from bnorm.backends.cpu.kernels.families import sweep
from bnorm.backends.cpu.kernels.frame import (
    CHANNEL_LANES,
    RECORD_FIELDS,
    Frame,
    Record,
    SlabVectors,
    Tile,
)
from bnorm.backends.vector import Lanes, Pointer, Value
from bnorm.core import formulas, passes
from bnorm.core.dtypes import FLOAT64
from bnorm.core.formulas import Affine, Slope, Statistics, Sums
from bnorm.core.passes import Sweep

_SUMS = len(Sums._fields)
_AFFINE = len(Affine._fields)
_SLOPE = len(Slope._fields)


def _slopes(frame: Frame) -> Record:
    """The record of each channel's `Slope`, which takes the place of the first part's sums."""
    return frame.scratch(0, _SLOPE)


def _shares(channels: SlabVectors, record: Record) -> dict[str, Pointer]:
    """The fields after the slopes, where a run leaves its shares of the parameters' gradients."""
    return dict(zip(passes.shared_by_runs(channels), record.fields[_SLOPE:], strict=False))


def gradient(frame: Frame, job: Sweep) -> None:
    """The stage that makes one sweep over a tile, and leaves any sums in its part's record."""
    b, tile = frame.b, Tile(frame)
    constants = frame.constants(job.activation.constants) if job.activation else []
    size, *sums = frame.scratch(frame.part, _SUMS + frame.has("dleak")).fields
    counts, own = job.sums and frame.has("mask"), _AFFINE + _SLOPE * job.through_statistics

    def coefficients(at: Lanes) -> Sequence[Value]:
        channels = SlabVectors(frame, at)
        affine = formulas.affine(channels.statistics("statistics"), frame.narrow)
        slope = _slopes(frame)[at] if job.through_statistics else []
        return [*affine, *slope, *passes.further_coefficients(channels)]

    def vector(cursor: Cursor, values: list[Value]) -> Sequence[Addend]:
        slope = Slope(*values[_AFFINE:own]) if job.through_statistics else None
        given = passes.Coefficients(Affine(*values[:_AFFINE]), values[own:], constants, slope)
        found = passes.gradient(cursor, job, given)
        if not job.sums:
            return ()
        g, u, *by_leak = map(cursor.counted, found)
        ones = [cursor.counted(b.value(1, frame.real, frame.lanes))] if counts else []
        return g, (g, u), *by_leak, *ones

    destinations = [*sums, size] if counts else sums if job.sums else []
    sweep(frame, tile, Work(coefficients, vector, frame.real, destinations))
    if job.sums and not counts:
        with b.masked_vectors(frame.channels, CHANNEL_LANES) as at:
            size[at] = (tile.rows * tile.length).to(FLOAT64)


def finish(
    frame: Frame,
    then: Literal["nothing", "slope", "sums"],
    accumulate: frozenset[str],
    saved_fields: int,
    leaves_shares: bool,
) -> None:
    """The stage that adds up the parts' sums, and forms the parameters' gradients.

    `then` says what else it leaves: the slope for the second sweep, or the sums for other ranks.
    With `leaves_shares`, the gradients are one run's shares, and are left for `join_runs`.
    """
    b, fields = frame.b, _SUMS + frame.has("dleak")
    with b.masked_vectors(frame.channels, CHANNEL_LANES) as at:
        totals = [b.variable(b.value(0, FLOAT64, at.width)) for _ in range(fields)]
        with b.loop(0, frame.geometry.parts) as part:
            for total, value in zip(totals, frame.scratch(part, fields)[at], strict=True):
                total.value += value
        size, g, gu, *by_leak = (total.value for total in totals)
        sums, channels = Sums(size, g, gu), SlabVectors(frame, at)
        saved = passes.SavedChannel.of(frame.statistics(saved_fields)[at])
        if then == "sums":
            frame.record("sums", _SUMS)[at] = sums
        elif then == "slope":
            _slopes(frame)[at] = formulas.slope(saved.used, sums, frame.narrow)
        gradients = passes.parameter_gradients(channels, saved, sums, *by_leak)
        if leaves_shares:
            for name, field in _shares(channels, frame.scratch(0, RECORD_FIELDS + 1)).items():
                field[at] = gradients[name]
        else:
            passes.write_gradients(channels, gradients, accumulate)


def join_runs(frame: Frame, accumulate: frozenset[str]) -> None:
    """The stage that writes the parameters' gradients, from the shares of a ghost batch's runs."""
    b = frame.b
    with b.masked_vectors(frame.channels, CHANNEL_LANES) as at:
        channels, zeros = SlabVectors(frame, at), b.value(0, FLOAT64, at.width)
        totals = {name: b.variable(zeros) for name in passes.shared_by_runs(channels)}
        with frame.each_run(RECORD_FIELDS + 1) as record:
            for name, field in _shares(channels, record).items():
                totals[name].value += field[at]
        gradients = {name: total.value for name, total in totals.items()}
        passes.write_gradients(channels, gradients, accumulate)


def resume(frame: Frame) -> None:
    """The stage that finds the slopes for the second sweep, from the sums of all ranks."""
    with frame.b.masked_vectors(frame.channels, CHANNEL_LANES) as at:
        sums = Sums(*frame.record("sums", _SUMS)[at])
        statistics = Statistics(*frame.statistics()[at])
        _slopes(frame)[at] = formulas.slope(statistics, sums, frame.narrow)
