"""How far a contender's results are from the float64 reference."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from bnorm.arrays.backward import backward
from bnorm.arrays.forward import forward
from bnorm.bench.cases import Data
from bnorm.bench.contenders import EPS, Entry
from bnorm.core.dtypes import FLOAT64, Array

# Channels are independent, so the reference takes only as many as hold about this many values,
# spread from the first to the last.
CHECKED_VALUES = 1 << 20

# Of `Check.error`, for a result that is as good as promised.
LIMITS = {"float64": 1e-11, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


@contextmanager
def noting_failure(peer: str, failures: dict[str, str]) -> Iterator[None]:
    """A peer may fail in any way. The run goes on without it, and the report says how it failed."""
    try:
        yield
    except Exception as error:
        failures[peer] = f"{type(error).__name__}: {error}".splitlines()[0]


class Check:
    def __init__(self, d: Data, task: str, activation: str = "relu") -> None:
        self._task, self._floor = task, {"relu": 0, "none": -math.inf}[activation]
        total = d.x.shape[1]
        wanted = min(max(CHECKED_VALUES * total // d.x.size, 3), total)
        self._channels = np.unique(np.linspace(0, total - 1, wanted).round().astype(int))
        x, self._dy, *vectors = (self._take(array) for array in d)
        self._z, self._saved = forward(
            x, *vectors, training=task != "inference", eps=EPS, backend="reference"
        )

    def _take(self, array: Array) -> Array:
        taken = array[:, self._channels] if array.ndim > 1 else array[self._channels]
        return taken.astype(FLOAT64)

    def error(self, entry: Entry) -> float:
        """The largest error of any result, relative to that result's largest value."""
        results = [self._take(entry.as_array(result)) for result in entry.call()]
        expected = [np.maximum(self._z, self._floor)]
        if self._task == "step":
            # Within rounding of the kink either side is right, so the contender's own is taken.
            grads = backward(np.where(results[0] > self._floor, self._dy, 0), self._saved)
            expected += [g for g in (grads.x, grads.weight, grads.bias) if g is not None]
        errors = [
            np.abs(result - exact).max() / np.abs(exact).max()
            for result, exact in zip(results, expected, strict=True)
        ]
        return float(np.nan_to_num(errors, nan=math.inf).max().clip(max=1e300))
