"""Shows the statistics of a data set as `stats` writes them, and says what eps does to them."""

import math
from typing import Any

import click
import numpy as np

from bnorm.arrays.layer import BatchNorm
from bnorm.checkpoints import health, statistics
from bnorm.cli import tables
from bnorm.core.dtypes import FLOAT64, Array
from bnorm.utilities.wording import some_of

# With more channels than this, a table shows only the first and the last ones.
MAX_ROWS = 64
# A note names this many channels.
SHOWN_CHANNELS = 8
# eps is worth a note if it leaves a channel with a standard deviation below this.
LEAST_STANDARD_DEVIATION = 0.999

_HEADINGS = ("channel", "count", "mean", "standard deviation")


def holds_data_statistics(layer: BatchNorm) -> bool:
    """Whether the layer's statistics are the moments of all values seen, as `stats` writes them,
    and not the moving averages of a trained network."""
    return bool(vars(layer)["online"] and layer.momentum is None)


def _label(position: int, shape: tuple[int, ...]) -> str:
    index = [*map(int, np.unravel_index(position, shape))]
    return str(index[0] if len(index) == 1 else tuple(index))


def named(chosen: Array) -> str:
    """Names the channels where `chosen` is true for a note, as in "channel 3"."""
    found = np.flatnonzero(chosen)
    labels = (_label(position, chosen.shape) for position in found[:SHOWN_CHANNELS])
    return f"channel{'s' * (len(found) > 1)} {some_of(labels, SHOWN_CHANNELS, len(found))}"


def _columns(layer: BatchNorm) -> tuple[Array | None, Array, Array]:
    """Each channel's count, mean and standard deviation. The counts are None if the layer has none,
    as after loading an ONNX file."""
    own, count = health.vectors(layer), layer.running_count
    with np.errstate(invalid="ignore"):
        std = np.sqrt(own["var"])
    return count.ravel() if count is not None and count.any() else None, own["mean"], std


def show(layer: BatchNorm) -> None:
    (count, mean, std), shape = _columns(layer), np.asarray(layer.running_mean).shape
    counts = [] if count is None else dict.fromkeys(f"{n:,.0f}" for n in (count.min(), count.max()))
    values = f"{' to '.join(counts)} values in each of " * bool(counts)
    click.echo(f"{values}{mean.size:,} channel{'s' * (mean.size > 1)}, on axis {layer.axis}")
    rows, half = [], MAX_ROWS // 2
    is_cut = mean.size > MAX_ROWS
    for row in (*range(half), *range(mean.size - half, mean.size)) if is_cut else range(mean.size):
        counted = "-" if count is None else f"{count[row]:,.0f}"
        # A mean has as many digits as it takes to place it within its spread.
        is_placed = math.isfinite(mean[row]) and 0 < std[row] < abs(mean[row])
        digits = 6 + int(math.log10(abs(mean[row])) - math.log10(std[row]) if is_placed else 0)
        placed = f"{mean[row]:.{min(digits, 17)}g}"
        rows.append([_label(row, shape), counted, placed, f"{std[row]:.6g}"])
        if is_cut and row == half - 1:
            rows.append(["..."])
    tables.show(_HEADINGS, rows, on_the_right=_HEADINGS)
    if is_cut:
        click.echo("`bnorm inspect --json` lists every channel of a file that `stats -o` wrote")


def as_json(layer: BatchNorm) -> dict[str, Any]:
    count, *others = _columns(layer)
    mean, std = ([v if math.isfinite(v) else None for v in column.tolist()] for column in others)
    counts = None if count is None else count.astype(np.int64).tolist()
    return {"axis": layer.axis, "count": counts, "mean": mean, "std": std}


def notes_on_eps(layer: BatchNorm, way_out: str) -> list[str]:
    """Notes on the channels for which eps is 0 or too large. `way_out` is the option to suggest."""
    var, notes = np.asarray(layer.running_var, FLOAT64), []
    if layer.eps == 0 and (var == 0).any():
        notes.append(
            f"eps is 0 and there is no variance in {named(var == 0)}, so the output there is "
            f"NaN or infinite; {way_out} only centres such a channel"
        )
    with np.errstate(all="ignore"):
        reached = np.sqrt(var / (var + layer.eps))
    is_swamped = (reached < LEAST_STANDARD_DEVIATION) & ~statistics.are_constant(layer)
    if holds_data_statistics(layer) and is_swamped.any():
        least = reached[is_swamped].min()
        notes.append(
            f"eps={layer.eps:g} is not small beside the variance of {named(is_swamped)}, and "
            f"leaves a standard deviation as low as {least:.3g}; {way_out} makes it 1"
        )
    return notes
