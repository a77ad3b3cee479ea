"""Seeded random calls against the reference, with every array at a guard page.

    python -m support.random_calls COUNT [SEED] [norm | chain | jax]

But for `jax`, it needs only NumPy, and so also runs under an emulator. Calls come in runs that
share their options, since a new kernel takes as long to compile as hundreds of calls take to check.
"""

import math
import sys
from dataclasses import replace

import numpy as np

import bnorm
from bnorm.backends import kinds
from bnorm.backends.cpu import settings
from bnorm.backends.vector.jit import host_targets
from bnorm.backends.vector.target import TARGETS
from support import chain_promise, promise, shrinking
from support.tensors import DTYPES, channels_last, guarded, in_order, poisoned

SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 31, 33, 49, 64, 130, 257, 300]
MOST_ELEMENTS = 6000
LONGEST_RUN = 2000
# Recording a recipe takes longer than all the rest of a call, and random layouts seldom share one.
RUNS_PER_RECORDED_RUN = 10


def _arrangement(rng, rank):
    """A function that copies an array into some view of a larger one."""
    order = rng.permutation(rank) if rng.random() < 0.5 else range(rank)
    steps = rng.choice([1] * 12 + [-1, 2], rank)
    pads, at_end = rng.choice([0] * 6 + [1, 3], rank), rng.random() < 0.5

    def arrange(array):
        used = np.abs(steps) * array.shape
        base = guarded(in_order(poisoned(used + pads, array.dtype), order), at_end)
        view = base[tuple(map(slice, used))][tuple(slice(None, None, step) for step in steps)]
        view[...] = array
        return view

    return arrange


def _kind(rng):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    flags = ("residual", "mask", "weight", "bias", "unbiased", "skip_nonfinite", "ghost", "renorm")
    return {flag: bool(rng.random() < 0.5) for flag in flags} | {
        "dtype": pick(DTYPES),
        "vectors": pick([np.float32, np.float64]),
        "activation": pick([*promise.SHAPES]),
        "mode": pick(["batch", "batch", "given", "online"]),
    }


def _norm(rng, kind, is_functional=False):
    shape = (MOST_ELEMENTS,)
    while math.prod(shape) >= MOST_ELEMENTS:
        shape = tuple(map(int, rng.choice(SIZES, rng.integers(1, 6))))
    axes = tuple(sorted(set(map(int, rng.integers(len(shape), size=rng.choice([1, 1, 1, 2]))))))
    arrange = _arrangement(rng, len(shape))
    other = arrange if rng.random() < 0.8 else _arrangement(rng, len(shape))
    values = rng.normal(rng.choice([0, 3, 1000]), rng.choice([0.01, 1, 30]), shape)
    x = arrange(values.astype(kind["dtype"]))
    dy, *vectors = promise.operands(rng, x, axis=axes, dtype=kind["vectors"])
    mean, var, weight, bias = map(guarded, vectors)
    mode = "online" if kind["mode"] == "batch" and x.size == mean.size else kind["mode"]
    mode = "given" if is_functional and mode == "online" else mode
    if mode != "batch":
        mean += values.mean()
    options = {name: kind[name] for name in ("activation", "unbiased", "skip_nonfinite")}
    options |= {"training": mode != "given", "online": mode == "online", "axis": axes}
    options |= {"eps": rng.choice([1e-5, 0.1]), "momentum": rng.random()}
    if mode == "batch" and kind["ghost"] and 0 not in axes:
        least = 1 if x[0].size > mean.size else 2
        options["ghost"] = int(rng.integers(least, rng.choice([4, len(x) + 3])))
    if mode == "batch" and kind["renorm"]:
        options["renorm"] = rng.choice([1, 3, np.inf]), rng.choice([0, 5, np.inf])
    if kind["residual"]:
        options["residual"] = other(rng.normal(size=shape).astype(x.dtype))
    if kind["mask"]:
        kept = [n if a not in axes and rng.random() < 0.8 else 1 for a, n in enumerate(shape)]
        options["mask"] = guarded(rng.random(kept) < 0.7)
    if not is_functional:
        options["out"] = other(poisoned(shape, x.dtype))
    affine = (p if kind[name] else None for name, p in (("weight", weight), ("bias", bias)))
    promise.check(x, other(dy), mean, var, *affine, **options)


