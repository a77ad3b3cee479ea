"""Plans for tensors that are too large to make."""

from collections.abc import Iterable
from dataclasses import replace

from bnorm.core.activation import Activation
from bnorm.core.dtypes import BOOL, FLOAT32, DType, Shape
from bnorm.core.layout import Layout, Runs, classify, dense_strides
from bnorm.core.options import DEFAULT, Mode, Options
from bnorm.core.plan import TENSORS, Plan, Step


def rebatched(original: Plan, batch: int, last: bool, dtype: DType) -> Plan:
    """The same work on a batch of another size, layout and dtype."""
    dtypes = {name: dtype if name in TENSORS else old for name, old in original.dtypes.items()}
    layout = _layout((batch, *original.layout.shape[1:]), last, dtypes, cropped=False)
    return replace(original, layout=layout, dtypes=dtypes)


def _layout(
    shape: Shape, last: bool, names: Iterable[str], cropped: bool, ghost: int | None = None
) -> Layout:
    order = (0, *range(2, len(shape)), 1) if last else tuple(range(len(shape)))
    strides = {name: dense_strides(shape, order) for name in names if name in TENSORS}
    strides["x"] = dense_strides((*shape[:-1], shape[-1] + cropped), order)
    if "mask" in strides:
        first, _, *rest = dense_strides((shape[0], 1, *shape[2:]), order)
        strides["mask"] = first, 0, *rest
    return classify(shape, (1,), order, strides, Runs.of(shape, ghost))


def plan(
    step: Step,
    shape: Shape,
    last: bool,
    dtype: DType,
    *,
    mode: Mode = "batch",
    activation: Activation | None = None,
    residual: bool = False,
    z: bool = False,
    gate: bool = False,
    mask: bool = False,
    cropped: bool = False,
    others: DType | None = None,
    options: Options = DEFAULT,
) -> Plan:
    """`last` says that the channels, on axis 1, lie last in memory.

    With `z`, forward stores the activation's input and backward reads that, as after `convert`.
    With `gate` they store and read a ReLU's bits. A `cropped` x is a view that leaves out the end
    of the last axis. `others` is the dtype of all tensors but x and dx, where it differs.
    """
    if step == "forward":
        tensors, vectors = ["x", "y", *["residual"] * residual], ["mean", "var", "weight", "bias"]
    else:
        tensors = [
            "x",
            "dy",
            "dx",
            *["residual"] * (residual and not (z or gate)),
            *["dresidual"] * residual,
        ]
        vectors = [] if gate else ["dweight", "dbias"]
    others = dtype if others is None else others
    dtypes = {name: dtype if name in ("x", "dx") else others for name in tensors + ["z"] * z}
    dtypes |= dict.fromkeys(vectors, FLOAT32) | dict.fromkeys(
        ["mask"] * mask + ["gate"] * gate, BOOL
    )
    layout = _layout(shape, last, dtypes, cropped, options.ghost)
    return Plan(step, mode, layout, dtypes, activation and activation.function, options)
