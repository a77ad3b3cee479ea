"""The accuracy promise as a check: one forward and backward pass against the reference."""

import ml_dtypes
import numpy as np

import bnorm
from bnorm import activations

# The largest slope, the largest curvature, and the kinks. Those with curvature also get the
# allowance of a transcendental function.
SHAPES = {
    None: (1, 0, ()),
    "relu": (1, 0, (0,)),
    "relu6": (1, 0, (0, 6)),
    "leaky_relu": (1, 0, (0,)),
    "hardtanh": (1, 0, (-1, 1)),
    "elu": (1, 1, (0,)),
    "selu": (1.76, 1.76, (0,)),
    "tanh": (1, 0.77, ()),
    "sigmoid": (0.25, 0.1, ()),
    "silu": (1.1, 0.5, ()),
    "gelu": (1.13, 0.8, ()),
    "hardswish": (1.5, 1 / 3, (-3, 3)),
    "mish": (1.09, 0.65, ()),
}
assert set(SHAPES) == {None, *activations.NAMES}


# `engines.forced` sets that of other devices.
FLOAT32_TOLERANCE = 2e-6


def tolerance(dtype):
    return 1e-12 if np.dtype(dtype).itemsize == 8 else FLOAT32_TOLERANCE


def wide(array):
    return None if array is None else np.array(array, np.float64)


def assert_within(name, actual, exact, bound):
    """`bound`, and one rounding to the dtype of `actual`."""
    info = ml_dtypes.finfo(actual.dtype)
    allowed = bound + (np.abs(exact) + bound) * float(info.eps) / 2 + float(info.smallest_subnormal)
    assert actual.shape == exact.shape, name
    with np.errstate(all="ignore"):
        too_large = np.isinf(wide(actual)) & (np.abs(exact) + bound >= float(info.max))
        error = np.abs(wide(actual) - exact)
        wrong = ~((error <= allowed) | too_large)
        assert not wrong.any(), f"{name} is off by {np.max(error / allowed):.3g} times its bound"


def _lined_up(parameter, shape, axes, absent):
    if parameter is None:
        return np.full((1,) * len(shape), absent, np.float64)
    if np.shape(parameter) == tuple(shape[a] for a in axes):
        return wide(parameter).reshape([n if a in axes else 1 for a, n in enumerate(shape)])
    return wide(parameter).reshape((1,) * (len(shape) - np.ndim(parameter)) + np.shape(parameter))


