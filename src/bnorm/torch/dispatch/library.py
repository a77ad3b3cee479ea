"""The kernels as custom operators, for `torch.compile` and dispatch modes.

An operator costs more per call than all the rest, so eager calls go around them. They change no
input, since autograd cannot be registered for one that does: the new running statistics are
results. An absent result is an empty tensor.

A compiled backward pass may run a forward operator again, and would save its inputs for that. So in
compiled code the running statistics are inputs only if the result depends on them. Otherwise the
operator measures the batch, and the graph makes the update.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bnorm.core import checks, options
from bnorm.core.call import saved_fields
from bnorm.core.layout import dense_strides
from bnorm.core.options import Options
from bnorm.core.plan import gate_bytes
from bnorm.torch import context
from bnorm.torch.dispatch import autograd, devices, engine, first_runs, keeping, operands, updates
from bnorm.torch.options import BIAS, MASK, MEAN, RESIDUAL, WEIGHT, Act, Settings, X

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
    "Tensor? limits, bool stores_z, bool stores_gate, bool measures, bool asks_if_first, "
    f"{_SETTINGS}) -> ({', '.join(['Tensor'] * 8)})"
)
_BACKWARD = (
    "(Tensor x, Tensor? mask, Tensor? residual, Tensor? z, Tensor? gate, Tensor dy, "
    "Tensor statistics, bool[] wanted, ScalarType x_dtype, ScalarType residual_dtype, "
    f"ScalarType weight_dtype, ScalarType bias_dtype, int[] order, {_SETTINGS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
_RECALL = (
    "(Tensor mean, Tensor var, Tensor? count, Tensor? mask, Tensor? limits, bool reads) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
# The positions of the forward operator's arguments that follow a call's tensors.
_MOMENTUM_TENSOR, _MOMENTUM, _EPS, _LIMITS = range(8, 12)
_STORES_Z, _STORES_GATE, _MEASURES, _ASKS_IF_FIRST, _FORWARD_SETTINGS = range(12, 17)


class NoKernelError(ValueError):
    """An operator cannot run its call. Outside a compiled graph, standard operators still can."""


def _flatten_settings(s: Settings) -> tuple[Any, ...]:
    """The settings as the operators' arguments, in the order of `_SETTINGS`."""
    name, constants, _, keeps_output = s.activation or Act("")
    own = s.backend, s.saves_like_pytorch, s.group, s.ranks
    chosen = [list(v) if isinstance(v, tuple) else v for v in s.options.without_limits()]
    return s.training, list(s.axis), name, list(constants), keeps_output, *own, *chosen


def _unflatten_settings(flat: Sequence[Any]) -> Settings:
    """Rebuild the settings from the arguments that `_flatten_settings` has made of them."""
    training, axis, name, constants, keeps_output, *rest = flat
    backend, saves_like_pytorch, group, ranks, *chosen = rest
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


def _to_update(arguments: tuple[Any, ...], settings: Settings) -> tuple[Any, ...]:
    """The call's tensors, with clones of the running statistics, or with new ones if it measures.

    With a count of 0, an update leaves the batch's own statistics in those.
    """
    x, mask, residual, mean, var, weight, bias, count = arguments[:_MOMENTUM_TENSOR]
    if arguments[_MEASURES]:
        count = x.new_zeros([x.shape[axis] for axis in settings.axis], dtype=torch.float64)
        mean, var = updates.unmeasured(count)
    elif settings.training:
        mean, var, count = (
            t if t is None else t.clone(memory_format=torch.contiguous_format)
            for t in (mean, var, count)
        )
    return x, mask, residual, mean, var, weight, bias, count


def _updated(tensors: tuple[Any, ...], settings: Settings) -> list[Any]:
    return updates.running_of(tensors) if settings.training else [None] * 3


