"""Calls from several threads and processes, in which no shape repeats, while memory is watched.

    python -m support.soak CALLS [PROCESSES]

Each process makes all the calls. They share a kernel cache that is far too small, and so they
remove entries under each other's hands. Every call has to give the same bits twice, and in
every process. The first half of the calls fills the caches in memory.
"""

import ctypes
import itertools
import math
import mmap
import os
import sys
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import bnorm
from bnorm import activations
from bnorm.backends.vector import disk_cache
from support.tensors import BFLOAT16, channels_last, same_bits

THREADS = 4
CALLS_PER_DRAW = 4
STAGES = 10
LONG_PLANE = 400
SMALL_CACHE_BYTES = 256 << 10
MOST_GROWTH = {"heap in use": 1.05, "Python's blocks": 1.05, "resident": 1.03}
_M_ARENA_MAX = -8


class _Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ["a", "b", "c", "d", "mapped", "e", "f", "in_use", "g", "h"]
    ]


def _memory():
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # Or glibc would keep up to 25 MB that is free.
    info = libc.mallinfo2
    info.restype = _Heap
    heap, pages = info(), int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "heap in use": heap.in_use + heap.mapped,
        "Python's blocks": sys.getallocatedblocks(),
        "resident": pages * mmap.PAGESIZE,
    }


def _shapes(count):
    """That many different ones, in a random order. A twentieth have long planes."""
    rng, side = np.random.default_rng(0), math.ceil(count ** (1 / 3))
    shapes = np.stack(np.unravel_index(rng.permutation(side**3)[:count], (side,) * 3), 1) + 2
    shapes[:, 2] += LONG_PLANE * (rng.random(count) < 0.05)
    return shapes


def _draw(rng, shape, noise):
    """Returns a checksum of the results."""
    x = noise[rng.integers(len(noise))][: shape.prod()].reshape(shape)
    x = channels_last(x) if rng.random() < 0.5 else x
    c = rng.random()
    choices = [*activations.NAMES, None, activations.leaky_relu(c), lambda v: v * v * c]
    options = {"activation": choices[rng.integers(len(choices))]}
    if rng.random() < 0.1:
        options = {"activation": "relu", "ghost": int(rng.integers(1, 9))}

    def norm():
        y, saved = bnorm.forward(x, training=True, **options)
        return y, bnorm.backward(x, saved).x

    def chain():
        before = bnorm.BatchNorm(x.shape[1], activation="relu")
        y, saved = bnorm.depthwise(x, np.full((x.shape[1], 3), c), padding="same", before=before)
        return y, bnorm.depthwise_backward(x, saved).x

    step = chain if rng.random() < 0.1 else norm
    results = step()
    assert all(map(same_bits, results, step())), (x.shape, x.strides, options)
    return sum(zlib.crc32(result.ravel("K").view(np.uint8)) for result in results)


def run(calls):
    """The memory and a checksum after each stage."""
    shapes = _shapes(-(-calls // CALLS_PER_DRAW))
    values = np.random.default_rng(0).normal(size=shapes.prod(1).max())
    noise = [values.astype(dtype) for dtype in (np.float32, BFLOAT16)]
    parts = enumerate(np.array_split(shapes, STAGES * THREADS))

    def work(part):
        rng = np.random.default_rng(part[0])
        return sum(_draw(rng, shape, noise) for shape in part[1])

    with ThreadPoolExecutor(THREADS) as threads:
        for _ in range(STAGES):
            checksum = sum(threads.map(work, itertools.islice(parts, THREADS)))
            yield _memory() | {"checksum": checksum}


def _in_a_process(calls):
    # malloc_trim cannot shorten the arenas that threads would otherwise get.
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    disk_cache.MAX_BYTES, disk_cache.WRITES_BETWEEN_TRIMS = SMALL_CACHE_BYTES, 2
    return list(run(calls))


if __name__ == "__main__":
    calls, processes = map(int, [*sys.argv[1:], 1][:2])
    with TemporaryDirectory() as folder, ProcessPoolExecutor(processes) as pool:
        os.environ[disk_cache.VARIABLE] = folder
        runs = list(pool.map(_in_a_process, [calls] * processes))
    assert len({tuple(stage["checksum"] for stage in stages) for stages in runs}) == 1
    for stages, (name, growth) in itertools.product(runs, MOST_GROWTH.items()):
        sizes = [stage[name] for stage in stages]
        print(f"{name}, in thousands:", *(size // 1000 for size in sizes))
        assert sizes[-1] <= growth * max(sizes[: STAGES // 2]), name
