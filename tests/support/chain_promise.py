"""The accuracy promise of a convolution after a norm, and its bounds in memory, as checks."""

import copy

import ml_dtypes
import numpy as np

import bnorm
from bnorm.arrays import regions
from bnorm.backends.cpu import settings
from bnorm.core.dtypes import in_plan
from support import promise
from support.promise import assert_within, wide
from support.tensors import guarded, same_bits


def layer(rng, channels, activation=None, training=True, dtype=np.float32, **options):
    norm = bnorm.BatchNorm(channels, activation=activation, dtype=dtype, **options)
    norm.weight[:], norm.bias[:], norm.running_mean[:] = rng.normal(size=(3, channels))
    norm.running_var[:] = rng.uniform(0.5, 2, channels)
    return norm.train(training)


def step(x, kernel, bias, dy=None, kind="depthwise", **options):
    y, saved = getattr(bnorm, kind)(x, kernel, bias, **options)
    dy = np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype) if dy is None else dy
    found = getattr(bnorm, f"{kind}_backward")(dy, saved)
    results = {"y": y, "dx": found.x, "dkernel": found.kernel, "dkernel_bias": found.bias}
    for name in ("before", "after"):
        if (norm := options.get(name)) is not None:
            gradients = getattr(found, name)
            results |= {f"{name} dweight": gradients.weight, f"{name} dbias": gradients.bias}
            results |= {f"{name} {key}": value for key, value in norm.state_dict().items()}
    return {name: result for name, result in results.items() if result is not None}, dy


def in_float64(norm):
    if norm is None:
        return None
    exact = copy.deepcopy(norm)
    for name in ("weight", "bias", "running_mean", "running_var"):
        setattr(exact, name, wide(getattr(norm, name)))
    return exact


def check_bounds(x, kernel, bias, before, name=None, **options):
    """The bound of `docs/accuracy.md`, for a norm with the activation of that name."""
    tol = of_the_norm = 1e-12 if x.dtype == np.float64 else 1e-5
    if options.get("kind") == "pointwise" and settings.takes_dot_products(in_plan(x.dtype)):
        tol = 2.0**-7 + 2.0**-14
    exact_norm, plain = in_float64(before), in_float64(before)
    results, dy = step(x, kernel, bias, before=before, **options)
    exact, _ = step(
        wide(x), wide(kernel), bias, wide(dy), before=exact_norm, backend="reference", **options
    )
    slope, curvature, kinks = promise.SHAPES[name]
    lined_up = (-1,) + (1,) * (x.ndim - 2)
    others = (0, *range(2, x.ndim))
    errors = tol * np.abs(wide(x))
    if before is not None:
        plain.backend, weight, shift = "reference", *(wide(v) for v in (plain.weight, plain.bias))
        activated = copy.deepcopy(plain)(wide(x))
        plain.activation = plain.weight = plain.bias = None
        xhat, saved = plain.forward(wide(x))
        weight, shift, reach = weight.reshape(lined_up), shift.reshape(lined_up), 1 + np.abs(xhat)
        e = of_the_norm * (np.abs(weight) * reach + np.abs(shift))
        errors = e * slope + tol * (np.abs(activated) + bool(curvature))
    magnitudes = {"backend": "reference", **options}
    bounds, _ = step(
        errors, np.abs(wide(kernel)), tol * np.abs(bias), np.abs(wide(dy)), **magnitudes
    )
    bounds["dkernel_bias"] *= tol
    terms, bounds["dx"] = bounds["dx"], bounds["dx"] * tol
    if before is not None:
        # Within rounding of a kink, either side is right.
        on_kink = np.any([np.abs(xhat * weight + shift - k) <= e / 5 for k in kinks], axis=0)
        g = terms * (tol * slope + curvature * (e + of_the_norm) + on_kink * slope)
        direct, is_batch = g, before.training and not before.online
        if is_batch:
            direct = g + 2 * reach * (g * reach).mean(others, keepdims=True)
            direct += terms * slope * float(ml_dtypes.finfo(x.dtype).eps) / 2 * (x.itemsize == 2)
        bounds["dx"] = direct * np.abs(weight) * saved.inv_std.reshape(lined_up)
        bounds |= {"before dweight": (g * reach).sum(others), "before dbias": g.sum(others)}
    for key, result in results.items():
        if key in bounds:
            assert_within(key, result, exact[key], bounds[key])
        else:
            np.testing.assert_allclose(
                wide(result), exact[key], tol, tol * wide(x).std(), err_msg=key
            )
    assert results["y"].dtype == results["dx"].dtype == x.dtype


def check_guard_pages(monkeypatch, x, kernel, bias, norms, **options):
    """Runs a step with each operand at the end of its memory, then at the start, and poisoned."""
    run, found = regions._run, []

    def on_guarded(at_end):
        def placed(region, operands, backend):
            arrays = {n: a for n, a in operands.items() if isinstance(a, np.ndarray)}
            moved = {name: guarded(array, at_end) for name, array in arrays.items()}
            for name in (n for n in moved if n == "y" or (n.startswith("d") and n != "dy")):
                moved[name][...] = np.nan
            if region.step == "forward":
                moved["kept"][...] = 0xFF
            run(region, operands | moved, backend)
            for name in (name for name in moved if "constants" not in name):
                operands[name][...] = moved[name]

        return placed

    for runner in (on_guarded(True), on_guarded(False), run):
        monkeypatch.setattr(regions, "_run", runner)
        found.append(step(x, kernel, bias, **copy.deepcopy(norms), **options)[0])
    for name, expected in found[-1].items():
        assert same_bits(found[0][name], expected), name
        assert same_bits(found[1][name], expected), name
