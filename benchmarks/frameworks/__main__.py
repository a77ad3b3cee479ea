"""Prints the page of results for JAX, Flax and Keras, or some of its parts."""

import argparse
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any
from unittest import mock

from benchmarks import processes
from benchmarks.frameworks import flax_steps, keras_steps
from benchmarks.pages import Row, figure, print_parts
from bnorm.backends.cpu import settings
from bnorm.bench.runner import ALLOCATORS
from bnorm.utilities import system


def _layers(train: bool, rounds: int) -> Iterator[Row]:
    ratios = "Speed-up (x)", "With the default allocator (x)"
    yield "Shape", "Size (MB)", "Flax (ms)", "bnorm (ms)", *ratios
    shapes, measured, large = flax_steps.SMALL + flax_steps.LARGE, [], []
    for allocator in ("reused", "default"):
        with (
            mock.patch.dict(os.environ, ALLOCATORS[allocator]),
            multiprocessing.get_context("spawn").Pool(1) as process,
        ):
            measured.append(process.starmap(flax_steps.layer, [(s, train, rounds) for s in shapes]))
    for shape, (*seconds, ratio), (*_, by_default) in zip(shapes, *measured, strict=True):
        large += [(ratio, by_default)] * (shape in flax_steps.LARGE)
        times = (figure(s * 1e3) for s in seconds)
        yield shape, figure(math.prod(shape) * 4e-6), *times, f"{ratio:.2f}", f"{by_default:.2f}"
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*large, strict=True))
    yield "Geometric mean from 4 MB", "", "", "", *means


def step(rounds: int) -> Iterator[Row]:
    """Norm and ReLU under `jit`, forward and backward"""
    return _layers(True, rounds)


def inference(rounds: int) -> Iterator[Row]:
    """Norm and ReLU under `jit`, with running statistics"""
    return _layers(False, rounds)


def _models(cases: Iterable[Any], make: Callable[..., Any], rounds: int) -> Iterator[Row]:
    yield "Model", "Their norms (ms)", "bnorm (ms)", "Speed-up (x)", "Its quartiles"
    for case in cases:
        sides = [partial(make, case, is_ours) for is_ours in (False, True)]
        theirs, ours = processes.compare(sides, rounds)
        low, middle, high = ours.ratios
        times = (f"{side.seconds * 1e3:.0f}" for side in (theirs, ours))
        yield case, *times, f"{middle:.2f}", f"{low:.2f} to {high:.2f}"


def flax(rounds: int) -> Iterator[Row]:
    """Training steps of Flax networks"""
    return _models(flax_steps.NETWORKS, flax_steps.network_step, rounds)


def keras(rounds: int) -> Iterator[Row]:
    """Training steps of Keras networks"""
    return _models(keras_steps.APPLICATIONS, keras_steps.step, rounds)


def copies(rounds: int) -> Iterator[Row]:
    """What XLA makes of a training step"""
    yield "Model", "Norms", "Copies and transposes of 4-D tensors", "Temporary memory (MB)"
    network = flax_steps.NETWORKS[-1]
    for is_ours, name in enumerate(("Flax's", "bnorm's")):
        moves, scratch = flax_steps.compiled_facts(network, bool(is_ours))
        yield network, name, moves, f"{scratch * 1e-6:.0f}"


def errors(rounds: int) -> Iterator[Row]:
    """The largest error of the output, on unit noise around an offset"""
    yield "Offset", "Flax", "bnorm"
    for offset in (0, 1e2, 1e4, 1e6):
        yield f"{offset:g}", *(f"{error:.2g}" for error in flax_steps.offset_errors(offset))


PARTS = {part.__name__: part for part in (step, inference, flax, keras, copies, errors)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frameworks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=11)
    given = parser.parse_args()
    print("# Results with JAX, Flax and Keras\n")
    print(f"Written by `make bench-frameworks`, with `--rounds {given.rounds}`;")
    print("see the [method](benchmarks.md#jax-flax-and-keras).")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("jax", "flax", "keras", "torch"))
    machine = f"{system.processor()}, {settings.target().name}, {settings.threads} threads"
    print(f"{machine}, {libraries}, float32.")
    print_parts(map(PARTS.__getitem__, given.only), given.rounds)


if __name__ == "__main__":
    main()