@torch.library.custom_op("bnorm::batch_norm", mutates_args=(), schema=_FORWARD)
def forward_op(*arguments: Any) -> tuple[Tensor, ...]:
    settings = _unflatten_settings(arguments[_FORWARD_SETTINGS:])
    stored = arguments[_STORES_Z], arguments[_STORES_GATE]
    if not arguments[_MEASURES]:  # The running statistics are cloned before the engine sees them.
        engine.check_storage(dict(zip(engine.FORWARD_INPUTS, arguments, strict=False)))
    tensors, is_first = _to_update(arguments, settings), None
    if arguments[_ASKS_IF_FIRST]:
        _, answer = first_runs.in_compiled_code((), (tensors[MASK], None))
        is_first = tensors[X].new_full((), answer, dtype=torch.bool)
    prepared = engine.forward((settings, stored), tensors, None, settings, lambda *_: None, stored)
    momentum = arguments[_MOMENTUM]
    if prepared and arguments[_MOMENTUM_TENSOR] is not None:
        momentum = prepared.momentum(arguments[_MOMENTUM_TENSOR], tensors[X])
    scalars = [arguments[_EPS], momentum]
    if settings.in_effect.renorm is not None:
        given = arguments[_LIMITS]
        limits = settings.options.renorm if given is None else given.tolist()
        scalars += checks.limits("renorm", limits) or ()
    results = engine.run_or_give_up(prepared and prepared.call, settings, tensors, *scalars)
    if results is None:
        why = devices.obstacle(tensors[X].device, settings.backend) or "call bnorm.torch.batch_norm"
        raise NoKernelError(f"bnorm::batch_norm has no kernel for these tensors; {why}")
    y, z, gate, statistics = results
    statistics = torch.as_tensor(statistics, device=y.device)
    return _none_as_empty([y, z, gate, statistics, *_updated(tensors, settings), is_first], y)


@forward_op.register_fake
def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, settings = arguments[X], _unflatten_settings(arguments[_FORWARD_SETTINGS:])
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
    running = _updated(_to_update(arguments, settings), settings)
    is_first = x.new_empty((), dtype=torch.bool) if arguments[_ASKS_IF_FIRST] else None
    y = _empty_like(x, order, dtype)
    return _none_as_empty([y, z, gate, statistics, *running, is_first], x)


def _request(wanted: Any, *rest: Any) -> engine.BackwardRequest:
    """Build the request from those arguments of the backward operator that follow its tensors."""
    dtypes = tuple(dtype if want else None for dtype, want in zip(rest, wanted, strict=False))
    order, *settings = rest[len(wanted) :]
    return engine.request(dtypes, tuple(order), _unflatten_settings(settings))


@torch.library.custom_op("bnorm::batch_norm_backward", mutates_args=(), schema=_BACKWARD)
def backward_op(
    x: Tensor, mask: Any, residual: Any, z: Any, gate: Any, dy: Tensor, statistics: Any, *rest: Any
) -> tuple[Tensor, ...]:
    request, device = _request(*rest), statistics.device
    statistics = statistics.double().contiguous()
    if statistics.dim() != 2:
        raise ValueError(f"statistics has shape {tuple(statistics.shape)}, but needs two axes")
    if device != x.device:
        raise RuntimeError(f"expected all tensors to be on the same device as x, {x.device}")
    if not devices.abilities(device, request.settings.backend).is_for_gpus:
        statistics = statistics.numpy()
    results = engine.backward((x, mask, residual, z, gate, dy, statistics), request)
    if results is None:
        why = devices.obstacle(device, request.settings.backend)
        problem = f"has no kernel: {why}" if why else "takes only plain tensors on one device"
        raise NoKernelError(f"bnorm::batch_norm_backward {problem}")
    return _none_as_empty(results, x)


@backward_op.register_fake
def _fake_backward(
    x: Tensor, mask: Any, residual: Any, z: Any, gate: Any, dy: Tensor, statistics: Any, *rest: Any
) -> tuple[Tensor, ...]:
    request = _request(*rest)
    channels = [dy.shape[axis] for axis in request.settings.axis]
    tensors = [dtype and _empty_like(dy, request.order, dtype) for dtype in request.dtypes[:2]]
    vectors = [dtype and dy.new_empty(channels, dtype=dtype) for dtype in request.dtypes[2:]]
    return _none_as_empty(tensors + vectors, x)


@torch.library.custom_op("bnorm::first_run", mutates_args=(), schema=_RECALL)
def recall_op(
    mean: Tensor, var: Tensor, count: Any, mask: Any, limits: Any, reads: bool
) -> tuple[Tensor, ...]:
    running, is_first = first_runs.in_compiled_code((mean, var, count) * reads, (mask, limits))
    return _recalled(running or (mean, var, count), is_first)


def _recalled(running: Any, is_first: bool) -> tuple[Tensor, ...]:
    copies = _none_as_empty([t if t is None else t.clone() for t in running], running[0])
    return *copies, running[0].new_full((), is_first, dtype=torch.bool)


