"""`bnorm apply`, which normalizes a `.npy` file of any size, a piece at a time."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np

from bnorm.activations import Activation
from bnorm.arrays.forward import normalize
from bnorm.arrays.layer import BatchNorm
from bnorm.backends.thread_limit import get_num_threads, set_num_threads
from bnorm.checkpoints import statistics
from bnorm.cli import by_channel, npy, options
from bnorm.core.dtypes import Array, DType, native_float
from bnorm.utilities.files import replacing
from bnorm.utilities.npy import is_array
from bnorm.utilities.progress import counting_bytes


@contextmanager
def _one_thread() -> Iterator[None]:
    """Keeps the kernels to one thread. That already outruns the reads, and a spinning worker would
    take the writer's core."""
    before = get_num_threads()
    set_num_threads(1)
    try:
        yield
    finally:
        set_num_threads(before)


def _normalized_pieces(
    x: npy.NpyHeader, layer: BatchNorm, axes: tuple[int, ...], dtype: DType
) -> Iterator[Array]:
    """Yields the bytes of each normalized piece. Two buffers take turns, so a piece stays valid
    until the next but one is asked for."""
    vectors = layer.running_mean, layer.running_var, layer.weight, layer.bias
    size = npy.PIECE_BYTES // x.dtype.itemsize * dtype.itemsize
    buffers = itertools.cycle([np.empty(size, np.uint8) for _ in range(2)])
    for (values, place), buffer in zip(x.pieces(), buffers, strict=False):
        raw, channels = buffer[: values.size * dtype.itemsize], tuple(place[a] for a in axes)
        out = raw.view(dtype).reshape(values.shape, order="F" if x.fortran_order else "C")
        parameters = (None if vector is None else vector[channels] for vector in vectors)
        normalize(
            values, *parameters, axis=axes, eps=layer.eps, activation=layer.activation, out=out
        )
        yield raw


def _is_a_checkpoint_in(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve()) and not is_array(path)


@click.command()
@click.argument("source", metavar="X.npy", type=options.PATH)
@click.option(
    "--params",
    type=options.PATH,
    metavar="FILE",
    required=True,
    help="A checkpoint or its folder, or what stats wrote.",
)
@options.LAYER
@options.FRAMEWORK
@options.LACKS
@options.AXIS
@options.EPS
@click.option(
    "--standardize",
    is_flag=True,
    help="Use a checkpoint's layer as what stats wrote is used: without eps, and a constant "
    "channel is only centred.",
)
@options.ACTIVATION
@options.output("Y.npy", "It may be X.npy.")
@options.one_line_errors
def apply(
    source: Path,
    params: Path,
    layer: str | None,
    framework: str | None,
    lacks: dict[str, str] | None,
    axis: int | tuple[int, ...] | None,
    eps: float | None,
    standardize: bool,
    activation: Activation | None,
    output: Path,
) -> None:
    """Normalize an array of any size with a layer's statistics."""
    x = npy.read_header(source)
    if output.exists() and (output.samefile(params) or _is_a_checkpoint_in(output, params)):
        raise ValueError(f"{output} is a file of --params, and would be lost")
    if not (output.exists() and output.samefile(source)):
        options.check_suffix(output, [".npy"], "apply writes a .npy file")
    if standardize and eps is not None:
        raise ValueError("--standardize uses no eps, and cannot go with --eps")
    eps = 0.0 if standardize else eps
    _, norm, notes = options.load_layer(
        params, layer, framework, lacks, {source: x.shape}, eps=eps, axis=axis
    )
    if standardize:
        norm = statistics.standardizing(norm)
    notes += by_channel.notes_on_eps(norm, "--standardize")
    norm.activation = activation
    axes = options.check_channels(norm, x.shape, source)
    dtype = native_float(str(source), x.dtype)
    with (
        _one_thread(),
        replacing(output) as draft,
        draft.open("wb") as file,
        ThreadPoolExecutor(1) as writer,
        counting_bytes("Normalizing", x.bytes) as advance,
    ):
        npy.write_header(file, x, dtype)
        # One piece is written while the next is read and normalized.
        last: Any = writer.submit(file.flush)
        for raw in _normalized_pieces(x, norm, axes, dtype):
            last.result()
            last = writer.submit(file.write, raw.data)
            advance(len(raw) // dtype.itemsize * x.dtype.itemsize)
        last.result()
    options.note(*notes)
