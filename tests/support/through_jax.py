"""`bnorm.forward` and `bnorm.backward` on top of `bnorm.jax`, so that the contract can test it."""

from contextlib import contextmanager
from typing import NamedTuple

import jax
import numpy as np
import pytest

import bnorm
import bnorm.jax as bj
from support import engines, promise

KERNELS = engines.SHRUNK
PLAIN = engines.Engine(backend="plain")


class _Saved(NamedTuple):
    pull_back: object
    dtype: object
    is_wide: bool


def _forward(path, x, mean=None, var=None, weight=None, bias=None, *, residual=None, **options):
    given = {"x": x, "mean": mean, "var": var, "weight": weight, "bias": bias, "residual": residual}
    # JAX keeps the arrays themselves for backward, and the running ones are about to be written.
    arrays = {name: np.array(a) for name, a in given.items() if a is not None}
    arrays = {n: a.astype("f4") if a.dtype.kind == "i" else a for n, a in arrays.items()}
    options = {"axis": 1} | options | {"backend": path}

    def function(arrays):
        vectors = map(arrays.get, ("x", "mean", "var", "weight", "bias"))
        return bj.batch_norm(*vectors, residual=arrays.get("residual"), **options)

    # Without a float64 operand, the call has to do without JAX's 64-bit mode.
    is_wide = any(a.dtype == np.float64 for a in arrays.values())
    with jax.enable_x64(is_wide):
        y, pull_back, running = jax.vjp(function, arrays, has_aux=True)
        if options["training"] and mean is not None:
            mean[...], var[...] = running
    return np.array(y), _Saved(pull_back, y.dtype, is_wide)


@contextmanager
def in_place_of_numpy(path):
    """Calls that ask for the reference still get it."""
    own_forward, own_backward, calls = bnorm.forward, bnorm.backward, []

    def forward(*arrays, backend=None, **options):
        if backend == "reference":
            return own_forward(*arrays, backend=backend, **options)
        calls.append(path)
        return _forward(path, *arrays, **options)

    def backward(dy, saved, **options):
        if isinstance(saved, bnorm.Saved):
            return own_backward(dy, saved, **options)
        with jax.enable_x64(saved.is_wide):
            (found,) = saved.pull_back(np.asarray(dy, saved.dtype))
        return bnorm.Gradients(**{name: np.array(gradient) for name, gradient in found.items()})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bnorm, "forward", forward)
        patch.setattr(bnorm, "backward", backward)
        if path == "plain":
            patch.setattr(promise, "FLOAT32_TOLERANCE", 1e-5)
        yield
    assert calls, "no call went through JAX"


@contextmanager
def forced(engine):
    with engines.forced(KERNELS), in_place_of_numpy("plain" if engine == PLAIN else "auto"):
        yield
