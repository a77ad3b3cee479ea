"""Finding the checkpoints around a call, in the hooks on saved tensors and on Python's stack.

PyTorch has no interface for that, so this module knows the variables of `torch.utils.checkpoint`.
"""

import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import is_inference_mode_enabled

from bnorm.torch.compat import (
    all_saved_tensors_hooks,
    graph_task,
    is_forward_ad_on,
    saved_tensors_hooks,
)
from bnorm.utilities.cache import REMEMBERED, Cache


class _Worker(threading.local):
    outer: Callable[[], Any] | None = None
    """In work that a checkpoint has handed to this thread, gives the `replays.Place` around it."""


worker = _Worker()


def is_checkpoint_hook(hook: Any) -> bool:
    """Whether a hook on saved tensors is one of `torch.utils.checkpoint`'s."""
    return getattr(hook, "__module__", "") == _CHECKPOINT_MODULE


def _may_be_in_function() -> bool:
    """Autograd turns forward-mode differentiation off while a `Function`'s `forward` runs."""
    return not (is_forward_ad_on() or is_inference_mode_enabled())


def may_be_in_checkpoint() -> bool:
    """A quick test of whether a call may be inside either run of a checkpoint."""
    if graph_task() != -1 or worker.outer is not None:
        return True
    if (hooks := saved_tensors_hooks()) is None:
        return not (is_forward_ad_on() or is_inference_mode_enabled())
    return (
        hooks is NotImplemented
        or is_checkpoint_hook(hooks[0])
        or _may_be_in_function()
        or any(is_checkpoint_hook(pack) for pack, _ in all_saved_tensors_hooks())
    )


def deciding_hook() -> Any:
    """The innermost hook on saved tensors, if all calls under it have the same `checkpoints`."""
    hooks = saved_tensors_hooks()
    if type(hooks) is not tuple or not is_checkpoint_hook(hooks[0]) or _may_be_in_function():
        return None
    pack: Any = getattr(hooks[0], "__wrapped__", hooks[0])
    is_of_replay = "target_frame_ref" in pack.__code__.co_freevars
    return hooks[0] if is_of_replay or graph_task() == -1 else None


class Checkpoint(NamedTuple):
    owner: Any
    """The object that autograd keeps for it. If out of reach, a class or code for all its kind."""
    replay: Any
    """None in the first run, and otherwise a value that differs from one replay to the next."""
    kind: Literal["checkpoint", "function", "graph"]
    """A checkpoint's replay calls nothing new, where any other `Function`'s `backward` may."""


_CHECKPOINT_MODULE = "torch.utils.checkpoint"
_OF_CHECKPOINTS = ("checkpoint", "unpack_hook")
# The role of each code by its id, since hashing a code takes long.
_roles: Cache[int, tuple[weakref.ref[CodeType], str]] = Cache(REMEMBERED)


def _checkpoints_in_hooks() -> Iterator[Checkpoint]:
    """A checkpoint that is not reentrant is in the closure of the hook that packs its tensors."""
    for pack, _ in all_saved_tensors_hooks():
        if is_checkpoint_hook(pack):
            pack = getattr(pack, "__wrapped__", pack)
            cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
            if "frame" in cells:
                yield Checkpoint(cells["frame"].cell_contents, None, "checkpoint")
            elif "target_frame_ref" in cells:
                owner, replay = (cells[name].cell_contents for name in ("target_frame_ref", "gid"))
                yield Checkpoint(owner(), [replay], "checkpoint")


def _context_in(frame: FrameType) -> Any:
    """The context of a `Function` that is the frame's first argument, or None if that is none."""
    names = frame.f_code.co_varnames
    first: Any = frame.f_locals.get(names[0]) if names else None
    first = first[0] if type(first) is tuple and first else first
    # Compiled autograd passes a stand-in.
    first = first.real if type(first).__name__ == "FakeBackwardCFunction" else first
    return first if isinstance(first, torch.autograd.function.FunctionCtx) else None


