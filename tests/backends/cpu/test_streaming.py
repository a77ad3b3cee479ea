"""Which outputs are stored past the caches. The results are the same, so the stores are marked."""

from pathlib import Path

from bnorm.backends.cpu import settings
from support.engines import run_python

MARKED = """
import os
os.environ["BNORM_CACHE"] = "off"
import numpy as np, bnorm
from bnorm.backends.cpu import stages
from bnorm.backends.vector import Pointer
from support.tensors import shifted

stages.STREAM_FROM_BYTES = 0
stream = Pointer.stream
Pointer.stream = lambda pointer, lanes, value: stream(pointer, lanes, value + 1)

for shape, dtype in ((4, 2, 512), "f4"), ((8, 1024), "f4"), ((8, 1024), "f2"):
    x, y = (shifted(np.zeros(shape, dtype), 0) for _ in range(2))
    statistics = np.zeros(shape[1], "f4"), np.ones(shape[1], "f4")
    print(*(bnorm.normalize(x, *statistics, out=out).mean() for out in (y, x)))
"""


def test_aligned_outputs_stream_unless_they_overwrite_the_input():
    planar, interleaved, halves = run_python(MARKED, cwd=Path(__file__).parents[2]).splitlines()
    assert planar == interleaved == "1.0 0.0"
    assert halves == ("1.0 0.0" if settings.target().register_bytes >= 32 else "0.0 0.0")
