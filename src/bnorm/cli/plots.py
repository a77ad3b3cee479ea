"""Pictures, through Matplotlib."""

import statistics
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from bnorm.bench import tables
from bnorm.checkpoints import Checkpoint, health
from bnorm.checkpoints.formats import library
from bnorm.cli.options import as_text
from bnorm.core.files import check_writable, replacing

FORMATS = (".png", ".svg", ".pdf")
# With more norms than this, only some are named.
MAX_LABELS = 120
_OURS, _OTHERS, _FAULT = "#1f6feb", "#9aa4af", "#d1242f"
_PEERS = {"torch": "PyTorch", "onednn": "oneDNN", "compile": "torch.compile", "jax": "JAX"}


def check(path: Path) -> None:
    library("matplotlib", "a picture", "plot")
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path} must end in one of {', '.join(FORMATS)}")
    check_writable(path)


@contextmanager
def _panels(path: Path, count: int, size: tuple[float, float], **sharing: Any) -> Iterator[Any]:
    check(path)
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "bnorm"}
    style |= {"axes.spines.top": False, "axes.spines.right": False}
    # It warns of each letter that its font lacks.
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):
        figure = Figure(size, layout="constrained")
        yield figure.subplots(1, count, **sharing)
        with replacing(path) as draft:
            figure.savefig(draft, metadata={"Date": None} if path.suffix == ".svg" else None)


def norms(layers: Checkpoint, path: Path) -> None:
    """Each norm's variances and weights, and how many of its channels are flagged."""
    rows = np.arange(len(layers))
    with _panels(path, 3, (11, 1.5 + 0.16 * min(len(rows), MAX_LABELS)), sharey=True) as panels:
        for panel, role in zip(panels, ("var", "weight"), strict=False):
            for row, layer in zip(rows, layers.values(), strict=True):
                values = np.abs(health.vectors(layer).get(role, []))
                if (values := values[np.isfinite(values) & (values > 0)]).size:
                    logs = np.log10(values)
                    panel.plot([logs.min(), logs.max()], [row, row], color=_OTHERS)
                    panel.plot(np.median(logs), row, ".", color=_OURS)
            panel.set_xlabel(f"log10 |{role}|: median and range")
        flagged = [
            len({c for found in health.flags(m).values() for c in found}) for m in layers.values()
        ]
        panels[2].barh(rows, flagged, color=_FAULT)
        panels[2].set(xlabel="flagged channels", xlim=(0, max(*flagged, 1)), ylim=(len(rows), -1))
        step = -(-len(rows) // MAX_LABELS)
        names = [as_text(name)[-60:] for name in layers]
        panels[0].set_yticks(rows[::step], names[::step], fontsize=7)


def headline(results: dict[str, Any], path: Path) -> None:
    """A step's time for each contender against bnorm's, as a mean over the large cases."""
    rows = [r for r in results["rows"] if r["task"] == "step" and r["bytes"] >= tables.LARGE_BYTES]
    rows = [row for row in rows if tables.regime(row) == tables.regime(rows[0])]
    titles = {"planar": "Channels first", "interleaved": "Channels last"}
    with _panels(path, 2, (8, 2.3), sharex=True, sharey=True) as panels:
        for panel, (layout, title) in zip(panels, titles.items(), strict=True):
            for name, label in ({"bnorm": "bnorm"} | _PEERS).items():
                timed = [r for r in rows if r["layout"] == layout and name in r["seconds"]]
                if ratios := [statistics.median(tables.ratios(r, name, "bnorm")) for r in timed]:
                    colour = _OURS if name == "bnorm" else _OTHERS
                    bar = panel.barh(label, statistics.geometric_mean(ratios), color=colour)
                    panel.bar_label(bar, fmt="%.1fx", padding=3)
            panel.set(title=title, xticks=[])
            panel.margins(x=0.15)
            panel.spines["bottom"].set_visible(False)
        panels[0].invert_yaxis()
        panels[0].figure.supxlabel("Time of norm + ReLU, forward and backward", fontsize=10)
