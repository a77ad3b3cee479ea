"""Plans for tensors that are too large to make."""

from bnorm.core.activation import Activation
from bnorm.core.dtypes import BOOL, FLOAT32, DType, Shape
from bnorm.core.layout import classify, dense_strides
from bnorm.core.plan import Mode, Plan, Step


def plan(
    step: Step,
    shape: Shape,
    last: bool,
    dtype: DType,
    *,
    mode: Mode = "batch",
    activation: Activation | None = None,
    residual: bool = False,
    mask: bool = False,
    cropped: bool = False,
) -> Plan:
    """`last` says that the channels, on axis 1, lie last in memory. A `cropped` x is a view that
    leaves out the end of the last axis."""
    order = (0, *range(2, len(shape)), 1) if last else tuple(range(len(shape)))
    if step == "forward":
        tensors, vectors = ["x", "y", *["residual"] * residual], ["mean", "var", "weight", "bias"]
    else:
        tensors = ["x", "dy", "dx", *["residual", "dresidual"] * residual]
        vectors = ["dweight", "dbias"]
    strides = dict.fromkeys(tensors, dense_strides(shape, order))
    strides["x"] = dense_strides((*shape[:-1], shape[-1] + cropped), order)
    dtypes = dict.fromkeys(tensors, dtype) | dict.fromkeys(vectors, FLOAT32)
    if mask:
        first, _, *rest = dense_strides((shape[0], 1, *shape[2:]), order)
        strides["mask"], dtypes["mask"] = (first, 0, *rest), BOOL
    layout = classify(shape, (1,), order, strides)
    return Plan(step, mode, layout, dtypes, activation and activation.function)
