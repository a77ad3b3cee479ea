"""`bnorm inspect`, which lists a checkpoint's norms with their faults, or prints a tape."""

import json
from pathlib import Path
from typing import Any

import click
import numpy as np
from rich.text import Text

from bnorm.arrays.layer import BatchNorm
from bnorm.checkpoints import health, loading
from bnorm.cli import by_channel, options, portrait, tables
from bnorm.core.dtypes import Array
from bnorm.graph import Tape, storage
from bnorm.utilities.files import first_bytes
from bnorm.utilities.wording import escaped


def _range(values: Array) -> list[float] | None:
    finite = values[np.isfinite(values)]
    return [float(finite.min()), float(finite.max())] if finite.size else None


def _row(name: str, layer: BatchNorm, framework: str) -> dict[str, Any]:
    vectors = health.vectors(layer)
    row = {"name": name, "framework": framework, "channels": vectors["mean"].size, "eps": layer.eps}
    row["ranges"] = {role: _range(values) for role, values in vectors.items()}
    row["flags"] = health.flags(layer)
    if by_channel.holds_data_statistics(layer):
        row["statistics"] = by_channel.as_json(layer)
    return row


def _cells(row: dict[str, Any]) -> list[Any]:
    ranges = (row["ranges"].get(role) for role in ("mean", "var", "weight"))
    spans = ("{:.2g} to {:.2g}".format(*both) if both else "-" for both in ranges)
    flags = ", ".join(f"{len(found)} {flag}" for flag, found in row["flags"].items() if found)
    name = Text(escaped(row["name"]) or "(unnamed)")
    return [name, str(row["channels"]), *spans, Text(flags, "yellow")]


def _show(rows: list[dict[str, Any]]) -> None:
    headings = "norm", "channels", "mean", "var", "weight", "flags"
    tables.show(headings, map(_cells, rows), on_the_right=["channels"])
    flagged = sum(any(row["flags"].values()) for row in rows)
    channels = sum(row["channels"] for row in rows)
    names = sorted({row["framework"] for row in rows})
    total = f"{len(rows)} norm{'s' if len(rows) > 1 else ''} of {channels:,} channels"
    click.echo(f"{total}, named as in {', '.join(names)}; {flagged} flagged")


def _tape(path: Path, as_json: bool) -> None:
    try:
        tape = Tape.from_bytes(first_bytes(path, storage.MAX_BYTES + 1))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if as_json:
        click.echo(json.dumps({"listing": str(tape).splitlines(), **tape.cost._asdict()}, indent=1))
    else:
        click.echo(f"{tape}\n\n{tape.summary()}")


@click.command()
@click.argument("path", metavar="FILE|FOLDER", type=options.PATH)
@options.FRAMEWORK
@options.LACKS
@options.EPS
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each flagged channel.")
@click.option(
    "--plot", type=options.PATH, metavar="IMAGE", help="Draw the norms, as .png, .svg or .pdf."
)
@options.one_line_errors
def inspect(
    path: Path,
    framework: str | None,
    lacks: dict[str, str] | None,
    eps: float | None,
    as_json: bool,
    plot: Path | None,
) -> None:
    """List a checkpoint's norms and flag their faults, or print a tape."""
    is_tape = path.is_file() and first_bytes(path, 4) == storage.MAGIC[:4]
    if is_tape and plot:
        raise ValueError(f"{path} is a tape, which holds no values to plot")
    if is_tape:
        return _tape(path, as_json)
    layers = loading.read(path, framework, {"eps": eps}, lacks=lacks, asks=False)
    if plot:
        portrait.draw(layers, plot)
    rows = [_row(name, layer, layers.frameworks[name]) for name, layer in layers.items()]
    if as_json:
        return click.echo(json.dumps({"norms": rows, "notes": layers.notes}, indent=1))
    if len(layers) == 1 and by_channel.holds_data_statistics(*layers.values()):
        by_channel.show(*layers.values())
        click.echo()
    _show(rows)
    return options.note(*layers.notes)
