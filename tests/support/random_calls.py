"""Seeded random calls against the reference, with every array at a guard page.

    python -m support.random_calls COUNT [SEED]

It needs neither pytest nor PyTorch, and so also runs under an emulator. Calls come in runs that
share their options, since a new kernel takes as long to compile as fifty calls take to check.
"""

import math
import sys

import numpy as np

import bnorm
from bnorm.backends.cpu import settings
from bnorm.backends.cpu.vector.jit import host_targets
from support import promise, shrinking
from support.tensors import DTYPES, guarded, in_order, poisoned

SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 31, 33, 49, 64, 130, 257, 300]
MOST_ELEMENTS = 6000
RUN = 400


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


def _call(rng, kind):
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
    options["out"] = other(poisoned(shape, x.dtype))
    affine = (p if kind[name] else None for name, p in (("weight", weight), ("bias", bias)))
    promise.check(x, other(dy), mean, var, *affine, **options)


def check(count, seed=0):
    for start in range(0, count, RUN):
        rng = np.random.default_rng([seed, start])
        kind, target = _kind(rng), host_targets()[rng.choice([*host_targets()])]
        bnorm.set_num_threads(int(rng.integers(1, 4)))
        changes = [(settings, "target", lambda target=target: target)]
        with shrinking.changed(changes + (shrinking.CPU if rng.random() < 0.5 else [])):
            for number in range(start, min(start + RUN, count)):
                try:
                    _call(np.random.default_rng([seed, number]), kind)
                except AssertionError as error:
                    error.add_note(f"call {number} of seed {seed}, on {target.name}: {kind}")
                    raise
    return count


if __name__ == "__main__":
    print(f"{check(*map(int, sys.argv[1:]))} calls on {', '.join(host_targets())} were right")
