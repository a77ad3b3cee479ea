"""Checks of options and shapes, for every front end.

A check of a single argument returns that argument in its plain form, such as a float or a tuple.
"""

import math
import numbers
import operator
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bnorm.core.dtypes import FLOAT64, DType, Shape

MAX_RANK = 8
FOR_ONE_VALUE = "on_single='running' normalizes such a batch with the running statistics"
ON_MASKED_ARRAYS = (
    "is a masked array, which only bnorm.moments takes; pass its .filled(value), "
    "with a mask= for any positions that no channel should count"
)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if type(value) is not float:
        if isinstance(value, np.ndarray | np.generic) and value.shape == ():
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} is {value!r}, but must be a number")
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise ValueError(f"{name} is an integer beyond the range of floats")
    if not low <= value <= high:
        raise ValueError(f"{name} is {value}, but must be between {low:g} and {high:g}")
    return float(value)


def finite(name: str, value: Any, low: float = -math.inf) -> float:
    checked = number(name, value, low)
    if math.isinf(checked):
        raise ValueError(f"{name} is {checked}, but must be finite")
    return checked


def eps(value: Any) -> float:
    if type(value) is float and 0 <= value < math.inf:
        return value
    return finite("eps", value, 0)


def momentum(value: Any) -> float:
    if type(value) is float and 0 <= value <= 1:
        return value
    if value is None:
        raise TypeError("momentum is None, but must be a number; only a layer counts its batches")
    return number("momentum", value, 0, 1)


def flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if not isinstance(value, numbers.Real | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}, but must be True or False")
    return bool(value)


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}, but must be an integer")
    return operator.index(value)


def run_length(name: str, value: Any) -> int | None:
    if value is not None and not 1 <= integer(name, value) <= sys.maxsize:
        raise ValueError(f"{name} is {value}, but must be a number of samples from 1 on, or None")
    return None if value is None else operator.index(value)


def limits(name: str, value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} is {value!r}, but must be a pair (r_max, d_max), or None")
    return number(f"{name}'s r_max", value[0], 1), number(f"{name}'s d_max", value[1], 0)


def raise_or_running(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in ("raise", "running"):
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} is {value!r}, but must be 'raise' or 'running'")
    return str(value)


def integers(name: str, value: Any) -> tuple[int, ...]:
    """Takes one integer or several, and returns a tuple."""
    if type(value) is int:
        return (value,)
    items = value if isinstance(value, tuple | list) else [value]
    try:
        return tuple(integer(name, item) for item in items)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be an integer or a tuple of them") from None


def names(name: str, value: Any) -> tuple[str, ...]:
    """Takes one name or several, and returns a tuple."""
    if isinstance(value, str):
        return (value,)
    if type(value) is tuple and not value:
        return ()
    items = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{name} is {value!r}, but must hold names such as 'x' or 'weight'")
    return items


def channel_axes(axis: Any, shape: Shape) -> tuple[int, ...]:
    """The `axis` argument as ascending positions in x."""
    rank = len(shape)
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(f"x has shape {shape}, but must have 1 to {MAX_RANK} axes")
    given = integers("axis", axis)
    if not all(-rank <= a < rank for a in given):
        hint = "; one feature vector takes axis=0" if rank == 1 else ""
        raise ValueError(f"axis is {axis}, but x has shape {shape}{hint}")
    axes = tuple(a % rank for a in given)
    if not axes or list(axes) != sorted(set(axes)):
        raise ValueError(f"axis is {axis}, but must name one or more axes in ascending order")
    return axes


def broadcast_shape(name: str, shape: Shape, x_shape: Shape) -> Shape:
    """Checks that `shape` broadcasts to x, and returns it padded with ones to x's rank."""
    padded = (1,) * (len(x_shape) - len(shape)) + shape
    if len(padded) > len(x_shape) or any(
        size not in (1, full) for size, full in zip(padded, x_shape, strict=True)
    ):
        raise ValueError(f"{name} has shape {shape}, which does not broadcast to x's {x_shape}")
    return padded


