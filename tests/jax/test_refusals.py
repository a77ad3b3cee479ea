import jax
import numpy as np
import pytest

import bnorm.jax as bj

X, ONES = np.ones((4, 5, 3), np.float32), np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": None}, TypeError, "x is None"),
        ({"x": "text"}, TypeError, "x is a str that does not form"),
        ({"x": X.astype(np.complex64)}, TypeError, "x has dtype complex64"),
        ({"x": np.ma.array(X)}, TypeError, "x is a masked array"),
        ({"x": X[:1, :1]}, ValueError, "one value per channel"),
        ({"weight": np.ones(5)}, ValueError, r"weight has shape \(5,\), but x has 3 channels"),
        ({"running_mean": ONES}, ValueError, "only one of running_mean and running_var"),
        ({"training": False}, ValueError, "running_mean is None"),
        ({"residual": X[0]}, ValueError, "residual has shape"),
        ({"mask": X > 0}, ValueError, "must have length 1 on axis 2"),
        ({"axis": 3}, ValueError, "axis is 3"),
        ({"axis": ()}, ValueError, r"axis is \(\)"),
        ({"momentum": 2}, ValueError, "momentum is 2"),
        ({"eps": -1}, ValueError, "eps is -1"),
        ({"renorm": 3}, TypeError, "renorm is 3"),
        ({"renorm": (0.5, 1)}, ValueError, "r_max is 0.5"),
        ({"renorm": (2, 1)}, ValueError, "no running statistics, but renorm"),
        ({"online": True}, ValueError, "online is True"),
        ({"ghost": 2, "axis_name": "i"}, ValueError, "ghost splits a batch"),
        ({"axis_index_groups": [[0]]}, ValueError, "axis_name is None"),
        ({"activation": jax.nn.softplus}, TypeError, "activation is .softplus., but must be one"),
        ({"backend": "gl"}, ValueError, "backend is 'gl'"),
        ({"out": X}, TypeError, "unexpected keyword argument 'out'"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    arguments = {"x": X, "training": True} | changes
    with pytest.raises(error, match=message):
        bj.batch_norm(**arguments)
    with pytest.raises(error, match=message):
        jax.jit(lambda: bj.batch_norm(**arguments))()


@pytest.mark.parametrize("name", ["training", "eps"])
def test_what_cannot_be_traced(name):
    with pytest.raises(TypeError, match=f"^{name} is"):
        jax.jit(lambda value: bj.batch_norm(X, **{"training": True, name: value}))(1)
