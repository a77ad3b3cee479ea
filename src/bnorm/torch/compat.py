"""The private names of PyTorch's that bnorm uses, each with a fallback on the public API.

A name that a new PyTorch lacks is replaced by its fallback, which is slower or saves less.
`BNORM_TORCH_API=public` takes all the fallbacks at once. The look-ups in a module's private tables
of parameters, buffers and children are in `tables`.
"""

import operator
import os
import pkgutil
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils.module_tracker import ModuleTracker

from bnorm.utilities import system

F = TypeVar("F", bound=Callable[..., Any])

PUBLIC_ONLY = os.environ.get("BNORM_TORCH_API") == "public"
missing: list[str] = []
"""The private names whose fallbacks are in use."""


def _private(path: str, fallback: Any = None) -> Any:
    """Look up `path`, as in "module:attribute", or note it as missing and return `fallback`."""
    try:
        if not PUBLIC_ONLY:
            return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        pass
    missing.append(path)
    return fallback


def _has(owner: object, *names: str) -> bool:
    """Whether `owner` has all these private attributes. Any that it lacks are noted as missing."""
    absent = [name for name in names if PUBLIC_ONLY or not hasattr(owner, name)]
    missing.extend(f"{type(owner).__name__}.{name}" for name in absent)
    return not absent


def _raises(function: Callable[..., Any], *arguments: Any) -> bool:
    try:
        function(*arguments)
    except RuntimeError:
        return True
    return False


def is_pytorchs_own(function: Any, name: str) -> bool:
    """Whether PyTorch has defined this Python function under that name, so that it is no patch."""
    return (
        type(function) is FunctionType
        and function.__code__.co_name == name
        and str(function.__globals__.get("__name__")).startswith("torch.nn.")
    )


NATIVE_FUNCTIONS = "_C._nn." if _private("torch._C:_nn") else "nn.functional."
DROPOUT_FUNCTIONS = "_VF." if _private("torch:_VF") else ""
"""Where in `torch` the functions lie that those of `torch.nn.functional` call."""
CHECKS_OF_SIZES = "_verify_batch_size", "_verify_spatial_size"

with torch.inference_mode(False):
    _SAMPLE = torch.zeros((), device="cpu")

# What is going on around a call.


