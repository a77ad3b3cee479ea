"""Makes and saves figures through Matplotlib, and draws the chart of `bench --chart`."""

import statistics
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bnorm.bench import tables
from bnorm.utilities.extras import library
from bnorm.utilities.files import check_writable, replacing

FORMATS = (".png", ".svg", ".pdf")
BLUE, GREY, RED = "#1f6feb", "#9aa4af", "#d1242f"
_PEERS = {"torch": "PyTorch", "onednn": "oneDNN", "compile": "torch.compile", "jax": "JAX"}


def check(path: Path) -> None:
    """Raises an error if no picture can be written to this path."""
    library("matplotlib", "a picture", "plot")
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path} must end in one of {', '.join(FORMATS)}")
    check_writable(path)


@contextmanager
def figure(path: Path, size: tuple[float, float]) -> Iterator[Any]:
    """Yields a figure of that size in inches, and saves it to `path` when the block ends."""
    check(path)
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "bnorm"}
    style |= {"axes.spines.top": False, "axes.spines.right": False}
    # Matplotlib warns of each letter that its font lacks.
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):
        drawn = Figure(size, layout="constrained")
        yield drawn
        with replacing(path) as draft:
            drawn.savefig(draft, metadata={"Date": None} if path.suffix == ".svg" else None)


def headline(results: dict[str, Any], path: Path) -> None:
    """Draws each contender's time for a step against bnorm's, as a mean over the large cases."""
    rows = [r for r in results["rows"] if r["task"] == "step" and r["bytes"] >= tables.LARGE_BYTES]
    rows = [row for row in rows if tables.regime(row) == tables.regime(rows[0])]
    titles = {"planar": "Channels first", "interleaved": "Channels last"}
    with figure(path, (8, 2.3)) as drawn:
        panels = drawn.subplots(1, 2, sharex=True, sharey=True)
        for panel, (layout, title) in zip(panels, titles.items(), strict=True):
            for name, label in ({"bnorm": "bnorm"} | _PEERS).items():
                timed = [r for r in rows if r["layout"] == layout and name in r["seconds"]]
                if ratios := [statistics.median(tables.ratios(r, name, "bnorm")) for r in timed]:
                    colour = BLUE if name == "bnorm" else GREY
                    bar = panel.barh(label, statistics.geometric_mean(ratios), color=colour)
                    panel.bar_label(bar, fmt="%.1fx", padding=3)
            panel.set(title=title, xticks=[])
            panel.margins(x=0.15)
            panel.spines["bottom"].set_visible(False)
        panels[0].invert_yaxis()
        drawn.supxlabel("Time of norm + ReLU, forward and backward", fontsize=10)
