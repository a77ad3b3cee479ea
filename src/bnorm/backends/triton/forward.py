"""The forward pass: in one launch, or as `moments.reduce`, `finish` and `apply`."""

from collections.abc import Sequence

from bnorm.backends.triton import moments
from bnorm.backends.triton.families import tile_of
from bnorm.backends.triton.frame import Frame, SlabVectors
from bnorm.backends.triton.records import Records
from bnorm.backends.triton.source import Value
from bnorm.backends.triton.tile import Tile
from bnorm.core import formulas, passes
from bnorm.core.activation import Function
from bnorm.core.formulas import Affine, Moments


def _output(tile: Tile, affine: Affine[Value], activation: Function | None, first: bool) -> None:
    """`first` is the plan's `activates_first`."""
    if tile.frame.has("y"):
        coefficients = tile.channels.coefficients(affine, activation)
        tile.each(lambda block: passes.output(block, coefficients, activation, first))


def _saved(
    channels: SlabVectors, batch: Moments[Value] | None, rule: passes.Rule, leaves_moments: bool
) -> Affine[Value]:
    """Finds and saves the channels' statistics, and returns the coefficients of the output."""
    saved = passes.saved(channels, batch, rule)
    channels.write_record("statistics", saved.fields)
    if batch is not None and leaves_moments:
        channels.write_run_record(batch)
    return channels.affine(saved.used)


def whole(
    frame: Frame, rule: passes.Rule, leaves_moments: bool, activation: Function | None, first: bool
) -> None:
    frame.count_batch()
    tile = tile_of(frame)
    batch = None if rule.mode == "given" else moments.of_tile(tile).moments()
    _output(tile, _saved(tile.channels, batch, rule, leaves_moments), activation, first)


def finish(frame: Frame, rule: passes.Rule, leaves_moments: bool, from_ranks: bool) -> None:
    records = Records(frame, "moments" if from_ranks else None)
    affine = _saved(records.channels, moments.merged(records), rule, leaves_moments)
    records.channels.write_record("scratch", affine)
    frame.count_batch()


def join_runs(frame: Frame, rule: passes.Rule) -> None:
    """Updates the running statistics once, from all runs of a ghost batch."""
    records, unbiased = Records(frame, "runs"), rule.options.unbiased

    def addends(values: list[Value]) -> Sequence[Value]:
        return formulas.of_one_run(Moments(*values), unbiased)

    if rule.options.pooled:
        batch = moments.merged(records)
    else:
        totals = records.sums(len(Moments._fields), addends, formulas.RUN_TOTALS)
        batch = formulas.mean_of_runs(totals, unbiased)
    passes.update(records.channels, batch, rule)


def apply(frame: Frame, activation: Function | None, first: bool) -> None:
    tile = tile_of(frame, backwards=True)
    affine = Affine(*tile.channels.read_record("scratch", len(Affine._fields)))
    _output(tile, affine, activation, first)


def repeat(frame: Frame, activation: Function | None) -> None:
    """Writes the output again, from the statistics of an earlier pass."""
    tile = tile_of(frame)
    _output(tile, tile.channels.affine(tile.channels.statistics()), activation, False)
