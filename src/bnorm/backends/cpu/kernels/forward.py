"""The forward pass after the moments: each channel's statistics, then the output."""

from collections.abc import Sequence

from bnorm.backends.cpu.kernels import moments
from bnorm.backends.cpu.kernels.cursor import Addend, Cursor, Work
from bnorm.backends.cpu.kernels.families import sweep
from bnorm.backends.cpu.kernels.frame import CHANNEL_LANES, Frame, Tile
from bnorm.backends.cpu.vector import Lanes, Value
from bnorm.core import formulas
from bnorm.core.activation import Function
from bnorm.core.dtypes import FLOAT64
from bnorm.core.formulas import Affine, Moments, Running, Statistics
from bnorm.core.graph import replay
from bnorm.core.plan import Mode


def _read(frame: Frame, name: str, at: Lanes, absent: float = 0) -> Value:
    if frame.has(name):
        return frame.vector(name)[at].to(FLOAT64)
    return frame.b.value(absent, FLOAT64, at.width)


def _update(
    frame: Frame, at: Lanes, batch: Moments[Value], mode: Mode, unbiased: bool, skip_nonfinite: bool
) -> Running[Value]:
    """Store the new running statistics, and return them as stored."""
    vectors = frame.vector("mean"), frame.vector("var")
    new, count = formulas.update(
        Running(_read(frame, "mean", at), _read(frame, "var", at)),
        batch,
        frame.scalar("momentum"),
        _read(frame, "count", at) if frame.has("count") else None,
        lambda field, value: vectors[field].as_stored(value),
        online=mode == "online",
        unbiased=unbiased,
        skip_nonfinite=skip_nonfinite,
    )
    vectors[0][at], vectors[1][at] = new
    if count is not None:
        frame.vector("count")[at] = count
    return new


def finish(frame: Frame, mode: Mode, unbiased: bool, skip_nonfinite: bool) -> None:
    statistics = frame.statistics()
    with frame.b.masked_vectors(frame.channels, CHANNEL_LANES) as at:
        mean_low = frame.b.value(0, FLOAT64, at.width)
        if mode == "given":
            mean, var = _read(frame, "mean", at), _read(frame, "var", at)
        else:
            batch = moments.merged(frame, at)
            if frame.has("mean"):
                mean, var = _update(frame, at, batch, mode, unbiased, skip_nonfinite)
            if mode == "batch":
                _, mean, mean_low, var = batch
        inv_std = (
            _read(frame, "inv_std", at)
            if frame.has("inv_std")
            else formulas.inverse_std(var, frame.scalar("eps"), training=mode != "given")
        )
        weight, bias = _read(frame, "weight", at, absent=1), _read(frame, "bias", at)
        statistics[at] = Statistics(mean, mean_low, inv_std, weight, bias)


def preactivation(frame: Frame, cursor: Cursor, affine: Affine[Value]) -> tuple[Value, Value]:
    """`u` and `z`. Backward calls this too, and so lands on the same side of every kink."""
    u = formulas.scaled_deviation(cursor["x"], affine)
    residual = cursor["residual"] if frame.has("residual") else None
    return u, formulas.preactivation(u, affine, residual)


def apply(frame: Frame, activation: Function | None) -> None:
    statistics = frame.statistics()
    constants = frame.constants(activation.constants) if activation else []

    def coefficients(at: Lanes) -> Sequence[Value]:
        return formulas.affine(Statistics(*statistics[at]), frame.narrow)

    def vector(cursor: Cursor, coefficients: list[Value]) -> Sequence[Addend]:
        _, z = preactivation(frame, cursor, Affine(*coefficients))
        if frame.has("z"):
            cursor.store("z", z)
        cursor.store("y", replay(activation.graph, [z, *constants]) if activation else z)
        return ()

    sweep(frame, Tile(frame), Work(coefficients, vector, frame.real))