class _WithoutTransforms(torch.autograd.Function):
    """A probe: `torch.func` refuses to apply a function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        pass


is_tracing: Callable[[], bool] = _private("torch._C:_is_tracing", vars(torch.jit)["is_tracing"])
has_transforms: Callable[[], bool] = _private(
    "torch._C:_are_functorch_transforms_active",
    lambda: not torch.compiler.is_compiling() and _raises(_WithoutTransforms.apply),
)
# The fallback cannot tell, and so sends every call through the dispatcher, where a mode sees it.
has_dispatch_modes: Callable[[], int] = _private("torch._C:_len_torch_dispatch_stack", lambda: 1)
has_function_modes: Callable[[], int] = _private(
    "torch._C:_len_torch_function_stack", lambda: torch.overrides.has_torch_function((_SAMPLE,))
)
_function_modes = _private("torch.overrides:_get_current_function_mode_stack")
_DeviceMode = _private("torch.utils._device:DeviceContext")
_tracker = ModuleTracker()
graph_task: Callable[[], int] = _private(
    "torch._C:_current_graph_task_id", lambda: 0 if _tracker.is_bw else -1
)
"""The number of the backward pass that this thread is running, or -1."""
MODULE_CALL = nn.Module.__call__
is_fx_tracing: Callable[[], bool] = _private(
    "torch.fx._symbolic_trace:is_fx_symbolic_tracing", lambda: nn.Module.__call__ is not MODULE_CALL
)
tracing_context: Callable[[], Any] = _private("torch._guards:TracingContext.try_get", lambda: True)
"""What the compiler knows of the graph that this thread is making, or None if it makes none."""
_HAS_DUAL_LEVEL = _private("torch.autograd.forward_ad:_current_level") is not None
_HAS_EXPORT_FLAG = not PUBLIC_ONLY and hasattr(torch.compiler, "_is_exporting_flag")
_HAS_PROFILER_FLAG = _private("torch.autograd.profiler:_is_profiler_enabled") is not None
_profiler: Any = torch.autograd.profiler


def has_only_device_modes() -> bool:
    """Whether the only function mode is the one that sets a default device."""
    if _function_modes is None or _DeviceMode is None:
        return False
    return all(isinstance(mode, _DeviceMode) for mode in _function_modes())


def has_dual_level() -> bool:
    """Whether forward-mode differentiation is at work."""
    if _HAS_DUAL_LEVEL:
        return forward_ad._current_level >= 0
    return not (torch.compiler.is_compiling() or _raises(forward_ad.make_dual, _SAMPLE, _SAMPLE))


def is_exporting() -> bool:
    # PyTorch 2.11's compiler takes `is_exporting()` for true, whatever the flag behind it says.
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def may_be_profiling() -> bool:
    return not _HAS_PROFILER_FLAG or _profiler._is_profiler_enabled


def allocations(recorded: Any) -> list[int]:
    """A profile's allocations in bytes, in their order. A release is a negative number."""
    events = [event for event in recorded.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def constant_under_compile(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    if PUBLIC_ONLY:
        return torch.compiler.assume_constant_result(function)  # type: ignore[no-any-return, no-untyped-call]
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# The compiler works under a lock, so one list serves all threads.
_handed_over: list[Any] = []


def _hand_over(frame: Any) -> None:
    variable = frame.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    _handed_over.append(variable.value)


def constant_for_any_module(function: F) -> F:
    """As `constant_under_compile`, for a function whose first argument may be a module. That would
    tie the graph to the very module, where blocks that are compiled one by one should share it."""
    if PUBLIC_ONLY:
        return constant_under_compile(function)
    constant_under_compile(function)

    @constant_under_compile
    def of_handed_over(*arguments: Any) -> Any:
        return function(_handed_over.pop(), *arguments)

    def of_any(module: Any, *arguments: Any) -> Any:
        if not (torch.compiler.is_dynamo_compiling() and isinstance(module, nn.Module)):
            return function(module, *arguments)
        torch._dynamo.comptime.comptime(_hand_over)
        return of_handed_over(*arguments)

    return cast("F", of_any)


outside_graphs: Callable[[F], F] = _private("torch:_disable_dynamo", torch.compiler.disable)
"""Makes a function that the compiler runs as it is. Dynamo is imported only once that is called."""
_frames = _private("torch._C:_dynamo.eval_frame")


def never_compiled(function: F) -> F:
    """As `outside_graphs`, but in place, and without ever importing Dynamo."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    if _has(_frames, "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction"):
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def forget_compiled_code(function: Any) -> None:
    """Tell the compiler that the function has new code, of which it would not notice by itself."""
    if (dynamo := sys.modules.get("torch._dynamo")) is not None:
        getattr(dynamo.variables.functions, "_spec_cache", {}).pop(function, None)
        # bnorm may be imported from within the compiler, which would crash on losing its cache.
        if not dynamo.convert_frame.compile_lock._is_owned():
            dynamo.reset_code_caches()


def without_compiled_code() -> AbstractContextManager[Any]:
    """A block in which compiled code runs eagerly, since a compiled graph would skip new hooks.

    Dynamo takes seconds to import, so the block does nothing unless that is imported already.
    """
    is_in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_in_use else nullcontext()


# Autograd.

_top_hooks = _private("torch._C:_autograd._top_saved_tensors_default_hooks")
_pop_hooks = _private("torch._C:_autograd._pop_saved_tensors_default_hooks")
_push_hooks = _private("torch._C:_autograd._push_saved_tensors_default_hooks")
if None in (_pop_hooks, _push_hooks):
    _top_hooks = None
is_forward_ad_on = _private("torch._C:_is_fwd_grad_enabled", torch.is_grad_enabled)
is_in_this_backward: Callable[[Any], bool] = _private(
    "torch._C:_will_engine_execute_node", lambda node: True
)
"""Whether the backward pass that is running comes to this node, sooner or later."""
COUNTS_VERSIONS = _has(_SAMPLE, "_version", "_base")


def saved_tensors_hooks() -> Any:
    """The pack and unpack hooks on saved tensors that are in force, or None.

    It returns `NotImplemented` if there are some, but this PyTorch does not hand them out.
    """
    if _top_hooks is not None:
        return _top_hooks(True)
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in force"):
            return None
    except RuntimeError:
        return NotImplemented


def all_saved_tensors_hooks() -> list[Any]:
    """Every pair of hooks that PyTorch hands out, including those that an inner pair hides."""
    found = []
    try:
        while _top_hooks is not None and (pair := _top_hooks(True)) is not None:
            _pop_hooks()
            found.append(pair)
    finally:
        for pair in reversed(found):
            _push_hooks(*pair)
    return found


def version(t: Tensor) -> int:
    """How often `t` has been changed in place. This and `base` need `COUNTS_VERSIONS`."""
    return t._version


def base(t: Tensor) -> Tensor:
    """The tensor that `t` is a view of, or else `t` itself."""
    return t if t._base is None else t._base


def constant_padding(t: Tensor) -> tuple[Any, list[int]]:
    """The node whose first output `F.pad` has padded to make `t`, and the widths of the padding.

    The node is None unless `t` is known to have been made in that way.
    """
    node: Any = t.grad_fn
    if type(node).__name__ != "ConstantPadNdBackward0" or node.next_functions[0][1]:
        return None, []
    if (widths := getattr(node, "_saved_pad", None)) is None:
        return None, []
    # Negative widths come back as unsigned.
    return node.next_functions[0][0], [w - (w >= 2**63) * 2**64 for w in widths]


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the Python that PyTorch puts before its forward and backward."""
    apply: Callable[..., Any] = function.apply
    if _has(function, "_backward_cls"):
        function._backward_cls.apply = function.backward
        apply = super(torch.autograd.Function, function).apply
    return apply


log_usage = _private("torch._C:_log_api_usage_once")
"""What torchvision's functions call first. It has no effect that a model could see."""
find_process_group = _private("torch._C:_distributed_c10d._resolve_process_group")
"""Finds a process group by its name. It is None if this PyTorch has no such function."""

# Tensors.

empty_on_cpu: Callable[..., Tensor] = _private(
    "torch._C:_dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)
"""Allocates a tensor from a shape, strides and a dtype. The compiler's own skips the dispatcher."""
empty_on_gpu: Callable[..., Tensor] = _private(
    "torch._C:_dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
"""Does the same on the current GPU."""
_dispatch_keys = _private("torch._C:_dispatch_keys")
without_dispatch_modes = _private("torch.utils._python_dispatch:_disable_current_modes")
SHOWS_TENSORS = _has(_SAMPLE, "_cdata") and None not in (_dispatch_keys, without_dispatch_modes)
"""Whether the two functions below work. Generated code needs them to learn how to read a tensor."""
# A search of Python's extension goes on through all of PyTorch's libraries, whatever a distribution
# has named them. On Windows it does not, and the library has to be asked itself.
_LIBRARIES = [*filter(None, [_private("torch._C:__file__"), system.library_name("torch_cpu")])]


def symbol(name: str) -> int:
    """The address of a function of PyTorch's stable C interface, or 0 if it is `missing`."""
    for library in _LIBRARIES:
        if address := system.symbol(library, name):
            return address
    if name not in missing:
        missing.append(name)
    return 0


def dispatch_keys(t: Tensor) -> int:
    return int(_dispatch_keys(t).raw_repr())


def implementation_address(t: Tensor) -> int:
    return t._cdata


_storage_address = _private("torch._C:_storage_address")
_storage_users = _private("torch._C:_storage_Use_Count")
_COUNTS_USERS = _has(_SAMPLE, "_use_count") and None not in (_storage_address, _storage_users)


def users(t: Any) -> int:
    """How many C++ references `t` has, counting that of its Python object, or 0 if not known."""
    return int(t._use_count()) if _COUNTS_USERS else 0


def has_storage_to_itself(t: Any) -> bool:
    """Whether `t`'s memory is known to be PyTorch's own, on the CPU, and in no other tensor."""
    if not (_COUNTS_USERS and t.is_cpu):
        return False
    # Memory that belongs to NumPy or to a file cannot be resized.
    return bool(_storage_users(_storage_address(t)) == 1 and t.untyped_storage().resizable())


def is_held_only_by_python(t: Any) -> bool:
    """Whether `t` has its storage to itself, and only Python refers to `t`."""
    return users(t) == 1 and has_storage_to_itself(t)


def _plain_assert(condition: Any, message: str) -> None:
    if not isinstance(condition, torch.fx.Proxy) and not condition:
        raise AssertionError(message)


assert_in_graphs: Callable[[Any, str], None] = _private("torch:_assert", _plain_assert)
"""An assertion that `torch.fx` can trace."""
assert_on_device: Callable[[Tensor, str], None] = _private("torch:_assert_async", _plain_assert)
"""An assertion that a GPU checks when it gets there, so that the host does not wait."""

# Modules.

BatchNormBase: Any = nn.BatchNorm2d.__base__
"""What the batch norms of all ranks derive from, and most other libraries' too."""
InstanceNormBase: Any = nn.InstanceNorm2d.__base__
FOLDABLE_LAYERS: Any = nn.Conv2d.__base__, nn.Linear
"""The base classes of the layers that a norm can be folded into."""
CONVOLVES = "_conv_forward"
"""The method that a convolution's `forward` calls."""
CAST, LOAD = "_apply", "_load_from_state_dict"
"""The methods through which a module is moved or cast, and given a `state_dict`."""

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [_private(f"torch.nn.modules.module:_global{name}") for name in _HOOKS]
COMPILED_CALL, OWN_CALL = "_compiled_call_impl", "_call_impl"
SHOWS_HOOKS = _has(nn.Module(), *_HOOKS, COMPILED_CALL, OWN_CALL) and None not in _GLOBAL_HOOKS
HAS_TABLES = _has(nn.Module(), "_parameters", "_buffers", "_modules")
_CHECKS_RANK = _has(nn.BatchNorm1d, "_check_input_dim")
_modules: Any = torch.nn.modules.module

hooks_in: Callable[[dict[str, Any]], Any] = operator.itemgetter(*_HOOKS)
"""Gets the tables of hooks from a module's `__dict__`. Use it only if not `are_modules_watched`."""
calls_of = operator.attrgetter("__call__", "_call_impl")
"""Gets the methods that lead from a call to `forward`, from a module's class."""
# A patch that is older than this import is not usual either.
USUAL_CALLS: Any = (None, None)
if SHOWS_HOOKS and all(map(is_pytorchs_own, calls_of(nn.Module), ("_wrapped_call_impl", OWN_CALL))):
    USUAL_CALLS = calls_of(nn.Module)
_global_hooks_in = operator.itemgetter(*(f"_global{name}" for name in _HOOKS))


def are_modules_watched() -> bool:
    """Whether a global hook or a profiler may see every call of a module."""
    return not SHOWS_HOOKS or any(_global_hooks_in(_modules.__dict__)) or may_be_profiling()


def runs_only_forward(module: Any) -> bool:
    """Whether calling the module is known to be just calling its `forward`."""
    return SHOWS_HOOKS and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
        or module._compiled_call_impl is not None
        or OWN_CALL in module.__dict__
        or type(module).__call__ is not USUAL_CALLS[0]
        or type(module)._call_impl is not USUAL_CALLS[1]
    )


def compile_whole_call(module: nn.Module, does: bool = True) -> None:
    """Keep the compiler from going straight to the module's `forward`, or let it do so again.

    It takes any key of this table for a hook, where an eager call only looks its hooks up there.
    """
    table = vars(module).get("_forward_hooks_with_kwargs", {})
    if does:
        table[-1] = True
    else:
        table.pop(-1, None)


def ranks_of(norm: Any) -> tuple[int, ...]:
    """The ranks that the norm's input may have, if it is one of PyTorch's three batch norms."""
    ranks = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}
    return next((own for cls, own in ranks.items() if isinstance(norm, cls)), ())


def check_rank(norm: Any, x: Tensor) -> None:
    """Raise if `x` has a rank that the norm's own class refuses."""
    if _CHECKS_RANK:
        norm._check_input_dim(x)
    elif (ranks := ranks_of(norm)) and x.dim() not in ranks:
        expected = " or ".join(f"{rank}D" for rank in ranks)
        raise ValueError(f"expected {expected} input (got {x.dim()}D input)")


def _keeps_methods(module: Any, *names: str) -> bool:
    """Whether nobody has overridden or patched these private methods of the module."""
    if PUBLIC_ONLY or not hasattr(module, names[0]):
        return bool(type(module).__module__.startswith("torch.nn."))
    for name in names:
        method = getattr(module, name)
        if type(method) is not MethodType or method.__self__ is not module:
            return False
        if not is_pytorchs_own(method.__func__, name):
            return False
    return True


def normalizes_instances_as_usual(norm: Any) -> bool:
    """Whether an instance norm keeps the methods that `forward` calls. A subclass may not."""
    inner = "_apply_instance_norm", "_handle_no_batch_input", "_get_no_batch_dim"
    return _keeps_methods(norm, *inner)


def convolves_as_usual(layer: Any) -> bool:
    """Whether a convolution keeps the method that `forward` calls.

    A subclass can keep `forward`, and still change its weight in that method.
    """
    return _keeps_methods(layer, CONVOLVES)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or else this one."""
    is_wrapper = type(module).__name__ == "OptimizedModule"
    return next(module.children()) if is_wrapper else module


def compiler_of(function: Any) -> Callable[[Any], Any] | None:
    """If `torch.compile` has made this function, one that compiles another in the same way."""
    if type(function) is not FunctionType or not hasattr(function, "_torchdynamo_orig_callable"):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells["self"].cell_contents if "self" in cells else None