def parameter_shape(
    name: str, shape: Shape, x_shape: Shape, axes: tuple[int, ...], *, broadcast: bool
) -> Shape:
    """The shape, of x's rank, in which a parameter lines up with x."""
    channels = tuple(x_shape[a] for a in axes)
    if shape == channels:
        return tuple(size if a in axes else 1 for a, size in enumerate(x_shape))
    if broadcast and len(shape) != 1:
        return broadcast_shape(name, shape, x_shape)
    expected = f"{channels[0]} channels on axis {axes[0]}"
    if len(axes) > 1:
        expected = f"channels of shape {channels} on axes {axes}"
    hint = (
        "" if len(shape) in (1, len(axes)) else "; parameters broadcast only with given statistics"
    )
    raise ValueError(f"{name} has shape {shape}, but x has {expected}{hint}")


def mask_shape(shape: Shape, x_shape: Shape, axes: tuple[int, ...]) -> Shape:
    """The shape, of x's rank, in which the mask lines up with x."""
    padded = broadcast_shape("mask", shape, x_shape)
    for axis in axes:
        if padded[axis] != 1:
            raise ValueError(
                f"mask has shape {shape}, but must have length 1 on axis {axis}, "
                f"which holds the channels of x's {x_shape}"
            )
    return padded


def storage(name: str, needed_bytes: int, held_bytes: int) -> None:
    """Checks that a PyTorch tensor has its memory, which can be freed or shrunk under its shape."""
    if held_bytes < needed_bytes:
        raise ValueError(
            f"{name} needs {needed_bytes} bytes of storage for its shape, but has {held_bytes}; "
            "its memory was freed or shrunk, as sharding and offloading do"
        )


def same_shape(name: str, shape: Shape, other: str, expected: Shape) -> None:
    if shape != expected:
        raise ValueError(f"{name} has shape {shape}, but {other} has shape {expected}")


def is_single(x_shape: Shape, axes: tuple[int, ...]) -> bool:
    """Whether x has one value for each channel."""
    return math.prod([size for a, size in enumerate(x_shape) if a not in axes]) == 1


def enough_to_train(x_shape: Shape, axes: tuple[int, ...], ghost: int | None = None) -> None:
    if is_single(x_shape, axes):
        raise ValueError(
            f"x has shape {x_shape}, which is one value per channel, but training needs more; "
            f"{FOR_ONE_VALUE}, and online=True serves batches that are always this small"
        )
    if ghost == 1 and is_single((1, *x_shape[1:]), axes):
        raise ValueError(
            f"x has shape {x_shape}, so ghost=1 leaves one value per channel in each run, "
            "but training needs more"
        )


def samples_on_axis_0(axes: tuple[int, ...]) -> None:
    """Checks that axis 0 is not among the channel `axes`, since `ghost` splits it into runs."""
    if 0 in axes:
        raise ValueError("ghost takes runs of samples along axis 0, but that holds the channels")


def statistics(
    dtypes: Mapping[str, DType | None],
    mode: str,
    mean: str = "running_mean",
    var: str = "running_var",
) -> None:
    """Checks that a forward pass has the statistics that its mode needs.

    `dtypes` holds the operands that are present. `mean` and `var` are the names for the messages.
    """
    if dtypes.get("count", FLOAT64) != FLOAT64:
        raise TypeError(f"running_count has dtype {dtypes['count']}, but must be float64")
    if "count" in dtypes and "mean" not in dtypes:
        raise ValueError(f"running_count is given, but {mean} and {var} are None")
    if mode == "given":
        if "mean" not in dtypes:
            raise ValueError(f"{mean} is None, but it is needed outside training")
        if ("var" in dtypes) == ("inv_std" in dtypes):
            came = "both are" if "var" in dtypes else "neither is"
            raise ValueError(f"exactly one of {var} and inv_std is needed, but {came} given")
    elif "inv_std" in dtypes:
        raise ValueError("inv_std is given, but training computes it from the batch")
    elif ("mean" in dtypes) != ("var" in dtypes):
        raise ValueError(f"only one of {mean} and {var} is given, but they are updated together")
    elif mode == "online" and "mean" not in dtypes:
        raise ValueError(f"{mean} and {var} are None, but online=True normalizes with them")
