"""The five promises for a depthwise convolution between two norms, against the reference."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import bnorm
from bnorm.arrays import regions
from bnorm.backends.cpu import kernels
from support import promise
from support.chain_promise import check_bounds, check_guard_pages, layer, step
from support.promise import assert_within, wide
from support.tensors import BFLOAT16, DTYPES, channels_last, padded, same_bits

# x's shape, the kernel's taps, and the other arguments.
GEOMETRIES = [
    ((2, 16, 9, 11), (3, 3), {"padding": 1}),
    ((3, 19, 14, 14), (3, 3), {"padding": "same", "stride": 2}),
    ((2, 40, 7, 7), (5, 5), {"padding": 2}),
    ((2, 17, 13, 6), (5, 5), {"padding": [(1, 2), (2, 1)], "stride": 2}),
    ((1, 83, 10, 23), (7, 7), {"padding": 3}),
    ((2, 16, 12, 12), (3, 3), {"padding": 2, "dilation": 2}),
    ((2, 16, 17, 9), (3, 2), {"padding": (4, 0), "dilation": (2, 3), "stride": (2, 3)}),
    ((2, 16, 5, 4), (1, 1), {"stride": 2}),
    ((4, 20, 1, 1), (3, 3), {"padding": 1}),
    ((2, 16, 40, 37), (3, 3), {}),
    ((2, 18, 150), (31,), {"padding": 15}),
    ((3, 16, 70), (9,), {"padding": [(16, 0)], "dilation": 2, "stride": 2}),
]
NARROW_GEOMETRIES = [((2, c, 6, 9), (3, 3), {"padding": 1}) for c in (1, 3, 5, 9)]
LAYOUTS = {"first": np.ascontiguousarray, "last": channels_last}


def draw(rng, geometry, dtype=np.float32, arrange=np.ascontiguousarray):
    shape, taps, options = geometry
    x = arrange(rng.normal(1, 2, shape).astype(dtype))
    return x, rng.normal(size=(shape[1], *taps)).astype(dtype), rng.normal(size=shape[1]), options


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_the_reference_agrees_with_pytorch(rng, geometry):
    x, kernel, bias, options = draw(rng, geometry, np.float64)
    before, after = (layer(rng, len(kernel), "silu", dtype=np.float64) for _ in range(2))
    given = {"dx": x, "dkernel": kernel, "dkernel_bias": bias}
    given |= {"before dweight": before.weight, "before dbias": before.bias}
    given |= {"after dweight": after.weight, "after dbias": after.bias}
    leaves = {name: torch.tensor(array, requires_grad=True) for name, array in given.items()}
    results, dy = step(x, kernel, bias, before=before, after=after, backend="reference", **options)

    t, weight, shift, *vectors = leaves.values()
    zeros = options.get("padding", 0)
    zeros = [(0, 1), (0, 1)] if zeros == "same" else zeros
    entries = [zeros] * (x.ndim - 2) if isinstance(zeros, int) else zeros
    widths = [int(side) for entry in reversed(entries) for side in np.broadcast_to(entry, 2)]
    t = F.pad(F.silu(F.batch_norm(t, None, None, *vectors[:2], True)), widths)
    moves = options.get("stride", 1), 0, options.get("dilation", 1), len(kernel)
    t = (F.conv1d if x.ndim == 3 else F.conv2d)(t, weight.unsqueeze(1), shift, *moves)
    y = F.silu(F.batch_norm(t, None, None, *vectors[2:], True))
    y.backward(torch.tensor(dy))
    for name, expected in {"y": y.detach(), **{n: t.grad for n, t in leaves.items()}}.items():
        np.testing.assert_allclose(results[name], expected, 1e-9, 1e-9, err_msg=name)


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_every_geometry_is_within_the_bound(engine, rng, arrange):
    for geometry in GEOMETRIES:
        x, kernel, bias, options = draw(rng, geometry, arrange=arrange)
        check_bounds(x, kernel, bias, layer(rng, len(kernel), "relu6"), "relu6", **options)


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_fewer_channels_than_a_vector_holds(shrunk, rng, arrange):
    for geometry in NARROW_GEOMETRIES:
        x, kernel, bias, options = draw(rng, geometry, arrange=arrange)
        check_bounds(x, kernel, bias, layer(rng, len(kernel), "relu6"), "relu6", **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", ["none", "training", "eval", "online"])
def test_every_dtype_and_mode(shrunk, rng, dtype, mode):
    for geometry, arrange in zip(GEOMETRIES[1::9], LAYOUTS.values(), strict=True):
        x, kernel, bias, options = draw(rng, geometry, dtype, arrange)
        wide_type = np.float64 if dtype == np.float64 else np.float32
        before = layer(
            rng, len(kernel), "relu6", mode != "eval", wide_type, online=mode == "online"
        )
        norm = (None, None) if mode == "none" else (before, "relu6")
        check_bounds(x, kernel, bias, *norm, **options)


@pytest.mark.parametrize("name", promise.SHAPES)
def test_every_activation(shrunk, rng, name):
    x, kernel, bias, options = draw(rng, GEOMETRIES[1], arrange=channels_last)
    check_bounds(x, kernel, bias, layer(rng, len(kernel), name), name, **options)


@pytest.mark.parametrize(("mean", "spread"), [(1e4, 1e-2), (-3e6, 10), (1e-20, 1e-22), (0, 1e15)])
def test_data_far_from_zero(shrunk, rng, mean, spread):
    _, kernel, bias, options = draw(rng, GEOMETRIES[9])
    x = rng.normal(mean, spread, GEOMETRIES[9][0]).astype(np.float32)
    check_bounds(x, kernel, bias, layer(rng, 16, "relu6", eps=0.0), "relu6", **options)


def test_a_long_sum_for_the_kernel_does_not_drift(rng):
    x = np.full((2, 16, 700, 700), 0.1, np.float32)
    results, _ = step(x, np.ones((16, 3, 3), np.float32), np.zeros(16), x[..., 2:, 2:])
    exact = 2 * 698**2 * float(x.flat[0]) ** 2
    np.testing.assert_allclose(results["dkernel"], exact, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_inference_takes_the_second_norm_into_the_same_pass(
    shrunk, rng, arrange, dtype, monkeypatch
):
    x, kernel, bias, options = draw(rng, GEOMETRIES[3], dtype, arrange)
    norms = {"before": layer(rng, 17, "relu6", False), "after": layer(rng, 17, "silu", False)}
    exact, _ = bnorm.depthwise(wide(x), kernel, bias, **norms, **options, backend="reference")
    monkeypatch.setattr(bnorm.BatchNorm, "forward", None)
    for backend in ("cpu", "reference"):
        y, saved = bnorm.depthwise(
            x, kernel, bias, **norms, **options, for_backward=False, backend=backend
        )
        assert saved is None
        assert_within("y", y, exact, 1e-4)


def two_norms(rng, channels):
    return {"before": layer(rng, channels, "relu6"), "after": layer(rng, channels, "relu6")}


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_every_operand_ends_at_a_guard_page(engine, rng, arrange, monkeypatch):
    for geometry in GEOMETRIES:
        x, kernel, bias, options = draw(rng, geometry, arrange=arrange)
        check_guard_pages(monkeypatch, x, kernel, bias, two_norms(rng, len(kernel)), **options)


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_the_bits_do_not_depend_on_the_threads(shrunk, rng, arrange):
    for geometry in GEOMETRIES[::3]:
        x, kernel, bias, options = draw(rng, geometry, arrange=arrange)
        norms, found = two_norms(rng, len(kernel)), []
        for threads in (1, 2, 5):
            bnorm.set_num_threads(threads)
            found.append(step(x, kernel, bias, **copy.deepcopy(norms), **options)[0])
        assert all(same_bits(other[n], found[0][n]) for other in found[1:] for n in other)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_nan_stays_in_its_channel(shrunk, rng, arrange, bad):
    x, kernel, bias, options = draw(rng, GEOMETRIES[4], arrange=arrange)
    norms = two_norms(rng, len(kernel))
    clean, _ = step(x, kernel, bias, **copy.deepcopy(norms), **options)
    x[0, 5, 3, 3] = bad
    results, _ = step(x, kernel, bias, **norms, **options)
    assert np.isnan(results["y"][:, 5]).all()
    for name in results.keys() - {"before num_batches_tracked", "after num_batches_tracked"}:
        rest = (np.delete(r[name], 5, int(name in ("y", "dx"))) for r in (results, clean))
        assert same_bits(*rest), name


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_without_batch_statistics_nan_reaches_only_the_outputs_that_read_it(shrunk, rng, arrange):
    for geometry in GEOMETRIES:
        x, kernel, bias, options = draw(rng, geometry, arrange=arrange)
        x[(0, 1) + (-1,) * (x.ndim - 2)] = np.nan
        y, exact = (
            bnorm.depthwise(x, kernel, bias, **options, backend=backend)[0]
            for backend in ("cpu", "reference")
        )
        assert (np.isnan(y) == np.isnan(exact)).all()


def test_sizes_enter_no_kernel(rng, monkeypatch):
    used, compile_kernel = [], kernels.Kernel.compile
    monkeypatch.setattr(
        kernels.Kernel, "compile", lambda k, t: used.append(k) or compile_kernel(k, t)
    )
    regions.forget()
    for number, geometry in enumerate(GEOMETRIES):
        known = set(used)
        x, kernel, bias, options = draw(rng, geometry)
        step(x, kernel, bias, **options)
        assert number == 0 or geometry[0][2:] == (1, 1) or set(used) == known
    assert used


def test_other_strides_axes_and_kinds_of_array(rng):
    x, kernel, bias, options = draw(rng, GEOMETRIES[0])
    expected, dy = step(x, kernel, bias, **options)
    for other in (padded(x), x.astype(">f4"), torch.tensor(x), x[..., ::-1].copy()[..., ::-1]):
        results, _ = step(other, kernel[:, None].tolist(), bias, dy, **options)
        assert same_bits(results["y"], expected["y"])
        assert same_bits(results["dx"], expected["dx"])
        assert results["dkernel"].shape == (16, 1, 3, 3)
    x, kernel, bias, options = draw(rng, GEOMETRIES[10])
    frames = np.ascontiguousarray(x.swapaxes(1, 2))
    y, saved = bnorm.depthwise(
        frames, kernel, **options, axis=-1, before=bnorm.BatchNorm(18, axis=2)
    )
    assert y.flags.c_contiguous
    assert bnorm.depthwise_backward(y, saved).x.shape == frames.shape
    expected, _ = bnorm.depthwise(x, kernel, **options, before=bnorm.BatchNorm(18))
    np.testing.assert_allclose(y.swapaxes(1, 2), expected, atol=1e-4)


def read_only(norm):
    norm.running_var.flags.writeable = False
    return norm


class OwnForward(bnorm.BatchNorm):
    def forward(self, x):
        return super().forward(2 * x)


REFUSALS = {
    "after has a forward of its own": {"after": OwnForward(8)},
    "x has 2 axes": {"x": np.ones((4, 8))},
    "none of them empty": {"x": np.ones((0, 8, 5, 5))},
    "kernel has shape": {"kernel": np.ones((7, 3, 3))},
    "kernel has dtype": {"kernel": np.ones((8, 3, 3), complex)},
    "bias has shape": {"bias": np.ones(3)},
    "stride is 0": {"stride": 0},
    "dilation is": {"dilation": (1, 1, 1)},
    "padding is -1": {"padding": -1},
    "padding is 'full'": {"padding": "full"},
    "one entry for each": {"padding": (1, 1, 1, 1)},
    "the kernel spans 9": {"dilation": 4},
    "holds its samples": {"axis": 0},
    "after is a str": {"after": "relu"},
    "after has axis=-1": {"after": bnorm.BatchNorm(8, axis=-1)},
    "after.weight has shape": {"after": bnorm.BatchNorm(9)},
    "after.running_var is updated": {"after": read_only(bnorm.BatchNorm(8))},
    "one value per channel": {"x": np.ones((1, 8, 3, 3))},
    "backend is 'gl'": {"backend": "gl"},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_named_and_changes_nothing(rng, message):
    given = {"x": rng.normal(size=(2, 8, 5, 5)), "kernel": np.ones((8, 3, 3))}
    given |= two_norms(rng, 8) | REFUSALS[message]
    stored = pickle.dumps(given)
    with pytest.raises((ValueError, TypeError), match=message):
        bnorm.depthwise(**given)
    assert pickle.dumps(given) == stored


def test_backward_checks_its_arguments(rng):
    x, kernel, _, options = draw(rng, GEOMETRIES[1])
    y, saved = bnorm.depthwise(x, kernel, **options)
    with pytest.raises(ValueError, match=r"dy has shape \(3, 19, 14, 14\), but the output has"):
        bnorm.depthwise_backward(x, saved)
    with pytest.raises(TypeError, match="for_backward=True"):
        bnorm.depthwise_backward(y, None)
