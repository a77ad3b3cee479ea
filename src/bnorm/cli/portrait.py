"""The picture of `inspect --plot`: a row for each norm, in blocks side by side."""

import itertools
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bnorm.checkpoints import Checkpoint, health
from bnorm.cli import plots
from bnorm.core.dtypes import Array
from bnorm.utilities.wording import escaped

MAX_ROWS_IN_A_BLOCK = 72
# If the norms do not fit into this many blocks, those with the most flagged channels stay, and an
# evenly spaced choice of the others.
MAX_BLOCKS = 4
MAX_LETTERS = 48
# The height of a row, and the widths of a letter and of a panel, in inches.
_ROW, _LETTER, _PANEL = 0.165, 0.062, 1.7
_FONT_SIZE = 8
_ROLES = {"var": "running variance", "weight": "|weight|"}
# An axis spans this many powers of ten at most. A range that goes on ends in an arrow.
_MAX_DECADES = 12


class _Row(NamedTuple):
    name: str
    logs: dict[str, Array]
    """For each of `_ROLES`, the base-10 logarithms of the magnitudes of its finite values."""
    flagged: int
    """The number of channels that have any fault."""
    flags: str


def _shortened(names: list[str]) -> tuple[str, list[str]]:
    """The start that all names share, and what is left of each. A long rest loses its middle."""
    starts = [names[0][: cut.end()] for cut in re.finditer("[./]", names[0][: 4 * MAX_LETTERS])]
    starts = [start for start in starts if all(name.startswith(start) for name in names)]
    shared = starts[-1] if starts and len(names) > 1 else ""
    rests, head = [name.removeprefix(shared) or "(unnamed)" for name in names], MAX_LETTERS // 2
    return shared, [n if len(n) <= MAX_LETTERS else f"{n[: head - 1]}…{n[-head:]}" for n in rests]


def _row(name: str, layer: Any) -> _Row:
    vectors, found = health.vectors(layer), health.flags(layer)
    with np.errstate(divide="ignore"):
        logs = {r: np.log10(np.abs(v[np.isfinite(v)])) for r, v in vectors.items() if r in _ROLES}
    flags = ", ".join(f"{len(own)} {flag.split()[0]}" for flag, own in found.items() if own)
    return _Row(name, logs, len({*itertools.chain(*found.values())}), flags)


def _that_fit(rows: list[_Row]) -> list[_Row]:
    room = MAX_BLOCKS * MAX_ROWS_IN_A_BLOCK
    if len(rows) <= room:
        return rows
    kept = sorted((i for i, row in enumerate(rows) if row.flagged), key=lambda i: -rows[i].flagged)
    others = [i for i, row in enumerate(rows) if not row.flagged]
    kept += [others[int(i)] for i in np.linspace(0, len(others), max(room - len(kept), 0), False)]
    return [rows[i] for i in sorted(kept[:room])]


def _span(rows: list[_Row], role: str) -> tuple[float, float]:
    """The limits of the axis for this role, in powers of ten. All blocks share them."""
    logs = np.concatenate([[0.0], *(row.logs.get(role, []) for row in rows)])
    logs = logs[np.isfinite(logs)]
    middle = np.median(logs)
    high = min(logs.max(), middle + _MAX_DECADES / 2)
    return math.floor(max(logs.min(), high - _MAX_DECADES)) - 0.2, math.ceil(high) + 0.2


def _draw_ranges(panel: Any, rows: list[_Row], role: str, span: tuple[float, float]) -> None:
    for place, row in enumerate(rows):
        if row.flagged:
            panel.axhspan(place - 0.5, place + 0.5, color=plots.RED, alpha=0.13, linewidth=0)
        if (logs := row.logs.get(role)) is not None and logs.size:
            low, middle, high = np.clip(np.quantile(logs, (0, 0.5, 1), method="nearest"), *span)
            panel.plot([low, high], [place] * 2, color=plots.RED if row.flagged else plots.GREY)
            panel.plot(middle, place, ".", color=plots.BLUE, clip_on=False)
            for end, edge, arrow in zip((low, high), span, "<>", strict=True):
                if end == edge:
                    panel.plot(end, place, arrow, color=plots.RED, markersize=4, clip_on=False)
    step = math.ceil((span[1] - span[0]) / 4)
    ticks = [n for n in range(math.ceil(span[0]), math.floor(span[1]) + 1) if n % step == 0]
    panel.set_xticks(ticks, [f"1e{n}" if n else "1" for n in ticks])
    panel.set_xlim(span)
    panel.set_title(_ROLES[role], fontsize=_FONT_SIZE + 1)
    panel.grid(axis="x", alpha=0.3)
    panel.tick_params(labelsize=_FONT_SIZE, left=False)


def _draw_block(panels: Any, rows: list[_Row], height: int) -> None:
    for panel in panels:
        panel.set(ylim=(height - 0.5, -0.5), yticks=[])
    panels[0].set_yticks(range(len(rows)), [row.name for row in rows])
    for place, (row, label) in enumerate(zip(rows, panels[0].get_yticklabels(), strict=True)):
        if row.flagged:
            label.set(color=plots.RED, fontweight="bold")
            beside = panels[-1].get_yaxis_transform()
            style = {"color": plots.RED, "fontsize": _FONT_SIZE, "verticalalignment": "center"}
            panels[-1].text(1.03, place, row.flags, transform=beside, **style)


def draw(layers: Checkpoint, path: Path) -> None:
    shared, names = _shortened([*map(escaped, layers)])
    every = [*map(_row, names, layers.values())]
    rows = _that_fit(every)
    height = math.ceil(len(rows) / math.ceil(len(rows) / MAX_ROWS_IN_A_BLOCK))
    blocks = [rows[start : start + height] for start in range(0, len(rows), height)]
    letters = (max(len(row.name) for row in b) + max(len(row.flags) for row in b) for b in blocks)
    width = sum(letters) * _LETTER * 1.1 + len(blocks) * (len(_ROLES) * _PANEL + 0.4)
    title = f"{sum(bool(row.flagged) for row in every)} of {len(every)} norms have flagged channels"
    title += f"; {len(rows)} are shown" * (len(rows) < len(every))
    title += f"\nNames start with {shared[-2 * MAX_LETTERS :]}" * bool(shared)
    with plots.figure(path, (max(width, 7), height * _ROW + 1.5)) as figure:
        panels = figure.subplots(1, len(blocks) * len(_ROLES)).reshape(len(blocks), -1)
        spans = [_span(rows, role) for role in _ROLES]
        for block, own in zip(blocks, panels, strict=True):
            for panel, role, span in zip(own, _ROLES, spans, strict=True):
                _draw_ranges(panel, block, role, span)
            _draw_block(own, block, height)
        figure.suptitle(title, fontsize=_FONT_SIZE + 3)
        legend = "A line is the range over a norm's channels, and a dot their median."
        figure.supxlabel(legend, fontsize=_FONT_SIZE + 1)
