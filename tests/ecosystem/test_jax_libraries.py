"""Haiku, Equinox and jax2onnx."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnxruntime
import pytest

import bnorm.jax as bj
from support.jax_checks import assert_close, draw

PAGE = Path(__file__).parents[2] / "docs" / "jax.md"


@pytest.mark.parametrize("library", ["haiku", "equinox"])
def test_the_manuals_example(rng, library):
    (example,) = re.findall(rf"^```py\n(import {library}.*?)^```", PAGE.read_text(), re.S | re.M)
    (x,) = draw(rng, (8, 10, 10, 16))
    exec(example, {"__name__": "__main__", "jax": jax, "jnp": jnp, "bj": bj, "x": x})


@bj.fuse
def model(x):
    y, _ = bj.batch_norm(x, jnp.ones(8), jnp.full(8, 4.0), training=False)
    return jax.nn.relu(y + x)


def test_only_a_trace_for_onnx_is_without_the_primitives(monkeypatch):
    flag = jax.make_user_context(default_value=False)
    plugins = SimpleNamespace(_PLUGIN_JIT_CONTEXT=flag)
    monkeypatch.setitem(sys.modules, "jax2onnx.plugins.plugin_system", plugins)
    for is_exporting in (False, True, False):
        with flag(is_exporting):
            text = str(jax.make_jaxpr(model)(np.ones((4, 8), np.float32)))
        assert ("bnorm_forward" in text) != is_exporting


def test_export_to_onnx_with_a_fixed_batch(rng):
    (x,) = draw(rng, (4, 8))
    expected = model(x)
    session = onnxruntime.InferenceSession(jax2onnx.to_onnx(model, [x.shape]).SerializeToString())
    assert_close(session.run(None, {session.get_inputs()[0].name: np.asarray(x)}), [expected])
