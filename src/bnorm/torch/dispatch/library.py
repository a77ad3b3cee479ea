"""The kernels as custom operators, for `torch.compile` and dispatch modes.

An operator costs more per call than all the rest, so eager calls go around them. They change no
input, since autograd cannot be registered for one that does: the new running statistics are
results. An absent result is an empty tensor.
"""

import math
from typing import Any

import torch
from torch import Tensor

from bnorm.core import checks, options
from bnorm.core.call import saved_fields
from bnorm.core.layout import dense_strides
from bnorm.core.options import Options
from bnorm.core.plan import gate_bytes
from bnorm.torch.dispatch import autograd, devices, engine, first_runs, keeping, masks, operands
from bnorm.torch.options import BIAS, COUNT, MASK, MEAN, RESIDUAL, VAR, WEIGHT, Act, Settings, X

_SCHEMA_TYPES = {
    bool: "bool",
    str: "str",
    int | None: "int?",
    tuple[float, float] | None: "float[]?",
}
_SETTINGS = (
    "bool training, int[] axis, str activation, float[] constants, bool keeps_output, "
    "str backend, bool saves_like_pytorch, str group, int ranks, "
    + ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in options.TYPES.items())
)
_FORWARD = (
    "(Tensor x, Tensor? mask, Tensor? residual, Tensor? mean, Tensor? var, Tensor? weight, "
    "Tensor? bias, Tensor? count, Tensor? momentum_tensor, float momentum, float eps, "
    f"Tensor? limits, bool stores_z, bool stores_gate, {_SETTINGS}) "
    f"-> ({', '.join(['Tensor'] * 7)})"
)
_BACKWARD = (
    "(Tensor x, Tensor? mask, Tensor? residual, Tensor? z, Tensor? gate, Tensor dy, "
    "Tensor statistics, bool[] wanted, ScalarType x_dtype, ScalarType residual_dtype, "
    f"ScalarType weight_dtype, ScalarType bias_dtype, int[] order, {_SETTINGS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
_RUNNING = (MEAN, VAR, COUNT)
# The positions of the forward operator's arguments that follow a call's tensors.
_MOMENTUM_TENSOR, _MOMENTUM, _EPS, _LIMITS = range(8, 12)
_STORES_Z, _STORES_GATE, _FORWARD_SETTINGS = range(12, 15)


def _flatten_settings(s: Settings) -> tuple[Any, ...]:
    """The settings as the operators' arguments, in the order of `_SETTINGS`."""
    name, constants, _, keeps_output = s.activation or Act("")
    own = s.backend, s.saves_like_pytorch, s.group, s.ranks
    chosen = [list(v) if isinstance(v, tuple) else v for v in s.options.without_limits()]
    return s.training, list(s.axis), name, list(constants), keeps_output, *own, *chosen


def _unflatten_settings(
    training: bool,
    axis: Any,
    name: str,
    constants: Any,
    keeps_output: bool,
    backend: str,
    saves_like_pytorch: bool,
    group: str,
    ranks: int,
    *chosen: Any,
) -> Settings:
    """Rebuild the settings from the arguments that `_flatten_settings` has made of them."""
    activation = Act(name, tuple(constants), None, keeps_output) if name else None
    own = backend, saves_like_pytorch, group, ranks
    plain: list[Any] = [tuple(value) if isinstance(value, list) else value for value in chosen]
    return Settings(training, tuple(axis), activation, *own, Options(*plain))


def _none_as_empty(results: Any, x: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(0) if result is None else result for result in results)


def _empty_like(x: Tensor, order: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return x.new_empty_strided(x.shape, dense_strides(tuple(x.shape), order), dtype=dtype)


def _order(x: Tensor, settings: Settings) -> tuple[int, ...]:
    return operands.output_order(tuple(x.shape), x.stride(), settings)


def _with_cloned_statistics(arguments: tuple[Any, ...], settings: Settings) -> tuple[Any, ...]:
    """The call's tensors, with clones of the running statistics if the kernel will update them."""
    return tuple(
        t.clone(memory_format=torch.contiguous_format)
        if settings.training and i in _RUNNING and t is not None
        else t
        for i, t in enumerate(arguments[:_MOMENTUM_TENSOR])
    )


def _with_first_run_statistics(arguments: tuple[Any, ...], settings: Settings) -> tuple[Any, ...]:
    """The arguments, with the running statistics of the first run if the result depends on them."""
    reads = settings.mode == "online" or settings.in_effect.renorm is not None
    if not reads or arguments[MEAN] is None:
        return arguments
    found = first_runs.in_compiled_code([arguments[i] for i in _RUNNING], settings)
    replaced = dict(zip(_RUNNING, found, strict=True))
    return tuple(replaced.get(i, argument) for i, argument in enumerate(arguments))


def _updated(tensors: tuple[Any, ...], settings: Settings) -> list[Any]:
    return [tensors[i] if settings.training else None for i in _RUNNING]


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    settings, stored = (
        _unflatten_settings(*arguments[_FORWARD_SETTINGS:]),
        arguments[_STORES_Z:_FORWARD_SETTINGS],
    )
    engine.check_storage(dict(zip(engine.FORWARD_INPUTS, arguments, strict=False)))
    tensors = _with_cloned_statistics(_with_first_run_statistics(arguments, settings), settings)
    if tensors[MASK] is None:
        masks.check_unmasked(arguments[MEAN:COUNT])
    prepared = engine.forward((settings, stored), tensors, None, settings, lambda *_: None, stored)
    if prepared is None:
        why = devices.obstacle(tensors[X].device, settings.backend) or "call bnorm.torch.batch_norm"
        raise ValueError(f"bnorm::batch_norm has no kernel for these tensors; {why}")
    momentum = arguments[_MOMENTUM]
    if arguments[_MOMENTUM_TENSOR] is not None:
        momentum = prepared.momentum(arguments[_MOMENTUM_TENSOR], tensors[X])
    limits = None
    if settings.in_effect.renorm is not None:
        given = arguments[_LIMITS]
        limits = checks.limits(
            "renorm", settings.options.renorm if given is None else given.tolist()
        )
    y, z, gate, statistics = prepared.call.run(tensors, arguments[_EPS], momentum, *limits or ())
    statistics = torch.as_tensor(statistics, device=y.device)
    return _none_as_empty([y, z, gate, statistics, *_updated(tensors, settings)], y)


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, settings = arguments[X], _unflatten_settings(*arguments[_FORWARD_SETTINGS:])
    order, dtype = _order(x, settings), operands.output_dtype(x, arguments[RESIDUAL])
    z = _empty_like(x, order, dtype) if arguments[_STORES_Z] else None
    gate = None
    if arguments[_STORES_GATE]:
        size = gate_bytes(x.numel(), devices.serving(x.device, settings.backend))
        gate = x.new_empty(size, dtype=torch.uint8)
    channels = math.prod(x.shape[axis] for axis in settings.axis)
    if (ghost := settings.in_effect.ghost) is not None:
        channels *= torch.sym_max(x.shape[0] // ghost, 1)  # type: ignore[no-untyped-call]
    statistics = x.new_empty((saved_fields(settings.in_effect), channels), dtype=torch.float64)
    running = _updated(_with_cloned_statistics(arguments, settings), settings)
    return _none_as_empty([_empty_like(x, order, dtype), z, gate, statistics, *running], x)


def _request(wanted: Any, *rest: Any) -> engine.BackwardRequest:
    """Build the request from those arguments of the backward operator that follow its tensors."""
    dtypes = tuple(dtype if want else None for dtype, want in zip(rest, wanted, strict=False))
    order, *settings = rest[len(wanted) :]
    return engine.request(dtypes, tuple(order), _unflatten_settings(*settings))


def _backward(
    x: Tensor, mask: Any, residual: Any, z: Any, gate: Any, dy: Tensor, statistics: Any, *rest: Any
) -> tuple[Tensor, ...]:
    request, device = _request(*rest), statistics.device
    statistics = statistics.double().contiguous()
    if statistics.dim() != 2:
        raise ValueError(f"statistics has shape {tuple(statistics.shape)}, but needs two axes")
    if device != x.device:
        raise RuntimeError(f"expected all tensors to be on the same device as x, {x.device}")
    if devices.serving(device, request.settings.backend) != "triton":
        statistics = statistics.numpy()
    results = engine.backward((x, mask, residual, z, gate, dy, statistics), request)
    if results is None:
        why = devices.obstacle(device, request.settings.backend)
        problem = f"has no kernel: {why}" if why else "takes only plain tensors on one device"
        raise ValueError(f"bnorm::batch_norm_backward {problem}")
    return _none_as_empty(results, x)


def _fake_backward(
    x: Tensor, mask: Any, residual: Any, z: Any, gate: Any, dy: Tensor, statistics: Any, *rest: Any
) -> tuple[Tensor, ...]:
    request = _request(*rest)
    channels = [dy.shape[axis] for axis in request.settings.axis]
    tensors = [dtype and _empty_like(dy, request.order, dtype) for dtype in request.dtypes[:2]]
    vectors = [dtype and dy.new_empty(channels, dtype=dtype) for dtype in request.dtypes[2:]]
    return _none_as_empty(tensors + vectors, x)


forward_op = torch.library.custom_op(
    "bnorm::batch_norm", _forward, mutates_args=(), schema=_FORWARD
)
backward_op = torch.library.custom_op(
    "bnorm::batch_norm_backward", _backward, mutates_args=(), schema=_BACKWARD
)
forward_op.register_fake(_fake_forward)
backward_op.register_fake(_fake_backward)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    settings, tensors = _unflatten_settings(*inputs[_FORWARD_SETTINGS:]), inputs[:_MOMENTUM_TENSOR]
    y, z, gate, statistics, *running = output
    ctx.mark_non_differentiable(gate, statistics, *running, *([] if inputs[_STORES_Z] else [z]))
    stored = inputs[_STORES_Z], inputs[_STORES_GATE]
    kept = keeping.Keeping(tensors, _order(inputs[X], settings), settings, stored)
    kept.keep(ctx, tensors, [y, z, gate, statistics], inputs[_EPS])
    ctx.set_materialize_grads(False)


def _through_op(tensors: tuple[Any, ...], request: engine.BackwardRequest) -> list[Any]:
    wanted = [dtype is not None for dtype in request.dtypes]
    dtypes = [dtype or torch.float32 for dtype in request.dtypes]
    results = backward_op(
        *tensors, wanted, *dtypes, list(request.order), *_flatten_settings(request.settings)
    )
    return [result if want else None for result, want in zip(results, wanted, strict=True)]


def _gradients(ctx: Any, dy: Tensor | None, dz: Tensor | None, *_: Any) -> tuple[Any, ...]:
    places = X, RESIDUAL, WEIGHT, BIAS
    needed = tuple(ctx.needs_input_grad[i] for i in places)
    found = dict(zip(places, autograd.backward(ctx, dy, dz, needed, _through_op), strict=True))
    return tuple(map(found.get, range(len(ctx.needs_input_grad))))


forward_op.register_autograd(_gradients, setup_context=_setup)


def arguments(
    tensors: tuple[Any, ...], momentum: Any, eps: float, settings: Settings
) -> tuple[Any, ...]:
    """The arguments that `forward_op` takes for this call."""
    momenta = (momentum, 0.0) if isinstance(momentum, Tensor) else (None, momentum)
    stored = keeping.stores_z_and_gate(
        tensors, settings, devices.serving(tensors[X].device, settings.backend)
    )
    limits = None
    if (pair := settings.options.renorm) is not None:
        # As factors of a tensor they stay variables of a compiled graph.
        limits = torch.stack([torch.ones((), dtype=torch.float64, device="cpu") * v for v in pair])
    return *tensors, *momenta, eps, limits, *stored, *_flatten_settings(settings)


def forward(tensors: tuple[Any, ...], momentum: Any, eps: float, settings: Settings) -> Tensor:
    """Run the call through `forward_op`, and copy the new running statistics to their buffers."""
    y, _, _, _, *running = forward_op(*arguments(tensors, momentum, eps, settings))
    for i, updated in zip(_RUNNING, running, strict=True):
        if settings.training and not settings.options.paused and tensors[i] is not None:
            tensors[i].copy_(updated)
    return y  # type: ignore[no-any-return]
