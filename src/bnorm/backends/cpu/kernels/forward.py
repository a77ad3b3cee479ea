"""The forward pass after the moments: each channel's statistics, then the output."""

import operator
from collections.abc import Sequence

from bnorm.backends.cpu.kernels import moments
from bnorm.backends.cpu.kernels.columns import Columns
from bnorm.backends.cpu.kernels.cursor import Addend, Cursor, Work
from bnorm.backends.cpu.kernels.families import sweep
from bnorm.backends.cpu.kernels.frame import CHANNEL_LANES, Frame, SlabVectors, Tile
from bnorm.backends.vector import Lanes, Value
from bnorm.core import formulas, passes
from bnorm.core.activation import Function
from bnorm.core.call import saved_fields
from bnorm.core.dtypes import FLOAT64
from bnorm.core.formulas import Affine, Moments

_AFFINE = len(Affine._fields)


def finish(frame: Frame, rule: passes.Rule, from_ranks: bool, leaves_moments: bool) -> None:
    """The stage that saves each channel's statistics, and updates the running ones.

    With `leaves_moments`, the merged moments replace the first part's record, for `join_runs`.
    """
    statistics = frame.statistics(saved_fields(rule.options))
    frame.count_batch()
    with frame.b.masked_vectors(frame.channels, CHANNEL_LANES) as at:
        batch = None if rule.mode == "given" else moments.merged(frame, at, given=from_ranks)
        statistics[at] = passes.saved(SlabVectors(frame, at), batch, rule).fields
        if batch is not None and leaves_moments:
            frame.scratch(0, moments.FIELDS)[at] = batch


def join_runs(frame: Frame, rule: passes.Rule) -> None:
    """The stage that updates the running statistics once, from all runs of a ghost batch.

    The totals lie in tables, so that the runs' records are read in the order of memory.
    """
    b, pools, unbiased = frame.b, rule.options.pooled, rule.options.unbiased
    count = moments.FIELDS if pools else formulas.RUN_TOTALS
    totals = Columns(frame).of_channels(lambda at: [b.value(0, FLOAT64, at.width)] * count, FLOAT64)
    with (
        frame.each_run(moments.FIELDS) as record,
        b.masked_vectors(frame.channels, CHANNEL_LANES) as at,
    ):
        run, so_far = Moments(*record[at]), [total[at.whole] for total in totals]
        if pools:
            so_far = [*formulas.merge(Moments(*so_far), run)]
        else:
            so_far = [*map(operator.add, so_far, formulas.of_one_run(run, unbiased))]
        for total, value in zip(totals, so_far, strict=True):
            total[at.whole] = value
    with b.masked_vectors(frame.channels, CHANNEL_LANES) as at:
        values = [total[at.whole] for total in totals]
        batch = Moments(*values) if pools else formulas.mean_of_runs(values, unbiased)
        passes.update(SlabVectors(frame, at), batch, rule)


def apply(frame: Frame, activation: Function | None, activates_first: bool = False) -> None:
    constants = frame.constants(activation.constants) if activation else []

    def coefficients(at: Lanes) -> Sequence[Value]:
        channels = SlabVectors(frame, at)
        affine = formulas.affine(channels.statistics("statistics"), frame.narrow)
        return [*affine, *passes.further_coefficients(channels)]

    def vector(cursor: Cursor, values: list[Value]) -> Sequence[Addend]:
        own = passes.Coefficients(Affine(*values[:_AFFINE]), values[_AFFINE:], constants)
        passes.output(cursor, own, activation, activates_first)
        return ()

    sweep(frame, Tile(frame), Work(coefficients, vector, frame.real))
