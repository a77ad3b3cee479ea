"""What PyTorch is doing around a call. Every question that needs its private API is asked here."""

import functools
import traceback
from collections.abc import Callable
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace
from torch.nn.modules import module as _module
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

F = TypeVar("F", bound=Callable[..., Any])
Guard = Callable[[tuple[Any, ...]], bool]

_C: Any = torch._C
_PLAIN_TYPES = (Tensor, nn.Parameter)
_DEVICES = ("cpu", "cuda")

is_compiling = torch.compiler.is_compiling
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled
_function_modes: Callable[[], int] = _C._len_torch_function_stack
_is_tracing: Callable[[], bool] = _C._is_tracing
_transforms: Callable[[], bool] = _C._are_functorch_transforms_active
_graph_task: Callable[[], int] = _C._current_graph_task_id


def needs_standard_operators() -> bool:
    """Whether a graph is being recorded for export, or a function mode is watching."""
    if is_compiling():
        # In 2.11 the compiler takes `is_exporting()` for true, whatever this flag of its says.
        return torch.compiler._is_exporting_flag
    if _function_modes():
        modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
        # A default device is a mode too, but changes nothing here.
        if not all(isinstance(mode, DeviceContext) for mode in modes):
            return True
    return _is_tracing() or _symbolic_trace.is_fx_symbolic_tracing()


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _transforms() or forward_ad._current_level >= 0


def is_ordinary() -> bool:
    """Whether operations simply run: nothing traces, transforms or intercepts them."""
    return not (
        is_compiling()
        or _is_tracing()
        or _transforms()
        or forward_ad._current_level >= 0
        or dispatch_modes()
        or _function_modes()
    )


def is_routine() -> bool:
    """Whether it is also a first run, and not checkpointing's second."""
    return is_ordinary() and _graph_task() == -1


def is_recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as activation checkpointing's does."""
    return not is_compiling() and _graph_task() != -1


def next_node_number() -> int:
    """Autograd counts the nodes that each thread makes."""
    number: int = _C._autograd._get_sequence_nr()
    return number


def recomputed_node_number() -> int:
    """Of the node whose backward pass has started this forward pass, directly or through others."""
    node = _C._current_autograd_node()
    # Nested reentrant checkpoints make new nodes, but the first one's frame is still on the stack.
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is torch.autograd.function.BackwardCFunction.apply.__code__:
            node = frame.f_locals["self"]
    number: int = -1 if node is None else node._sequence_nr()
    return number


def saved_tensors_hooks() -> Any:
    """The pair that is in force, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def is_checkpointing() -> bool:
    hooks = saved_tensors_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def constant_padding(t: Tensor) -> tuple[Any, list[int]]:
    """If `F.pad` made `t` from a node's first output, that node and the widths."""
    node: Any = t.grad_fn
    if type(node).__name__ != "ConstantPadNdBackward0" or node.next_functions[0][1]:
        return None, []
    # Negative widths come back as unsigned.
    return node.next_functions[0][0], [w - (w >= 2**63) * 2**64 for w in node._saved_pad]


def process_group(name: str) -> Any:
    return _C._distributed_c10d._resolve_process_group(name)


@functools.cache
def _plain_keys(device: torch.device) -> set[int]:
    """The dispatch keys of tensors that are nothing but their memory."""
    keys = set()
    for inference in (False, True) if device.type in _DEVICES else ():
        with torch.inference_mode(inference), _disable_current_modes():
            keys.add(_C._dispatch_keys(torch.empty(0, device=device)).raw_repr())
    return keys


def fingerprint(tensors: tuple[Any, ...], key: list[Any]) -> tuple[Any, ...] | None:
    """`key` and all that a plan takes from its tensors. None unless they are plain memory."""
    for t in tensors:
        if t is None:
            key.append(None)
        elif type(t) in _PLAIN_TYPES and _C._dispatch_keys(t).raw_repr() in _plain_keys(t.device):
            key += t.shape, t.stride(), t.dtype, t.device
        else:
            return None
    return tuple(key)


def guard(tensors: tuple[Any, ...]) -> Guard:
    """A check that tensors in the same places are like these in all but their values."""
    places = [i for i, t in enumerate(tensors) if t is not None]
    pick = itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))
    check = _C._dynamo.guards.TensorGuards(
        *pick(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return lambda others: check(*pick(others))


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """On the CPU it is the compiler's own, which spares the dispatcher."""
    if device.type == "cpu":
        return functools.partial(_C._dynamo.guards._empty_strided_cpu, shape, strides, dtype)
    like = torch.empty(0, dtype=dtype, device=device)
    return functools.partial(like.new_empty_strided, shape, strides)


def is_plain(t: Any) -> bool:
    """What `fingerprint` asks of a tensor, in a form that `torch.compile` can trace."""
    return (
        type(t) in _PLAIN_TYPES
        and t.device.type in _DEVICES
        and t.layout == torch.strided
        and not t.is_nested
    )


def output_format(x: Tensor) -> torch.memory_format:
    """The one that PyTorch's batch norm gives its output."""
    if x.is_contiguous():
        return torch.contiguous_format
    last = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return last if x.is_contiguous(memory_format=last) else suggest_memory_format(x)


def runs_only_forward(module: nn.Module) -> bool:
    """Whether calling the module is just calling its class's `forward`."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
        or type(module).__call__ is not nn.Module.__call__
    )


def constant_under_compile(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def convolves_as_usual(layer: Any) -> bool:
    """A subclass can keep `forward`, and still change its weight on the way."""
    return bool(layer._conv_forward.__module__ == nn.Conv2d.__module__)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python that PyTorch puts before its forward and backward."""
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply
