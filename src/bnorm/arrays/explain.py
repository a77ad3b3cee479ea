"""The public `explain`, which decides a call as `forward` would and describes it as text."""

import inspect
import math
from typing import Any

import numpy as np

from bnorm import backends
from bnorm.activations import resolve
from bnorm.arrays import forward
from bnorm.arrays.call import CallMetadata, metadata
from bnorm.arrays.convert import as_array, as_mask
from bnorm.arrays.saved import check_saved
from bnorm.core import checks
from bnorm.core.dtypes import FLOAT64
from bnorm.core.options import KEYWORDS, checked

_MODE_TITLES = {
    "batch": "training",
    "online": "online training",
    "given": "inference with given statistics",
}
_ARRAYS = (
    *("residual", "out", "running_mean", "running_var"),
    *("inv_std", "weight", "bias", "running_count"),
)


def explain(x: Any, **options: Any) -> str:
    """The kernel, tiles, threads and copies that a call would use. Nothing is computed or written.

    `options` are keyword arguments of `forward` or `normalize`. Without `training`, the call is
    taken to be inference if it has `mean` or `inv_std`. Statistics may be left out.
    """
    roles = forward.NORMALIZE if {"mean", "var"} & options.keys() else forward.EVALUATE
    renamed = {f"running_{k}" if k in ("mean", "var") else k: v for k, v in options.items()}
    renamed.setdefault("training", roles is forward.EVALUATE and "inv_std" not in options)
    bound = inspect.signature(forward.forward).bind(x, **renamed)
    bound.apply_defaults()
    passed = bound.arguments
    if checks.flag("training", passed["training"]):
        roles = forward.TRAIN

    if passed["saved"] is not None:
        check_saved(passed["saved"])
    x, chosen = as_array("x", x), checked({name: passed[name] for name in KEYWORDS}, "explain")
    if roles is not forward.TRAIN or chosen.option_reading_statistics:
        shape = [x.shape[axis] for axis in checks.channel_axes(passed["axis"], x.shape)]
        for name in ("running_mean", "running_var")[: 2 if passed["inv_std"] is None else 1]:
            if passed[name] is None:
                passed[name] = np.ones(shape, np.float32)

    activation = resolve(passed["activation"])
    checks.eps(passed["eps"])
    checks.momentum(passed["momentum"])
    backend = backends.check(passed["backend"])
    mask = None if passed["mask"] is None else as_mask(passed["mask"])
    arrays = metadata([x, mask, *(passed[name] for name in _ARRAYS)], roles)
    setup, (plan, _, stand_ins) = forward.decide(
        CallMetadata(roles, arrays, [], backend, 1),
        passed["axis"],
        activation.function if activation else None,
        chosen.as_attributes().items(),
    )
    layout = plan.layout
    fused = [name for name in ("mask", "residual") if passed[name] is not None]
    fused += ["renorm"] * (plan.options.renorm is not None)
    copies = [f"{roles.label(name)} ({s.reason})" for name, s in stand_ins.items()]
    if passed["mask"] is not None and as_array("mask", passed["mask"]).dtype != bool:
        copies.append("mask (it is not boolean)")
    lines = {
        "call": f"{_MODE_TITLES[setup.mode]} on {x.dtype} {x.shape}, {backend}",
        "fused": ", ".join([*fused, repr(activation)] if activation else fused) or "nothing",
        "layout": f"{layout.row_count} outer x {layout.channels_of_a_run} channels "
        + f"x {layout.inner} inner"
        + (f", in the longest of {layout.runs.number} runs" if layout.runs else ""),
        **backends.prepare(plan, backend).describe(),
        "saved": f"{math.prod(setup.statistics_shape) * FLOAT64.itemsize} bytes of statistics",
        "copied": "; ".join(copies) or "nothing",
    }
    return "\n".join(f"{heading + ':':9}{text}" for heading, text in lines.items())
