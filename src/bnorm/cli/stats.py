"""`bnorm stats`, which takes each channel's mean and variance over `.npy` files of any size."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from bnorm import checkpoints
from bnorm.arrays.forward import Axis
from bnorm.arrays.layer import BatchNorm
from bnorm.arrays.moments import moments
from bnorm.checkpoints import assumptions, statistics
from bnorm.checkpoints.saving import KINDS
from bnorm.cli import by_channel, npy, options
from bnorm.core import formulas
from bnorm.core.dtypes import Shape
from bnorm.utilities import files
from bnorm.utilities.npy import is_array
from bnorm.utilities.progress import counting_bytes


def _axes(header: npy.NpyHeader, axis: Any) -> tuple[int, ...]:
    return options.channel_axes(axis, header.shape, header.path)


def _channels(headers: list[npy.NpyHeader], axis: Any) -> Shape:
    """The shape of the channels, on which all the files must agree."""
    first, *others = (tuple(h.shape[a] for a in _axes(h, axis)) for h in headers)
    for header, channels in zip(headers[1:], others, strict=True):
        if channels != first:
            raise ValueError(
                f"{header.path} has shape {header.shape} and {headers[0].path} {headers[0].shape}, "
                f"but they must agree on axis {axis}"
            )
    if not any(header.bytes for header in headers):
        raise ValueError("the files hold no values")
    return first


def _saver(output: Path, layer: BatchNorm, rank: int) -> Callable[[], object]:
    """A function that writes the layer. What would fail fails now, not after the last file."""
    files.check_writable(output)
    if is_array(output):
        raise ValueError(f"{output} holds an array, which would be lost; -o names the statistics")
    way_out = "for JSON, run `bnorm inspect --json` on such a file"
    options.check_suffix(output, KINDS, f"stats writes one of {', '.join(KINDS)}; {way_out}")
    kind = KINDS.get(output.suffix.lower(), "safetensors")
    save = partial(checkpoints.save, layers=layer, format=kind, rank=max(rank, 2))
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder, "trial"))
    return partial(save, output)


@click.command()
@click.argument("sources", metavar="X.npy...", nargs=-1, required=True, type=options.PATH)
@options.AXIS
@options.output(
    "FILE",
    "Write them too: in safetensors, unless it ends in .npz, .onnx, or .pt, .pth or .bin for "
    "PyTorch.",
    required=False,
)
@click.option("--skip-nan", is_flag=True, help="Take NaN for a missing value, and leave it out.")
@options.one_line_errors
def stats(
    sources: tuple[Path, ...], axis: Axis | None, output: Path | None, skip_nan: bool
) -> None:
    """Print each channel's exact mean and spread over all the files, and save them for apply."""
    headers = [npy.read_header(source) for source in sources]
    if axis is None:
        axis = assumptions.fitting_axis({header.path: header.shape for header in headers}) or 1
    channels = _channels(headers, axis)
    # An online layer holds a count, so whoever loads it can add more data to these statistics.
    layer = statistics.Standardizer(
        channels, axis=axis, eps=0, affine=False, online=True, momentum=None
    )
    save = output and _saver(output, layer, len(headers[0].shape))
    totals = np.zeros((len(formulas.Moments._fields), *channels))
    with (
        counting_bytes("Summing", sum(h.bytes for h in headers)) as advance,
        np.errstate(all="ignore"),
    ):
        for header in headers:
            axes = _axes(header, axis)
            for values, place in header.pieces():
                own: Any = totals[:, *(place[a] for a in axes)]
                new = moments(values, axis=axes, skip_nan=skip_nan)
                own[...] = formulas.merge(formulas.Moments(*own), new._fields())
                advance(values.nbytes)

    layer.running_count, layer.running_mean, _, layer.running_var = totals
    if save:
        save()
    by_channel.show(layer)
    if (is_broken := np.asarray(~np.isfinite(totals).all(0))).any():
        way_out = "" if skip_nan else "; --skip-nan leaves out NaN"
        own = by_channel.named(is_broken)
        options.note(f"there is NaN or infinity in {own}, and so in the statistics{way_out}")
    if (is_empty := totals[0] == 0).any():
        options.note(f"there is no value in {by_channel.named(is_empty)}: mean and variance are 0")
