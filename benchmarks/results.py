"""The JSON file of each section, which is the only source of the manual's figures."""

import json
from pathlib import Path
from typing import NamedTuple

from benchmarks import ROOT
from bnorm.bench.figures import Row
from bnorm.utilities.files import replacing

FOLDER = ROOT / "docs" / "results"


class Results(NamedTuple):
    hardware: str
    software: str
    rounds: int
    is_quick: bool
    rows: list[Row]


def load(section: str) -> Results:
    return Results(**json.loads((FOLDER / f"{section}.json").read_text(encoding="utf-8")))


def save(results: Results, path: Path) -> None:
    """Writes a line for each row, with four significant digits."""
    rounded = json.loads(
        json.dumps(results._asdict()), parse_float=lambda x: float(f"{float(x):.4g}")
    )
    rows = ",\n".join(map(json.dumps, rounded.pop("rows")))
    with replacing(path) as draft:
        draft.write_text(f'{json.dumps(rounded)[:-1]}, "rows": [\n{rows}\n]}}\n', encoding="utf-8")
