"""Makes and saves figures through Matplotlib."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bnorm.utilities.extras import library
from bnorm.utilities.files import check_writable, replacing

FORMATS = (".png", ".svg", ".pdf")
BLUE, GREY, RED = "#1f6feb", "#9aa4af", "#d1242f"


@contextmanager
def figure(path: Path, size: tuple[float, float]) -> Iterator[Any]:
    """Yields a figure of that size in inches, and saves it to `path` when the block ends."""
    matplotlib = library("matplotlib", "a picture", "plot")
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path} must end in one of {', '.join(FORMATS)}")
    check_writable(path)
    from matplotlib.figure import Figure

    style = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "bnorm"}
    style |= {"axes.spines.top": False, "axes.spines.right": False}
    # Matplotlib warns of each letter that its font lacks.
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):
        drawn = Figure(size, layout="constrained")
        yield drawn
        with replacing(path) as draft:
            drawn.savefig(draft, metadata={"Date": None} if path.suffix == ".svg" else None)