def _through_jax(rng, kind):
    """XLA owns the buffers here, so these end at no guard page."""
    from support import through_jax

    with through_jax.in_place_of_numpy("plain" if rng.random() < 0.3 else "auto"):
        _norm(rng, kind, is_functional=True)


def _chain(rng, kind):
    rank = rng.choice([1, 2, 2, 2])
    taps, stride, dilation = (
        rng.choice(c, rank) for c in ([1, 2, 3, 3, 5, 7], [1, 1, 2, 3], [1, 1, 2])
    )
    padding = rng.integers(0, 4, (rank, 2))
    least = np.maximum((taps - 1) * dilation + 1 - padding.sum(1), 1)
    shape = rng.integers(2, 4), rng.choice(SIZES[:15]), *(least + rng.choice(SIZES[:11], rank) - 1)
    values = rng.normal(rng.choice([0, 3]), 2, shape).astype(kind["dtype"])
    x = guarded(channels_last(values) if rng.random() < 0.5 else values, rng.random() < 0.5)
    kernel, bias = rng.normal(size=(shape[1], *taps)).astype(x.dtype), rng.normal(size=shape[1])
    before, name = None, kind["activation"] if kind["weight"] else None
    if kind["weight"]:
        dtype = np.float64 if x.dtype == np.float64 else np.float32
        options = {"unbiased": kind["unbiased"], "online": kind["mode"] == "online"}
        before = chain_promise.layer(
            rng, int(shape[1]), name, kind["mode"] != "given", dtype, **options
        )
    geometry = {
        "stride": stride.tolist(),
        "dilation": dilation.tolist(),
        "padding": padding.tolist(),
    }
    if rng.random() < 0.5:
        outputs, geometry = rng.choice(SIZES), {"kind": "pointwise"}
        kernel, bias = (
            rng.normal(size=(outputs, shape[1])).astype(x.dtype),
            rng.normal(size=outputs),
        )
    chain_promise.check_bounds(x, kernel, bias, before, name, **geometry)


_CALLS = {"norm": _norm, "chain": _chain, "jax": _through_jax}


def _targets():
    """Those of this machine. Without AVX-512, LLVM splits the code for it into halves for AVX2.

    That runs all of our own code for 16 lanes, though not LLVM's choice of instructions for them.
    """
    targets = dict(host_targets())
    if "avx2" in targets and "avx512" not in targets:
        halved = replace(targets["avx2"], name="avx512 in halves")
        targets[halved.name] = replace(halved, features=TARGETS["avx512"].features)
    return targets


def check(count, seed=0, what="norm", run=LONGEST_RUN):
    targets = _targets()
    for start in range(0, count, run):
        rng = np.random.default_rng([seed, start])
        kind, target = _kind(rng), targets[rng.choice([*targets])]
        bnorm.set_num_threads(int(rng.integers(1, 4)))
        changes = [(settings, "target", lambda target=target: target)]
        changes += shrinking.CPU if rng.random() < 0.5 else []
        if start // run % RUNS_PER_RECORDED_RUN:
            changes.append((kinds, "_RECORDED", ()))
        with shrinking.changed(changes):
            for number in range(start, min(start + run, count)):
                try:
                    _CALLS[what](np.random.default_rng([seed, number]), kind)
                except AssertionError as error:
                    error.add_note(f"call {number} of seed {seed}, on {target.name}: {kind}")
                    raise
    return count


if __name__ == "__main__":
    count, seed = map(int, [*sys.argv[1:], 0][:2])
    check(count, seed, *sys.argv[3:], run=min(max(count // 25, 1), LONGEST_RUN))
    print(f"{count} calls on {', '.join(_targets())} were right")
