"""A tape with one of everything."""

import numpy as np

from bnorm import activations, ops
from bnorm.graph import Tape


def everything():
    """The forward tape and the backward one."""
    tape = Tape()
    x, mask = tape.input("x", (6, 4, 5)), tape.input("mask", (6, 1, 5), bool)
    first = tape.batch_norm(x, name="a", training=True, unbiased=False, skip_nonfinite=True)
    h = tape.activation(tape.add(first, x), lambda v: v * ops.sigmoid(1.7 * v), name="h")
    masked = tape.batch_norm(h, name="b", training=False, mask=mask, eps=0.1, activation="gelu")
    online = {"online": True, "running_count": True, "momentum": 0.3, "axis": (1, 2)}
    stream = tape.batch_norm(tape.copy(masked), name="c", training=True, bias=None, **online)
    tape.scaled_add(stream, h, -0.5)
    y = tape.activation(stream, activations.leaky_relu(0.2), name="y")
    tape.fill(tape.input("é", 3, "bfloat16"), 2.5)
    return tape, tape.backward(y, accumulate=["a/weight"])


def fill(ws, names=("x", "y/grad")):
    rng = np.random.default_rng(0)
    for name in names:
        ws[name][...] = rng.normal(size=ws[name].shape)
    if "mask" in ws:
        ws["mask"][...] = rng.random(ws["mask"].shape) < 0.8
    return ws


def snapshot(ws):
    return {name: array.tobytes() for name, array in ws.items()}
