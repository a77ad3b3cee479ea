"""Each kind of call on the kernels, checked and remembered. Nothing here knows of autograd."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from bnorm import backends
from bnorm.core import checks
from bnorm.core.cache import REMEMBERED, Cache
from bnorm.core.formulas import Moments, Statistics
from bnorm.core.layout import memory_order
from bnorm.core.plan import Step
from bnorm.torch import context, devices, operands
from bnorm.torch.call import Call, Like
from bnorm.torch.options import RESIDUAL, Options, X

_FORWARD_INPUTS = ("x", "mask", "residual", "mean", "var", "weight", "bias", "count")
_BACKWARD_INPUTS = ("x", "mask", "residual", "z", "dy")
_GRADIENTS = ("dx", "dresidual", "dweight", "dbias")


def forward_results(tensors: tuple[Any, ...], options: Options, z: bool) -> dict[str, Like | None]:
    x, channels = tensors[X], 1
    for axis in options.axis:
        channels *= x.shape[axis]
    y = tuple(x.shape), operands.output_dtype(x, tensors[RESIDUAL])
    statistics = (len(Statistics._fields), channels), torch.float64
    return {"y": y, "z": y if z else None, "statistics": statistics}


_calls: Cache[Hashable, Call] = Cache(REMEMBERED)


def _new_call(
    key: Hashable,
    step: Step,
    inputs: dict[str, Any],
    results: dict[str, Like | None],
    order: tuple[int, ...],
    options: Options,
) -> Call | None:
    """None if its kernels cannot be built, and standard operators may serve instead."""
    device = inputs["x"].device
    if options.ranks == 1 and devices.backend_for(device, options.backend) is None:
        return None
    try:
        return _calls.keep(key, Call(step, inputs, results, order, options))
    except backends.Unavailable as error:
        devices.give_up(device, options.backend, options.ranks, error)
        return None


def forward_call(tensors: tuple[Any, ...], options: Options, z: bool) -> Call | None:
    """Its `run(tensors, eps, momentum)` gives y, z and the statistics. None if no kernel suits."""
    key = context.fingerprint(tensors, [options, z])
    if key is None:
        return None
    if (call := _calls.get(key)) is None:
        operands.check(tensors, options)
        backend = devices.backend_for(tensors[X].device, options.backend, options.ranks)
        if backend is not None and operands.suit_kernels(tensors, options):
            inputs = dict(zip(_FORWARD_INPUTS, tensors, strict=True))
            order = operands.output_order(tensors[X], options.axis)
            results = forward_results(tensors, options, z)
            call = _new_call(key, "forward", inputs, results, order, options)
    return call


def backward_call(
    tensors: tuple[Any, ...],
    wanted: tuple[Like | None, ...],
    order: tuple[int, ...],
    options: Options,
) -> Call | None:
    """For x, mask, residual, z, dy and the statistics.

    Its `run(tensors, scale)` gives the wanted gradients by x, residual, weight and bias.
    """
    key = context.fingerprint(
        tensors[:-1], [options, wanted, order, tensors[-1].shape, tensors[-1].device]
    )
    if key is None:
        return None
    if (call := _calls.get(key)) is None:
        inputs = dict(zip((*_BACKWARD_INPUTS, "statistics"), tensors, strict=True))
        results = dict(zip(_GRADIENTS, wanted, strict=True))
        call = _new_call(key, "backward", inputs, results, order, options)
    return call


def output_again(
    tensors: tuple[Any, ...], like: Like, order: tuple[int, ...], options: Options
) -> Tensor:
    """From x, mask, residual and the statistics."""
    key = context.fingerprint(tensors[:-1], ["output", options, like, order])
    if key is None or tuple(tensors[X].shape) != like[0]:
        raise RuntimeError("a hook on saved tensors has returned something else than it was given")
    if (call := _calls.get(key)) is None:
        inputs = dict(zip((*_FORWARD_INPUTS[:3], "statistics"), tensors, strict=True))
        call = _calls.keep(key, Call("forward", inputs, {"y": like}, order, options, "output"))
    y: Tensor = call.run(tensors, 0.0, 0.0)[0]
    return y


def moments(x: Tensor, mask: Tensor | None, axis: int) -> Tensor | None:
    """The fields of `formulas.Moments`. None if no kernel suits."""
    options = Options(training=True, axis=(axis,))
    key = context.fingerprint((x, mask), ["moments", options])
    if (
        key is None
        or x.dtype not in operands.FLOATS
        or not devices.backend_for(x.device, options.backend)
    ):
        return None
    if (call := _calls.get(key)) is None:
        if mask is not None:
            checks.mask_shape(tuple(mask.shape), tuple(x.shape), (axis % x.dim(),))
        results: dict[str, Like | None] = {
            "moments": ((len(Moments._fields), x.shape[axis]), torch.float64)
        }
        order = memory_order(tuple(x.shape), x.stride())
        call = _new_call(key, "moments", {"x": x, "mask": mask}, results, order, options)
    return None if call is None else call.run((x, mask))[0]
