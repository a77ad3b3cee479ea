"""The kernels as custom operators, for `torch.compile` and dispatch modes.

An operator costs more per call than all the rest, so eager calls go around them. They change no
input, since autograd cannot be registered for one that does: the new running statistics are
results. An absent result is an empty tensor.
"""

from typing import Any

import torch
from torch import Tensor

from bnorm.core.layout import dense_strides
from bnorm.torch import autograd, devices, engine, masks, operands
from bnorm.torch.options import BIAS, COUNT, MASK, MEAN, RESIDUAL, VAR, WEIGHT, Act, Options, X

_OPTIONS = (
    "bool training, bool online, int[] axis, str activation, float[] constants, bool keeps_output, "
    "bool unbiased, bool skip_nonfinite, str backend, bool as_unfused, str group, int ranks"
)
_FORWARD = (
    "(Tensor x, Tensor? mask, Tensor? residual, Tensor? mean, Tensor? var, Tensor? weight, "
    "Tensor? bias, Tensor? count, Tensor? momentum_tensor, float momentum, float eps, "
    f"bool stores_z, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_BACKWARD = (
    "(Tensor x, Tensor? mask, Tensor? residual, Tensor? z, Tensor dy, Tensor statistics, "
    "bool[] wanted, ScalarType x_dtype, ScalarType residual_dtype, ScalarType weight_dtype, "
    f"ScalarType bias_dtype, int[] order, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)"
)
_RUNNING = (MEAN, VAR, COUNT)


def _flat(o: Options) -> tuple[Any, ...]:
    name, constants, _, keeps_output = o.activation or Act("")
    return o.training, o.online, list(o.axis), name, list(constants), keeps_output, *o[4:]


def _options(
    training: bool,
    online: bool,
    axis: Any,
    name: str,
    constants: Any,
    keeps_output: bool,
    *rest: Any,
) -> Options:
    activation = Act(name, tuple(constants), None, keeps_output) if name else None
    return Options(training, online, tuple(axis), activation, *rest)


def _present(results: Any, x: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(0) if result is None else result for result in results)


def _fake(x: Tensor, likes: Any, order: tuple[int, ...], tensors: int) -> list[Any]:
    """The first `tensors` results lie in `order`."""
    orders = [
        order if i < tensors else like and range(len(like[0])) for i, like in enumerate(likes)
    ]
    return [
        like and x.new_empty_strided(like[0], dense_strides(like[0], tuple(o)), dtype=like[1])
        for like, o in zip(likes, orders, strict=True)
    ]


def _with_own_running(arguments: tuple[Any, ...], options: Options) -> tuple[Any, ...]:
    return tuple(
        t.clone(memory_format=torch.contiguous_format)
        if options.training and i in _RUNNING and t is not None
        else t
        for i, t in enumerate(arguments[:8])
    )


def _updated(tensors: tuple[Any, ...], options: Options) -> list[Any]:
    return [tensors[i] if options.training else None for i in _RUNNING]


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    momentum_tensor, momentum, eps, stores_z = arguments[8:12]
    options = _options(*arguments[12:])
    tensors = _with_own_running(arguments, options)
    if tensors[MASK] is None:
        masks.check_unmasked(arguments[MEAN:COUNT])
    call = engine.forward_call(tensors, options, stores_z)
    if call is None:
        why = devices.obstacle(tensors[X].device, options.backend) or "call bnorm.torch.batch_norm"
        raise ValueError(f"bnorm::batch_norm has no kernel for these tensors; {why}")
    if momentum_tensor is not None:
        momentum = call.momentum(momentum_tensor, tensors[X])
    y, z, statistics = call.run(tensors, eps, momentum)
    return _present(
        [y, z, torch.as_tensor(statistics, device=y.device), *_updated(tensors, options)], y
    )


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, options = arguments[0], _options(*arguments[12:])
    tensors = _with_own_running(arguments, options)
    likes = list(engine.forward_results(tensors, options, arguments[11]).values())
    results = _fake(x, likes, operands.output_order(x, options.axis), 2)
    return _present([*results, *_updated(tensors, options)], x)


def _wanted(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    dy, statistics, wanted = arguments[4:7]
    shapes = [tuple(dy.shape)] * 2 + [(statistics.shape[1],)] * 2
    likes = zip(shapes, arguments[7:11], strict=True)
    return tuple(like if want else None for like, want in zip(likes, wanted, strict=True))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    statistics, options = arguments[5].double().contiguous(), _options(*arguments[12:])
    takes_tensors = devices.serving(statistics.device, options.backend) == "triton"
    tensors = (*arguments[:5], statistics if takes_tensors else statistics.numpy())
    call = engine.backward_call(tensors, _wanted(arguments), tuple(arguments[11]), options)
    if call is None:
        why = devices.obstacle(statistics.device, options.backend)
        problem = f"has no kernel: {why}" if why else "takes only plain tensors on one device"
        raise ValueError(f"bnorm::batch_norm_backward {problem}")
    return _present(call.run(tensors, 1.0), arguments[0])


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return _present(_fake(arguments[0], _wanted(arguments), tuple(arguments[11]), 2), arguments[0])


forward_op = torch.library.custom_op(
    "bnorm::batch_norm", _forward, mutates_args=(), schema=_FORWARD
)
backward_op = torch.library.custom_op(
    "bnorm::batch_norm_backward", _backward, mutates_args=(), schema=_BACKWARD
)
forward_op.register_fake(_fake_forward)
backward_op.register_fake(_fake_backward)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    options, (y, z, statistics, *running) = _options(*inputs[12:]), output
    ctx.mark_non_differentiable(statistics, *running, *([] if inputs[11] else [z]))
    order = operands.output_order(inputs[0], options.axis)
    backward = autograd.Backward(inputs[:8], order, options, inputs[11])
    backward.keep(ctx, inputs[:8], [y, z, statistics], inputs[10])
    ctx.set_materialize_grads(False)


def _through_op(tensors: tuple[Any, ...], request: autograd.Request) -> list[Any]:
    likes = request.asked
    dtypes = [like[1] if like else torch.float32 for like in likes]
    asked = [like is not None for like in likes]
    results = backward_op(*tensors, asked, *dtypes, list(request.order), *_flat(request.options))
    return [like and result.view(like[0]) for result, like in zip(results, likes, strict=True)]


def _gradients(ctx: Any, dy: Tensor | None, dz: Tensor | None, *_: Any) -> tuple[Any, ...]:
    needed = tuple(ctx.needs_input_grad[i] for i in (X, RESIDUAL, WEIGHT, BIAS))
    dx, dresidual, dweight, dbias = ctx.kept[0].run(ctx, dy, dz, needed, _through_op)
    return (
        dx,
        None,
        dresidual,
        None,
        None,
        dweight,
        dbias,
        *[None] * (len(ctx.needs_input_grad) - 7),
    )


forward_op.register_autograd(_gradients, setup_context=_setup)


def arguments(
    tensors: tuple[Any, ...], momentum: Any, eps: float, options: Options, z: bool
) -> tuple[Any, ...]:
    """Of `forward_op`."""
    momenta = (momentum, 0.0) if isinstance(momentum, Tensor) else (None, momentum)
    return *tensors, *momenta, eps, z, *_flat(options)


def forward(
    tensors: tuple[Any, ...], momentum: Any, eps: float, options: Options, z: bool
) -> Tensor:
    results = forward_op(*arguments(tensors, momentum, eps, options, z))
    for i, updated in zip(_RUNNING, results[3:], strict=True):
        if options.training and tensors[i] is not None:
            tensors[i].copy_(updated)
    y: Tensor = results[0]
    return y
