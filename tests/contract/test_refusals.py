"""Promise 3: bad input is refused by name, before anything is written."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import bnorm
from bnorm import activations


def read_only(array):
    array.flags.writeable = False
    return array


def good():
    x = np.arange(60, dtype=np.float32).reshape(5, 4, 3)
    vectors = {n: np.ones(4, np.float32) for n in ("running_mean", "running_var", "weight", "bias")}
    return {"x": x, "out": np.zeros_like(x), "training": True, **vectors}


FORWARD = [
    (lambda a: {"x": None}, TypeError, "x is None"),
    (lambda a: {"x": "text"}, TypeError, "x has dtype <U4"),
    (lambda a: {"x": a["x"].astype(complex)}, TypeError, "x has dtype complex128"),
    (lambda a: {"x": [[1, 2], [3]]}, ValueError, "x is a list that does not form an array"),
    (lambda a: {"x": np.ma.masked_array(a["x"])}, TypeError, "x is a masked array"),
    (lambda a: {"x": np.float32(1)}, ValueError, "must have 1 to 8 axes"),
    (lambda a: {"x": np.ones((2,) * 9)}, ValueError, "must have 1 to 8 axes"),
    (lambda a: {"x": np.ones(4)}, ValueError, "one feature vector takes axis=0"),
    (lambda a: {"x": np.ones((1, 4, 1)), "out": None}, ValueError, "online=True serves"),
    (lambda a: {"axis": 3}, ValueError, r"axis is 3, but x has shape \(5, 4, 3\)"),
    (lambda a: {"axis": (2, 1)}, ValueError, "ascending"),
    (lambda a: {"axis": (1, -2)}, ValueError, "ascending"),
    (lambda a: {"axis": ()}, ValueError, "one or more axes"),
    (lambda a: {"axis": 1.0}, TypeError, "axis is 1.0"),
    (lambda a: {"axis": True}, TypeError, "axis is True"),
    (
        lambda a: {"weight": np.ones(3)},
        ValueError,
        r"weight has shape \(3,\), but x has 4 channels",
    ),
    (lambda a: {"weight": np.ones(1)}, ValueError, r"weight has shape \(1,\)"),
    (lambda a: {"bias": np.ones((4, 1))}, ValueError, "only with given statistics"),
    (lambda a: {"bias": np.ones((2, 1)), "training": False}, ValueError, "does not broadcast"),
    (
        lambda a: {"bias": np.ones((1, 5, 4, 3)), "training": False},
        ValueError,
        "does not broadcast",
    ),
    (lambda a: {"running_var": None}, ValueError, "only one of running_mean and running_var"),
    (lambda a: {"running_var": [1.0] * 4}, TypeError, "running_var is a list"),
    (lambda a: {"running_var": np.ones(4, int)}, TypeError, "running_var has dtype int64"),
    (lambda a: {"running_var": read_only(np.ones(4))}, ValueError, "running_var is read-only"),
    (lambda a: {"running_var": a["running_mean"]}, ValueError, "shares memory with running_var"),
    (lambda a: {"weight": a["running_var"][::-1]}, ValueError, "shares memory with weight"),
    (lambda a: {"running_var": a["x"][0, :, 0]}, ValueError, "running_var shares memory with x"),
    (lambda a: {"running_count": np.zeros(4, "f2")}, TypeError, "must be float64"),
    (lambda a: {"eps": 10**400}, ValueError, "eps is an integer beyond"),
    (lambda a: {"saved": bnorm.Saved()}, TypeError, "must come from bnorm.forward"),
    (lambda a: {"inv_std": np.ones(4)}, ValueError, "inv_std is given, but training"),
    (lambda a: {"inv_std": np.ones(4), "training": False}, ValueError, "both are given"),
    (lambda a: {"running_var": None, "training": False}, ValueError, "neither is given"),
    (lambda a: {"running_mean": None, "training": False}, ValueError, "running_mean is None"),
    (lambda a: {"running_mean": None, "running_var": None, "online": True}, ValueError, "online"),
    (lambda a: {"eps": -1e-5}, ValueError, "eps is -1e-05"),
    (lambda a: {"eps": math.nan}, ValueError, "eps is nan"),
    (lambda a: {"eps": math.inf}, ValueError, "eps is inf"),
    (lambda a: {"eps": "1e-5"}, TypeError, "eps is '1e-5'"),
    (lambda a: {"momentum": 1.5}, ValueError, "momentum is 1.5"),
    (lambda a: {"momentum": None}, TypeError, "momentum is None"),
    (lambda a: {"training": "no"}, TypeError, "training is 'no'"),
    (lambda a: {"unbiased": []}, TypeError, r"unbiased is \[\]"),
    (lambda a: {"activation": "swish"}, ValueError, "'swish', but the names are relu"),
    (lambda a: {"activation": 3}, TypeError, "activation is of type int"),
    (lambda a: {"activation": lambda v: v if v > 0 else 0}, TypeError, "cannot branch"),
    (lambda a: {"activation": lambda v: max(v, 0)}, TypeError, "cannot branch"),
    (lambda a: {"activation": math.tanh}, TypeError, "bnorm.ops in place of math"),
    (lambda a: {"activation": np.tanh}, TypeError, "write ops.tanh for np.tanh"),
    (lambda a: {"activation": lambda v: v * np.ones(4)}, TypeError, "got ndarray"),
    (lambda a: {"activation": lambda v: None}, TypeError, "got NoneType"),
    (lambda a: {"residual": a["x"][:1]}, ValueError, r"residual has shape \(1, 4, 3\)"),
    (lambda a: {"mask": np.ones((5, 4, 3), bool)}, ValueError, "length 1 on axis 1"),
    (lambda a: {"mask": np.ones(5, bool)}, ValueError, "mask has shape"),
    (lambda a: {"mask": [0, 1, 2]}, ValueError, "mask holds 2"),
    (lambda a: {"mask": [0, 1, math.nan]}, ValueError, "mask holds nan"),
    (lambda a: {"out": a["out"][1:]}, ValueError, "out has shape"),
    (lambda a: {"out": a["out"].astype(float)}, TypeError, "out has dtype float64"),
    (lambda a: {"out": a["x"]}, ValueError, "out shares memory with x"),
    (lambda a: {"residual": a["out"]}, ValueError, "out shares memory with residual"),
    (lambda a: {"out": as_strided(a["out"], strides=(4, 4, 4))}, ValueError, "repeat elements"),
    (lambda a: {"saved": "saved"}, TypeError, "saved is a str"),
    (lambda a: {"saved": bnorm.forward(np.eye(2), training=True)[1]}, ValueError, "saved holds 2"),
    (lambda a: {"backend": "cuda"}, ValueError, "backend is 'cuda'"),
    (lambda a: {"backend": ["cpu"]}, ValueError, r"backend is \['cpu'\]"),
]


@pytest.mark.parametrize(("change", "kind", "message"), FORWARD, ids=[row[2] for row in FORWARD])
def test_forward(change, kind, message):
    bnorm.forward(**good())  # A remembered plan must not let a bad call through.
    arguments = good()
    with pytest.raises(kind, match=message):
        bnorm.forward(**arguments | change(arguments))
    for name, untouched in good().items():
        np.testing.assert_array_equal(arguments[name], untouched)


BACKWARD = [
    (lambda a, x: {"dy": None}, TypeError, "dy is None"),
    (lambda a, x: {"dy": a["dy"][1:]}, ValueError, r"dy has shape \(4, 4, 3\)"),
    (lambda a, x: {"saved": None}, TypeError, "saved is a NoneType"),
    (lambda a, x: {"wrt": ["x", "bias", "mean"]}, ValueError, "wrt names 'mean'"),
    (lambda a, x: {"wrt": ["x", "bias", "residual"]}, ValueError, "wrt names 'residual'"),
    (lambda a, x: {"wrt": [1]}, TypeError, r"wrt is \[1\]"),
    (lambda a, x: {"wrt": "x"}, ValueError, "out has 'bias'"),
    (lambda a, x: {"out": a["out"]["x"]}, TypeError, "out is a ndarray"),
    (lambda a, x: {"out": a["out"] | {"gamma": x}}, ValueError, "out has 'gamma'"),
    (lambda a, x: {"out": a["out"] | {"weight": np.ones(3)}}, ValueError, r"out\['weight'\] has"),
    (lambda a, x: {"out": a["out"] | {"weight": a["out"]["bias"]}}, ValueError, "shares memory"),
    (lambda a, x: {"out": a["out"] | {"x": x}}, ValueError, "shares memory with x"),
    (lambda a, x: {"dy": a["out"]["x"][::-1]}, ValueError, "exactly dy or apart"),
    (lambda a, x: {"accumulate": ["weight"]}, ValueError, "accumulate names 'weight'"),
    (lambda a, x: {"accumulate": ["y"]}, ValueError, "accumulate names 'y'"),
    (lambda a, x: {"param_grad_scale": None}, TypeError, "param_grad_scale is None"),
]


@pytest.mark.parametrize(("change", "kind", "message"), BACKWARD, ids=[row[2] for row in BACKWARD])
def test_backward(change, kind, message):
    forward = good()
    y, saved = bnorm.forward(**forward)
    out = {"x": np.zeros_like(y), "bias": np.zeros(4, np.float32)}
    arguments = {"dy": y + 1, "saved": saved, "out": out}
    with pytest.raises(kind, match=message):
        bnorm.backward(**arguments | change(arguments, forward["x"]))
    assert not any(buffer.any() for buffer in out.values())


def test_overlap_is_checked_on_every_call():
    memory = np.zeros((9, 4), np.float32)
    bnorm.normalize(memory[:4], 0, 1, out=memory[4:8])
    with pytest.raises(
        ValueError, match="out shares memory with x, but must be exactly x or apart"
    ):
        bnorm.normalize(memory[:4], 0, 1, out=memory[1:5])


def test_an_x_reshaped_since_forward():
    x = np.ones((6, 4))
    y, saved = bnorm.forward(x, training=True)
    x.resize((2, 12), refcheck=False)
    with pytest.raises(ValueError, match="the x of the forward pass"):
        bnorm.backward(y.reshape(x.shape), saved)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: activations.hardtanh(1, -1), ValueError, "min_val is 1"),
        (lambda: activations.leaky_relu("steep"), TypeError, "negative_slope is 'steep'"),
        (lambda: activations.gelu("fast"), ValueError, "approximate is 'fast'"),
        (lambda: bnorm.set_num_threads(0), ValueError, "n is 0"),
        (lambda: bnorm.set_num_threads(1.5), TypeError, "n is 1.5"),
        (lambda: bnorm.BatchNorm(0), ValueError, "num_features is 0"),
        (lambda: bnorm.BatchNorm(4, axis=(1, 2)), ValueError, "num_features is 4"),
        (lambda: bnorm.BatchNorm(4, online=True, track_running_stats=False), ValueError, "online"),
    ],
)
def test_options(make, kind, message):
    with pytest.raises(kind, match=message):
        make()
