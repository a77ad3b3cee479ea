"""The five promises for `ghost`, `renorm` and `on_single`."""

import numpy as np
import pytest

import bnorm
from contract.test_exact import LAYOUTS, normal
from support import engines, promise
from support.tensors import BFLOAT16, channels_last, guarded, poisoned

LIMITS = 1.5, 2.0
BOTH = {"ghost": 3, "renorm": LIMITS}
FAMILIES = {
    "planes": lambda draw: draw(11, 5, 300),
    "channels last": lambda draw: channels_last(draw(11, 20, 6, 7)),
    "short planes": lambda draw: draw(11, 9, 3),
}


def trained(x, dy, mean, var, *affine, **options):
    """All that a step writes."""
    mean, var = mean.copy(), var.copy()
    y, saved = bnorm.forward(x, mean, var, *affine, training=True, **options)
    grads = bnorm.backward(dy, saved)
    return y, grads.x, mean, var, grads.weight, grads.bias


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16, np.float64])
@pytest.mark.on_triton("compiled")
def test_ghost_in_every_layout(cpu, rng, dtype):
    for make in LAYOUTS.values():
        x = make(normal(rng, dtype, 3))
        ghost = len(x) // 3 + 1 if x.ndim == 2 else 1 + (len(x) > 4)
        promise.check(x, *promise.operands(rng, x), training=True, activation="relu", ghost=ghost)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("ghost", [1, 3, 4, 6, 11, 12])
