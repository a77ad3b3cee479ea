"""The forward pass after the moments: each channel's statistics, then the output."""

from collections.abc import Sequence

from bnorm.backends.cpu.kernels import moments
from bnorm.backends.cpu.kernels.cursor import Addend, Cursor, Work
from bnorm.backends.cpu.kernels.families import sweep
from bnorm.backends.cpu.kernels.frame import CHANNEL_LANES, Channels, Frame, Tile
from bnorm.backends.cpu.vector import Lanes, Value
from bnorm.core import formulas, passes
from bnorm.core.activation import Function
from bnorm.core.formulas import Affine, Statistics


def finish(frame: Frame, rule: passes.Rule, from_ranks: bool) -> None:
    statistics = frame.statistics()
    with frame.b.masked_vectors(frame.channels, CHANNEL_LANES) as at:
        batch = None if rule.mode == "given" else moments.merged(frame, at, given=from_ranks)
        statistics[at] = passes.statistics(Channels(frame, at), batch, rule)


def apply(frame: Frame, activation: Function | None) -> None:
    statistics = frame.statistics()
    constants = frame.constants(activation.constants) if activation else []

    def coefficients(at: Lanes) -> Sequence[Value]:
        return formulas.affine(Statistics(*statistics[at]), frame.narrow)

    def vector(cursor: Cursor, coefficients: list[Value]) -> Sequence[Addend]:
        passes.output(cursor, Affine(*coefficients), activation, constants)
        return ()

    sweep(frame, Tile(frame), Work(coefficients, vector, frame.real))
