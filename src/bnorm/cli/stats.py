"""`bnorm stats`, which takes each channel's mean and variance over `.npy` files of any size."""

import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np

from bnorm import checkpoints
from bnorm.arrays.layer import BatchNorm
from bnorm.arrays.moments import moments
from bnorm.checkpoints.saving import KINDS
from bnorm.cli import by_channel, npy, options
from bnorm.core import formulas
from bnorm.core.dtypes import Shape
from bnorm.utilities import files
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


@click.command()
@click.argument("sources", metavar="X.npy...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--axis",
    type=options.axis,
    metavar="A",
    default="1",
    show_default=True,
    help="The channel axis, or several: 1,2.",
)
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    metavar="FILE",
    required=True,
    help="In safetensors, unless it ends in .npz, .onnx, or .pt, .pth or .bin for PyTorch.",
)
@click.option("--skip-nan", is_flag=True, help="Take NaN for a missing value, and leave it out.")
@options.one_line_errors
def stats(
    sources: tuple[Path, ...], axis: int | tuple[int, ...], output: Path, skip_nan: bool
) -> None:
    """Write the exact mean and variance of each channel over all the files, for apply."""
    headers = [npy.read_header(source) for source in sources]
    channels = _channels(headers, axis)
    files.check_writable(output)
    if npy.is_array(output):
        raise ValueError(f"{output} holds an array, which would be lost; -o names the statistics")
    kind, rank = KINDS.get(output.suffix.lower(), "safetensors"), max(len(headers[0].shape), 2)
    # An online layer holds a count, so whoever loads it can add more data to these statistics.
    layer = BatchNorm(channels, axis=axis, affine=False, online=True, momentum=None)
    with tempfile.TemporaryDirectory() as folder:
        # A trial save shows at once what the format cannot hold, rather than after the last file.
        checkpoints.save(Path(folder, "trial"), layer, format=kind, rank=rank)
    totals = np.zeros((len(formulas.Moments._fields), *channels))
    with (
        counting_bytes("Summing", sum(h.bytes for h in headers)) as advance,
        np.errstate(all="ignore"),
    ):
        for header in headers:
            axes = _axes(header, axis)
            for values, place in header.pieces():
                own: Any = totals[:, *(place[a] for a in axes)]
                own[...] = formulas.merge(
                    formulas.Moments(*own), moments(values, axis=axes, skip_nan=skip_nan)._fields()
                )
                advance(values.nbytes)

    layer.running_count, layer.running_mean, _, layer.running_var = totals
    checkpoints.save(output, layer, format=kind, rank=rank)
    by_channel.show(layer)
    if (is_broken := np.asarray(~np.isfinite(totals).all(0))).any():
        way_out = "" if skip_nan else "; --skip-nan leaves out NaN"
        own = by_channel.named(is_broken)
        options.note(f"there is NaN or infinity in {own}, and so in the statistics{way_out}")
    if (is_empty := totals[0] == 0).any():
        options.note(f"there is no value in {by_channel.named(is_empty)}: mean and variance are 0")
    options.note(*by_channel.notes_on_eps(layer, "apply --standardize"))