def runs_of(samples, ghost):
    """The run of each sample."""
    return np.minimum(np.arange(samples) // ghost, max(samples // ghost, 1) - 1)


def check(x, dy, mean=None, var=None, weight=None, bias=None, *, shape_of=None, **options):
    """Returns y, saved and the gradients. `shape_of` stands in for an entry of SHAPES."""
    tol = tolerance(x.dtype)
    slope, curvature, kinks = shape_of or SHAPES[options.get("activation")]
    axes = tuple(int(a) % x.ndim for a in np.atleast_1d(options.get("axis", 1)))
    given = {"mean": mean, "var": var, "inv_std": options.get("inv_std")}
    ghost, renorm = (
        options.get(name) if options["training"] else None for name in ("ghost", "renorm")
    )
    others = tuple(a for a in range(x.ndim) if a not in axes)

    def by_sample(statistic):
        if ghost is None:
            return _lined_up(statistic, x.shape, axes, 0)
        return np.stack([_lined_up(each, x.shape, axes, 0)[0] for each in statistic])[
            runs_of(len(x), ghost)
        ]

    def over_a_run(values):
        if ghost is None:
            return values.sum(others, keepdims=True)
        runs, own = runs_of(len(x), ghost), values.sum(others[1:], keepdims=True)
        return np.add.reduceat(own, np.flatnonzero(np.diff(runs, prepend=-1)))[runs]

    parameters = {"weight": weight, "bias": bias} | ({} if options["training"] else given)
    parameters = {name: p for name, p in parameters.items() if p is not None}
    wrt = ["x", *parameters, *(["residual"] if options.get("residual") is not None else [])]

    def reference(*, plain=False, affine=True, **changes):
        exact = options | {"backend": "reference", "out": None} | changes
        exact |= {name: wide(options.get(name)) for name in ("residual", "inv_std")}
        exact |= {"activation": None} if plain else {}
        exact |= {} if affine else {"residual": None, "renorm": None}
        running = [None if r is None else np.array(r) for r in (mean, var)]
        running = running if options["training"] else [wide(r) for r in running]
        scale = (wide(weight), wide(bias)) if affine else ()
        return *bnorm.forward(wide(x), *running, *scale, **exact), running

    exact_y, exact_saved, exact_running = reference()
    old_running = [wide(mean), wide(var)]
    y, saved = bnorm.forward(x, mean, var, weight, bias, **options)
    stored = {}
    if options.get("online") and options["training"]:
        # It normalizes with what it stored, which may have been rounded the other way.
        stored = {"training": False, "online": False, "running_count": None}
        exact_y, exact_saved, _ = reference(**stored)
    xhat, z = (reference(plain=True, affine=a, **stored)[0] for a in (False, True))

    mask = options.get("mask")
    valid = np.broadcast_to(True if mask is None else np.asarray(mask, bool), x.shape)
    w, b = _lined_up(weight, x.shape, axes, 1), _lined_up(bias, x.shape, axes, 0)
    residual = (
        0 if options.get("residual") is None else np.where(valid, wide(options["residual"]), 0)
    )
    reach = 1 + np.abs(xhat)
    inv_std, r, shift = by_sample(exact_saved.inv_std), 1, 0
    if renorm:
        # The batch's mean is good to a share of its own spread, and d counts in the running one.
        s = np.sqrt(_lined_up(old_running[1], x.shape, axes, 1) + options.get("eps", 1e-5))
        d = (by_sample(exact_saved.mean) - _lined_up(old_running[0], x.shape, axes, 0)) / s
        r = np.clip(1 / (inv_std * s), 1 / renorm[0], renorm[0])
        shift = np.minimum(np.abs(d), renorm[1]) + (renorm[1] > 0) / (inv_std * s)
    e = tol * (np.abs(w) * (r * reach + shift) + np.abs(b) + np.abs(residual))
    bound = e * slope + (tol * (1 + np.abs(exact_y)) if curvature else 0)
    assert y.dtype == x.dtype.newbyteorder("=")
    assert_within("y", y, exact_y, np.where(valid, bound, 0))
    if isinstance(saved, bnorm.Saved):  # JAX keeps its own out of sight.
        assert_within("inv_std", saved.inv_std, exact_saved.inv_std, tol * exact_saved.inv_std)
    if options["training"] and mean is not None:
        spread = np.sqrt(bnorm.moments(x, axis=axes, mask=mask, backend="reference").var)
        for name, new, exact, old in zip(
            given, (mean, var), exact_running, old_running, strict=False
        ):
            scale = np.abs(old) + np.abs(wide(exact)) + spread * (name == "mean")
            ulp = np.abs(wide(exact)) * float(ml_dtypes.finfo(new.dtype).eps)
            assert_within(f"running {name}", new, wide(exact), 2 * tol * scale + ulp)

    # Within rounding of a kink, either side is right.
    on_kink = np.any([np.abs(z - kink) <= 2 * e for kink in kinks], axis=0)
    if np.any(on_kink & valid):
        dy = dy.copy(order="K")
        dy[on_kink] = 0
    exact = bnorm.backward(wide(dy), exact_saved, wrt=wrt)
    grads = bnorm.backward(dy, saved, wrt=wrt)

    g = np.where(valid, np.abs(wide(dy)), 0) * (tol * slope + curvature * (e + tol))
    gain = np.abs(w) * r * inv_std
    direct = g
    if options["training"] and not options.get("online"):
        direct = g + 2 * reach * over_a_run(g * reach) / np.maximum(over_a_run(valid), 1)
    deviation = np.where(valid, wide(x) - by_sample(exact_saved.mean), 0)
    terms = {
        "weight": g * (r * reach + shift),
        "bias": g,
        "mean": g * gain,
        "var": g * gain * inv_std * reach,
        "inv_std": 2 * g * np.abs(w * deviation),
    }
    bounds = {"x": np.where(valid, direct * gain, 0), "residual": g}
    for name, parameter in parameters.items():
        lined_up = _lined_up(parameter, x.shape, axes, 0).shape
        summed = tuple(a for a, n in enumerate(lined_up) if n != x.shape[a])
        bounds[name] = terms[name].sum(summed).reshape(np.shape(parameter))
    for name in wrt:
        assert_within(f"d{name}", getattr(grads, name), getattr(exact, name), bounds[name])
    return y, saved, grads


def operands(rng, x, *, axis=1, dtype=np.float32):
    """dy in x's layout, then a mean, var, weight and bias."""
    dy = np.empty_like(x)
    dy[...] = rng.normal(size=x.shape)
    shape = tuple(x.shape[a] for a in np.atleast_1d(axis))
    mean, weight, bias = (rng.normal(size=shape).astype(dtype) for _ in range(3))
    return dy, mean, rng.uniform(0.5, 2, shape).astype(dtype), weight, bias
