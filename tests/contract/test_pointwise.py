"""The five promises for a pointwise convolution between two norms, against the reference."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import bnorm
from bnorm.backends.cpu import kernels
from support import engines
from support.chain_promise import check_bounds, check_guard_pages, layer, step
from support.promise import assert_within, wide
from support.tensors import BFLOAT16, DTYPES, channels_last, same_bits

# x's shape, and the number of outputs.
GEOMETRIES = [
    ((2, 16, 9, 11), 16),
    ((3, 19, 7, 7), 67),
    ((2, 150, 5, 3), 40),
    ((37, 33), 7),
    ((1, 3, 301), 130),
    ((5, 24, 1, 1), 1),
    ((2, 1, 3, 2, 3), 50),
    ((3, 290, 2), 200),
]
LAYOUTS = {"first": np.ascontiguousarray, "last": channels_last}
POINTWISE = {"kind": "pointwise"}


def draw(rng, geometry, dtype=np.float32, arrange=np.ascontiguousarray):
    shape, outputs = geometry
    x = arrange(rng.normal(1, 2, shape).astype(dtype))
    return x, rng.normal(size=(outputs, shape[1])).astype(dtype), rng.normal(size=outputs)


def two_norms(rng, kernel, **settings):
    outputs, inputs = kernel.shape
    return {
        "before": layer(rng, inputs, "relu6", **settings),
        "after": layer(rng, outputs, "relu6", **settings),
    }


@pytest.mark.parametrize("geometry", GEOMETRIES[1::2], ids=str)
def test_the_reference_agrees_with_pytorch(rng, geometry):
    x, kernel, bias = draw(rng, geometry, np.float64)
    before, after = two_norms(rng, kernel, dtype=np.float64).values()
    given = {"dx": x, "dkernel": kernel, "dkernel_bias": bias}
    given |= {"before dweight": before.weight, "before dbias": before.bias}
    given |= {"after dweight": after.weight, "after dbias": after.bias}
    leaves = {name: torch.tensor(array, requires_grad=True) for name, array in given.items()}
    results, dy = step(
        x, kernel, bias, before=before, after=after, backend="reference", **POINTWISE
    )

    t, weight, shift, *vectors = leaves.values()
    t = F.relu6(F.batch_norm(t, None, None, *vectors[:2], True))
    t = F.linear(t.movedim(1, -1), weight, shift).movedim(-1, 1)
    y = F.relu6(F.batch_norm(t, None, None, *vectors[2:], True))
    y.backward(torch.tensor(dy))
    for name, expected in {"y": y.detach(), **{n: t.grad for n, t in leaves.items()}}.items():
        np.testing.assert_allclose(results[name], expected, 1e-9, 1e-9, err_msg=name)


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_every_geometry_is_within_the_bound(engine, rng, arrange):
    for geometry in GEOMETRIES:
        x, kernel, bias = draw(rng, geometry, arrange=arrange)
        check_bounds(x, kernel, bias, layer(rng, x.shape[1], "relu6"), "relu6", **POINTWISE)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", ["none", "training", "eval", "online"])
def test_every_dtype_and_mode(shrunk, rng, dtype, mode):
    for geometry, arrange in zip(GEOMETRIES[1:3], LAYOUTS.values(), strict=True):
        x, kernel, bias = draw(rng, geometry, dtype, arrange)
        wide_type = np.float64 if dtype == np.float64 else np.float32
        before = layer(rng, x.shape[1], "relu6", mode != "eval", wide_type, online=mode == "online")
        norm = (None, None) if mode == "none" else (before, "relu6")
        check_bounds(x, kernel, bias, *norm, **POINTWISE)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, BFLOAT16])
@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (1e4, 1e-2), (1e-20, 1e-22), (0, 1e25)])
def test_the_second_norm_is_that_of_the_stored_product(shrunk, rng, dtype, mean, spread):
    """The first position is an outlier, and so the worst of pivots."""
    x, kernel, _ = draw(rng, ((3, 20, 15, 13), 35), dtype, channels_last)
    x[0, :, 0, 0] *= 30
    kernel, bias = (wide(kernel) * spread).astype(dtype), np.full(35, mean, np.float64)
    after = layer(rng, 35, dtype=np.float64, eps=0.0, momentum=1.0)
    alone = copy.deepcopy(after)
    alone.backend = "reference"
    y, _ = bnorm.pointwise(x, kernel, bias, after=after)
    exact = alone(wide(bnorm.pointwise(x, kernel, bias)[0]))
    tol = 1e-12 if dtype == np.float64 else 2e-6
    assert_within(
        "y", y, exact, tol * (2 * np.abs(exact) + 2 * np.abs([after.weight, after.bias]).max())
    )
    np.testing.assert_allclose(after.running_var, alone.running_var, 1e-10)


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("training", [True, False])
def test_both_norms_and_their_gradients(shrunk, rng, arrange, training):
    for geometry in GEOMETRIES:
        x, kernel, bias = draw(rng, geometry, np.float64, arrange)
        norms = two_norms(rng, kernel, dtype=np.float64, training=training)
        found, exact = (
            step(x, kernel, bias, **copy.deepcopy(norms), backend=backend, **POINTWISE)[0]
            for backend in ("cpu", "reference")
        )
        for name in exact:
            np.testing.assert_allclose(found[name], exact[name], 1e-9, 1e-9, err_msg=name)
        y, saved = bnorm.pointwise(x, kernel, bias, **norms, for_backward=False)
        assert saved is None
        np.testing.assert_allclose(y, exact["y"], 1e-9, 1e-9)


def test_long_sums_do_not_drift():
    x, tenth = np.full((2, 16, 700, 700), 0.1, np.float32), float(np.float32(0.1))
    results, _ = step(x, np.ones((16, 16), np.float32), np.zeros(16), x, **POINTWISE)
    np.testing.assert_allclose(results["dkernel"], 2 * 700**2 * tenth**2, 1e-5)
    y, _ = bnorm.pointwise(np.full((3, 4096), 0.1, np.float32), np.ones((5, 4096), np.float32))
    np.testing.assert_allclose(y, 4096 * tenth, 1e-5)


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_every_operand_ends_at_a_guard_page(engine, rng, arrange, monkeypatch):
    for geometry in GEOMETRIES:
        x, kernel, bias = draw(rng, geometry, arrange=arrange)
        check_guard_pages(monkeypatch, x, kernel, bias, two_norms(rng, kernel), **POINTWISE)


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_the_bits_do_not_depend_on_the_threads(shrunk, rng, arrange):
    for geometry in GEOMETRIES:
        x, kernel, bias = draw(rng, geometry, arrange=arrange)
        norms, found = two_norms(rng, kernel), []
        for threads in (1, 2, 5):
            bnorm.set_num_threads(threads)
            found.append(step(x, kernel, bias, **copy.deepcopy(norms), **POINTWISE)[0])
        assert all(same_bits(other[n], found[0][n]) for other in found[1:] for n in other)


@pytest.mark.parametrize("outputs", [5, 64, 65, 112, 700])
def test_a_few_rows_get_the_bits_that_they_have_among_many(rng, outputs):
    x, kernel, bias = draw(rng, ((300, 275), outputs))
    whole, _ = bnorm.pointwise(x, kernel, bias)
    for rows in (1, 13, 96):
        assert same_bits(bnorm.pointwise(x[:rows], kernel, bias)[0], whole[:rows])


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_nan_reaches_only_what_is_computed_from_it(shrunk, rng, arrange):
    for geometry in GEOMETRIES:
        x, kernel, bias = draw(rng, geometry, arrange=arrange)
        x[(-1,) * x.ndim] = kernel[-1, -1] = np.nan
        found, exact = (
            step(x, kernel, bias, backend=backend, **POINTWISE)[0]
            for backend in ("cpu", "reference")
        )
        for name in exact:
            assert (np.isnan(found[name]) == np.isnan(exact[name])).all(), name


def test_sizes_enter_no_kernel(rng, monkeypatch):
    used, compile_kernel = [], kernels.Kernel.compile
    monkeypatch.setattr(
        kernels.Kernel, "compile", lambda k, t: used.append(k) or compile_kernel(k, t)
    )
    engines.forget_plans()
    for number, geometry in enumerate(GEOMETRIES):
        known = set(used)
        for arrange in LAYOUTS.values():
            step(*draw(rng, geometry, arrange=arrange), **POINTWISE)
        assert number == 0 or set(used) == known
    assert used


def test_another_axis_and_pytorchs_shape_of_kernel(rng):
    x, kernel, bias = draw(rng, GEOMETRIES[6])
    expected, _ = bnorm.pointwise(x, kernel, bias)
    y, saved = bnorm.pointwise(np.moveaxis(x, 1, -1), kernel[..., None, None, None], bias, axis=-1)
    assert same_bits(np.moveaxis(y, -1, 1), expected)
    assert bnorm.pointwise_backward(y, saved).kernel.shape == (50, 1, 1, 1, 1)
    with pytest.raises(TypeError, match=r"must come from bnorm\.depthwise"):
        bnorm.depthwise_backward(y, saved)


REFUSALS = {
    "at least 2 axes": {"x": np.ones(8)},
    r"kernel has shape \(8, 5\)": {"kernel": np.ones((8, 5))},
    r"kernel has shape \(5, 8, 3, 3\)": {"kernel": np.ones((5, 8, 3, 3))},
    "bias has shape": {"bias": np.ones(8)},
    "after.weight has shape": {"after": bnorm.BatchNorm(8)},
    "before has ghost": {"before": bnorm.BatchNorm(8, ghost=2)},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_named_and_changes_nothing(rng, message):
    given = {"x": rng.normal(size=(4, 8, 5, 5)), "kernel": np.ones((5, 8))}
    given |= two_norms(rng, given["kernel"]) | REFUSALS[message]
    stored = pickle.dumps(given)
    with pytest.raises((ValueError, TypeError), match=message):
        bnorm.pointwise(**given)
    assert pickle.dumps(given) == stored
