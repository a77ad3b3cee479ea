"""Plans for tensors that are too large to make."""

from bnorm import ops
from bnorm.core.dtypes import BOOL, FLOAT32
from bnorm.core.layout import classify, dense_strides
from bnorm.core.plan import Plan


def every_primitive(v):
    a = ops.exp(v) + ops.expm1(v) - ops.log(v) * ops.log1p(v) / ops.sqrt(abs(v))
    b = ops.tanh(v) + ops.sigmoid(v) + ops.softplus(v) + ops.erf(v)
    return ops.where((v < 0) & ~(v >= 1) | (v == 2), ops.minimum(a, b), ops.maximum(a, -b))


def plan(step, shape, last, dtype, *, mode="batch", activation=None, residual=False, mask=False):
    """`last` says that the channels, on axis 1, lie last in memory."""
    order = (0, *range(2, len(shape)), 1) if last else tuple(range(len(shape)))
    if step == "forward":
        tensors, vectors = ["x", "y", *["residual"] * residual], ["mean", "var", "weight", "bias"]
    else:
        tensors = ["x", "dy", "dx", *["residual", "dresidual"] * residual]
        vectors = ["dweight", "dbias"]
    strides = dict.fromkeys(tensors, dense_strides(shape, order))
    dtypes = dict.fromkeys(tensors, dtype) | dict.fromkeys(vectors, FLOAT32)
    if mask:
        first, _, *rest = dense_strides((shape[0], 1, *shape[2:]), order)
        strides["mask"], dtypes["mask"] = (first, 0, *rest), BOOL
    layout = classify(shape, (1,), order, strides)
    return Plan(step, mode, layout, dtypes, activation and activation.function)