recall_op.register_fake(lambda *arguments: _recalled(arguments[:3], True))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    settings, tensors = _unflatten_settings(inputs[_FORWARD_SETTINGS:]), inputs[:_MOMENTUM_TENSOR]
    y, z, gate, statistics, *running = output
    ctx.mark_non_differentiable(gate, statistics, *running, *([] if inputs[_STORES_Z] else [z]))
    stored = inputs[_STORES_Z], inputs[_STORES_GATE]
    kept = keeping.Keeping(tensors, _order(inputs[X], settings), settings, stored)
    kept.keep(ctx, tensors, [y, z, gate, statistics], inputs[_EPS])
    ctx.set_materialize_grads(False)


def _through_op(tensors: tuple[Any, ...], request: engine.BackwardRequest) -> list[Any] | None:
    wanted = [dtype is not None for dtype in request.dtypes]
    dtypes = [dtype or torch.float32 for dtype in request.dtypes]
    settings = _flatten_settings(request.settings)
    try:
        results = backward_op(*tensors, wanted, *dtypes, list(request.order), *settings)
    except NoKernelError:
        return None
    return [result if want else None for result, want in zip(results, wanted, strict=True)]


def _gradients(ctx: Any, dy: Tensor | None, dz: Tensor | None, *_: Any) -> tuple[Any, ...]:
    places = X, RESIDUAL, WEIGHT, BIAS
    needed = tuple(ctx.needs_input_grad[i] for i in places)
    found = dict(zip(places, autograd.backward(ctx, dy, dz, needed, _through_op), strict=True))
    return tuple(map(found.get, range(len(ctx.needs_input_grad))))


forward_op.register_autograd(_gradients, setup_context=_setup)


def _limits(settings: Settings) -> Tensor | None:
    """The limits of `renorm`. As factors of a tensor they stay variables of a compiled graph."""
    if (pair := settings.options.renorm) is None:
        return None
    return torch.stack([torch.ones((), dtype=torch.float64, device="cpu") * v for v in pair])


def arguments(
    tensors: tuple[Any, ...],
    momentum: Any,
    eps: float,
    settings: Settings,
    measures: bool = False,
    asks_if_first: bool = False,
) -> tuple[Any, ...]:
    """The arguments that `forward_op` takes for this call."""
    momenta = (momentum, 0.0) if isinstance(momentum, Tensor) else (None, momentum)
    backend = devices.serving(tensors[X].device, settings.backend)
    flags = *keeping.stores_z_and_gate(tensors, settings, backend), measures, asks_if_first
    return *tensors, *momenta, eps, _limits(settings), *flags, *_flatten_settings(settings)


def recalled(
    tensors: tuple[Any, ...], settings: Settings, reads: bool
) -> tuple[tuple[Any, ...], Tensor]:
    """For compiled code, the tensors with copies of the statistics, and whether to keep an update.

    In a recomputation there is none to keep. If the call `reads` them, they are the first run's.
    """
    running = updates.running_of(tensors)
    *copies, is_first = recall_op(*running, tensors[MASK], _limits(settings), reads)
    return updates.with_running(tensors, copies), is_first


def forward(
    tensors: tuple[Any, ...], counter: Any, momentum: Any, eps: float, settings: Settings
) -> Tensor:
    """Run the call through `forward_op`, update the running statistics, and count the batch."""
    y: Tensor
    running, is_compiled = updates.running_of(tensors), context.is_compiling()
    is_first: Any = None
    needs_old = settings.reads_statistics or settings.options.pooled or settings.options.paused
    if is_compiled and tensors[MEAN] is not None and not needs_old:
        rest = updates.with_running(tensors, [None] * 3), 0.0, eps
        measuring = settings.with_options(skip_nonfinite=False)
        y, *_, mean, var, count, is_first = forward_op(*arguments(*rest, measuring, True, True))
        batch = [t.reshape(tensors[MEAN].shape) for t in (mean, var, count)]
        takes = is_first & (batch[2] > 0)
        updates.blend(running, batch[:2], momentum, takes, settings.options.skip_nonfinite)
        if counter is not None:
            counter.add_(is_first)
        return y
    given = tensors
    if is_compiled and tensors[MEAN] is not None:
        given, is_first = recalled(tensors, settings, settings.reads_statistics)
    asks = is_compiled and is_first is None
    y, _, _, _, *new, _ = forward_op(*arguments(given, momentum, eps, settings, False, asks))
    updates.commit(tensors, updates.with_running(tensors, new), counter, is_first, settings)
    return y
