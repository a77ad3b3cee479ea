"""Calls with ever new shapes and constants from several threads, while memory is watched.

    python -m support.soak CALLS

Every call is made twice, and has to give the same bits. The first half fills the caches.
"""

import ctypes
import itertools
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import bnorm
from bnorm import activations
from support.tensors import BFLOAT16, channels_last, same_bits

THREADS = 4
CALLS_PER_DRAW = 4
STAGES = 10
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


def _draw(rng, noise):
    samples, channels, plane = rng.integers(2, 40, 3) * [1, 1, 20 if rng.random() < 0.05 else 1]
    x = noise[rng.integers(len(noise))][: samples * channels * plane].reshape(samples, channels, -1)
    x = channels_last(x) if rng.random() < 0.5 else x
    c = rng.random()
    choices = [*activations.NAMES, None, activations.leaky_relu(c), lambda v: v * v * c]
    activation = choices[rng.integers(len(choices))]

    def step():
        y, saved = bnorm.forward(x, training=True, activation=activation)
        return y, bnorm.backward(x, saved).x

    assert all(map(same_bits, step(), step())), (x.shape, x.strides, activation)


def run(calls):
    """The memory after each stage."""
    values = np.random.default_rng(0).normal(size=40**3 * 20)
    noise, seeds = [values.astype(dtype) for dtype in (np.float32, BFLOAT16)], itertools.count()

    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(-(-calls // (STAGES * THREADS * CALLS_PER_DRAW))):
            _draw(rng, noise)

    with ThreadPoolExecutor(THREADS) as threads:
        for _ in range(STAGES):
            list(threads.map(work, itertools.islice(seeds, THREADS)))
            yield _memory()


if __name__ == "__main__":
    # malloc_trim cannot shorten the arenas that threads would otherwise get.
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    stages = list(run(int(sys.argv[1])))
    for name, growth in MOST_GROWTH.items():
        sizes = [stage[name] for stage in stages]
        print(f"{name}, in thousands:", *(size // 1000 for size in sizes))
        assert sizes[-1] <= growth * max(sizes[: STAGES // 2]), name