def test_runs_far_apart_between_guard_pages(cpu, rng, family, ghost):
    x = FAMILIES[family](normal(rng, np.float32))
    x += 1e4 * promise.runs_of(len(x), ghost).reshape(-1, *[1] * (x.ndim - 1))
    dy, *vectors = map(guarded, promise.operands(rng, x))
    out = guarded(poisoned(x.shape, x.dtype))
    _, saved, _ = promise.check(guarded(x), dy, *vectors, training=True, ghost=ghost, out=out)
    assert saved.mean.shape == (max(11 // ghost, 1), x.shape[1])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{"ghost": 3}, {"renorm": LIMITS}, BOTH], ids=str)
def test_with_a_mask_and_a_residual(cpu, rng, family, options):
    x, residual = (FAMILIES[family](normal(rng, np.float32, mean)) for mean in (1, 0))
    mask = rng.random((len(x), 1, *x.shape[2:])) < 0.7
    # One run is empty, and one has a single value, and so no unbiased variance.
    mask[:6] = False
    mask[4].flat[0] = True
    x[~np.broadcast_to(mask, x.shape)] = np.nan
    options = options | {"activation": "silu", "residual": residual, "mask": mask}
    promise.check(x, *promise.operands(rng, x), training=True, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_renorm_inside_and_at_its_limits(cpu, rng, dtype):
    for make in FAMILIES.values():
        x = make(normal(rng, dtype, 1e4))
        for limits in (LIMITS, (1, 0), (np.inf, np.inf)):
            dy, mean, var, *affine = promise.operands(rng, x, dtype=dtype)
            options = {"training": True, "activation": "relu", "renorm": limits}
            promise.check(x, dy, 2 * mean + 1e4, var**3, *affine, **options)


def test_the_definitions(backend, rng):
    x = rng.normal(2, 3, (11, 4, 5))
    runs = x[:3], x[3:6], x[6:]
    mean, var = np.zeros(4), np.ones(4)
    y, _ = bnorm.forward(x, mean, var, training=True, momentum=1, eps=0, ghost=3, backend=backend)
    alone = [(r - r.mean((0, 2), keepdims=True)) / r.std((0, 2), keepdims=True) for r in runs]
    np.testing.assert_allclose(y, np.concatenate(alone), atol=1e-12)
    np.testing.assert_allclose(mean, np.mean([r.mean((0, 2)) for r in runs], 0))
    np.testing.assert_allclose(var, np.mean([r.var((0, 2), ddof=1) for r in runs], 0))

    as_in_inference = bnorm.normalize(x, mean, var, backend=backend)
    free = np.inf, np.inf
    y, _ = bnorm.forward(x, mean, var, training=True, renorm=free, backend=backend)
    np.testing.assert_allclose(y, as_in_inference, atol=1e-12)


def test_the_same_bits_on_any_number_of_threads(rng):
    for make in FAMILIES.values():
        x = make(normal(rng, np.float32, 3))
        operands, results = promise.operands(rng, x), []
        for threads in (1, 2, 5):
            with engines.forced(engines.SHRUNK._replace(threads=threads)):
                results.append([a.tobytes() for a in trained(x, *operands, **BOTH)])
        assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("family", FAMILIES)
def test_nan_stays_in_its_run_and_channel(cpu, rng, family):
    x = FAMILIES[family](normal(rng, np.float32))
    operands = promise.operands(rng, x)
    clean = trained(x, *operands, **BOTH, skip_nonfinite=False)
    x[3, 2] = np.nan
    y, dx, *vectors = trained(x, *operands, **BOTH, skip_nonfinite=False)
    for got, expected in ((y, clean[0]), (dx, clean[1])):
        assert np.isnan(got[3:6, 2]).all()
        got[3:6, 2] = expected[3:6, 2]
        np.testing.assert_array_equal(got, expected)
    for got, expected in zip(vectors, clean[2:], strict=True):
        np.testing.assert_array_equal(np.delete(got, 2), np.delete(expected, 2))
    assert np.isnan(vectors[0][2])
    assert trained(x, *operands, **BOTH, skip_nonfinite=True)[2][2] == operands[1][2]


def test_gradients_are_added_and_scaled_once(cpu, rng):
    x = FAMILIES["planes"](normal(rng, np.float32))
    dy, *vectors = promise.operands(rng, x)
    _, saved = bnorm.forward(x, *vectors, training=True, **BOTH)
    once, out = bnorm.backward(dy, saved), {"weight": np.ones(5), "bias": np.ones(5)}
    bnorm.backward(dy, saved, wrt=[*out], out=out, accumulate=[*out], param_grad_scale=2)
    np.testing.assert_allclose([*out.values()], [2 * once.weight + 1, 2 * once.bias + 1], 1e-5)


@pytest.mark.parametrize("shape", [(0, 3, 4), (9, 3, 0)])
def test_an_empty_batch_changes_nothing(cpu, rng, shape):
    x = np.zeros(shape, np.float32)
    operands = promise.operands(rng, x)
    _, _, mean, var, dweight, _ = trained(x, *operands, **BOTH)
    np.testing.assert_array_equal([mean, var, dweight], [*operands[1:3], np.zeros(3)])


def test_new_limits_and_run_lengths_compile_nothing(rng):
    x = FAMILIES["planes"](normal(rng, np.float32))
    operands = promise.operands(rng, x)
    first = engines.kernels_of(lambda: trained(x, *operands, **BOTH))
    assert engines.kernels_of(lambda: trained(x, *operands, ghost=2, renorm=[3, 5])) == first


def test_with_given_statistics_each_is_ignored(rng):
    x = rng.normal(size=(8, 3))
    _, *vectors = promise.operands(rng, x)
    y, _ = bnorm.forward(x, *vectors, training=False, on_single="running", **BOTH)
    np.testing.assert_array_equal(y, bnorm.normalize(x, *vectors))


@pytest.mark.parametrize("options", [{}, BOTH], ids=str)
def test_one_value_takes_the_running_statistics_and_changes_nothing(cpu, rng, options):
    layer = bnorm.BatchNorm(5, activation="relu", momentum=None, on_single="running", **options)
    for samples in (7, 1, 6, 1):
        x, before = rng.normal(size=(samples, 5)).astype(np.float32), layer.state_dict()
        y, saved = layer.forward(x)
        if samples == 1:
            np.testing.assert_equal(layer.state_dict(), before)
            expected, given = layer.eval().forward(x)
            np.testing.assert_array_equal(y, expected)
            np.testing.assert_array_equal(layer.backward(x, saved).x, layer.backward(x, given).x)
            layer.train()
    assert layer.num_batches_tracked == 2


@pytest.mark.parametrize(
    ("shape", "tracks", "options", "message"),
    [
        ((1, 3), True, {}, "on_single='running'"),
        ((4, 3), True, {"ghost": 1}, "ghost=1 leaves one value"),
        ((4, 3), True, {"ghost": 1, "on_single": "running"}, "ghost=1 leaves one value"),
        ((3, 4), True, {"ghost": 2, "axis": 0}, "ghost .* axis 0"),
        ((4, 3), True, {"ghost": 0}, "ghost is 0"),
        ((4, 3), True, {"ghost": 2, "online": True}, "ghost cannot go with online"),
        ((4, 3), True, {"renorm": LIMITS, "online": True}, "renorm cannot go with online"),
        ((4, 3), True, {"renorm": (0.5, 1)}, "r_max is 0.5"),
        ((4, 3), True, {"renorm": (2, np.nan)}, "d_max is nan"),
        ((4, 3), False, {"renorm": LIMITS}, "no running statistics, but renorm"),
        ((1, 3), False, {"on_single": "running"}, "no running statistics, but on_single"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(shape, tracks, options, message):
    running = (np.zeros(3), np.zeros(3)) if tracks else ()
    with pytest.raises(ValueError, match=message):
        bnorm.forward(np.ones(shape), *running, training=True, **options)
    assert not np.any(running)