def _function(ctx: Any, replay: Any) -> Checkpoint:
    cls = ctx._forward_cls
    if cls.setup_context is not torch.autograd.Function.setup_context:
        return Checkpoint(inspect.unwrap(cls.forward).__code__, replay, "function")
    if cls.__name__ == "CompiledFunction":
        return Checkpoint(ctx, replay, "graph")
    # PyTorch's reentrant checkpoint has this attribute, and so have the libraries that copy it.
    return Checkpoint(ctx, replay, "checkpoint" if hasattr(ctx, "run_function") else "function")


def may_be_repeated_by_another(owner: Any) -> bool:
    """Whether this is the context of a `Function` that is not known to repeat its own calls."""
    return hasattr(owner, "_forward_cls") and owner._forward_cls.__module__ != _CHECKPOINT_MODULE


def _role(frame: FrameType) -> str:
    """What the frame may be: the "engine", a "checkpoint", or a `Function`'s pass; or else ""."""
    code, name, first = frame.f_code, frame.f_code.co_name, frame.f_code.co_varnames[:1]
    if name == "_engine_run_backward":
        return "engine"
    if name in _OF_CHECKPOINTS and frame.f_globals.get("__name__") == _CHECKPOINT_MODULE:
        return "checkpoint"
    if "backward" in name or name == "apply":
        return "backward"
    if name != "forward" or first != ("self",):
        return "forward" if name == "forward" or first == ("ctx",) else ""
    # Some call their context `self`.
    cls = frame.f_globals.get(code.co_qualname.partition(".")[0])
    return "forward" if isinstance(cls, type) and issubclass(cls, torch.autograd.Function) else ""


def _checkpoint_in(frame: FrameType) -> Iterator[Checkpoint]:
    """Where PyTorch does not hand out its hooks, the frames that made them have the same."""
    variables = frame.f_locals
    if frame.f_code.co_name != "checkpoint":
        yield Checkpoint(variables.get("frame", Checkpoint), [variables.get("gid")], "checkpoint")
    elif "gen" in variables:
        owner = variables["gen"].gi_frame.f_locals.get("new_frame", Checkpoint)
        yield Checkpoint(owner, None, "checkpoint")


def _checkpoints_on_the_stack(is_hidden: bool) -> Iterator[Checkpoint]:
    """Reading a frame's locals keeps them alive as long as it runs, so most are left alone."""
    frame: FrameType | None = sys._getframe()
    in_backward, in_function = graph_task() != -1, _may_be_in_function()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if (known := _roles.get(id(code))) is None or known[0]() is not code:
            known = _roles.keep(id(code), (weakref.ref(code), _role(frame)))
        if not (role := known[1]):
            continue
        if role == "engine":
            return
        if role == "checkpoint" and (is_hidden or code.co_name != "checkpoint"):
            yield from _checkpoint_in(frame)
        elif role == "backward" and in_backward and (ctx := _context_in(frame)) is not None:
            yield _function(ctx, [graph_task()])
        elif role == "forward" and in_function:
            if (ctx := _context_in(frame)) is not None:
                yield _function(ctx, None)
            elif code.co_name == "forward":
                yield Checkpoint(code, None, "function")


def checkpoints() -> list[Checkpoint]:
    """The checkpoints, `Function`s and compiled graphs around this call, the innermost first.

    The list ends at the backward pass that is running, or with the first one that is replayed.
    """
    in_hooks = [*_checkpoints_in_hooks()]
    in_hooks = in_hooks[: next((i + 1 for i, c in enumerate(in_hooks) if c.replay), None)]
    replayed = [in_hooks.pop()] if in_hooks and in_hooks[-1].replay else []
    is_hidden = saved_tensors_hooks() is NotImplemented
    is_worth_a_walk = (graph_task() != -1 and not replayed) or is_hidden or _may_be_in_function()
    for found in _checkpoints_on_the_stack(is_hidden) if is_worth_a_walk else ():
        if found.replay:
            return [*in_hooks, *(replayed or [found])]
        in_hooks.append(found)
    return [*in_hooks, *replayed]
