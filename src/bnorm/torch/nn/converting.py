"""How one module is converted. It keeps its class, unless it is to be synchronized."""

import functools
import types
from typing import Any

from torch import fx, nn
from torch.nn.modules.lazy import LazyModuleMixin

from bnorm.torch import compat
from bnorm.torch.fusion import methods
from bnorm.torch.fusion.run import module_of
from bnorm.torch.nn import (
    delegation,
    foreign,
    forwards,
    graph_modules,
    handles,
    norms,
    reverting,
    statistics,
)
from bnorm.torch.nn.foreign import Description
from bnorm.torch.nn.handles import Conversion
from bnorm.torch.nn.layers import DROP_INS, SyncBatchNorm

OWN_FORWARD = "it has a forward of its own; see register"
# What no module uses any more is small, and is made anew if it is needed again.
_REMEMBERED = 1024


def _train(owner: Any, *args: Any, **kwargs: Any) -> Any:
    layer = module_of(owner)
    result = type(layer).train(layer, *args, **kwargs)
    norms.keep_frozen(layer)
    return result


def _cast(owner: Any, *args: Any, **kwargs: Any) -> Any:
    layer = module_of(owner)
    before = statistics.of(layer)
    result = getattr(type(layer), compat.CAST)(layer, *args, **kwargs)
    statistics.widen(layer, before)
    return result


def _register_buffer(owner: Any, name: str, tensor: Any, persistent: bool = True) -> None:
    """Assigning to a buffer comes here too."""
    layer = module_of(owner)
    if norms.is_layer(layer):
        tensor = statistics.admitted(layer, name, tensor)
    type(layer).register_buffer(layer, name, tensor, persistent)


def _reset(owner: Any) -> None:
    layer = module_of(owner)
    statistics.reset(layer, functools.partial(type(layer).reset_running_stats, layer))


def _scriptable(owner: Any) -> Any:
    """`jit.script` compiles the class's own code, which cannot take mixed dtypes or options."""
    layer = module_of(owner)
    if used := norms.choices(layer):
        raise TypeError(f"torch.jit.script cannot compile a norm with the option {min(used)}")
    dtypes = {t.dtype for t in (layer.weight, layer.running_mean) if t is not None}
    return reverting.twin(layer) if len(dtypes) > 1 else layer


@functools.lru_cache(_REMEMBERED)
def _for_norms(forward: Any, kind: str, description: Description) -> Conversion:
    recipe = kind, tuple(description)
    if kind == "layer":
        method = forwards.Forward(forward, norms.Trainable(), takes_mask=True)
    else:
        method = forwards.described(forward, description)
    if kind == "frozen":
        attributes = {"bnorm_padding": norms.NO_PADDING}
        return Conversion({"forward": method.function}, attributes, restore, recipe)
    functions = {"forward": method.function, "train": _train, compat.CAST: _cast}
    functions |= {"register_buffer": _register_buffer, "reset_running_stats": _reset}
    functions["__prepare_scriptable__"] = _scriptable
    return Conversion(functions, norms.ATTRIBUTES, restore, recipe)


def _for_blocks(cls: type[Any]) -> Conversion:
    functions = {name: method.function for name, method in methods.reachable(cls).items()}
    return Conversion(functions, {}, restore, ("block", ()))


def _reduce_synchronized(self: Any, protocol: int) -> tuple[Any, ...]:
    cls = type(self)
    reduced: tuple[Any, ...] = cls.bnorm_original.__reduce_ex__(self, max(protocol, 2))
    return (restore, cls.bnorm_recipe, *reduced[2:]) if "bnorm_recipe" in vars(cls) else reduced


@functools.lru_cache(_REMEMBERED)
def _synchronized_class(original: Any, kind: str, description: Description) -> type[nn.Module]:
    """A subclass of the original with its name."""
    namespace = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__reduce_ex__": _reduce_synchronized,
        "bnorm_original": original,
        "bnorm_recipe": (original, kind, tuple(description)),
    }
    if kind == "synchronized trainable":
        method = forwards.described(original.forward, description, on_class=True)
        namespace |= {"bnorm_norm": method.norm, "forward": method.function}
    if issubclass(original, LazyModuleMixin) and original.cls_to_become is not None:
        later: Any = DROP_INS.get(original.cls_to_become, original.cls_to_become)
        namespace["cls_to_become"] = _synchronized_class(later, kind, description)
    bases = (SyncBatchNorm, original) if _needs_base(original, description) else (SyncBatchNorm,)
    return types.new_class(original.__name__, bases, exec_body=lambda body: body.update(namespace))


def _needs_base(original: Any, description: Description) -> bool:
    """DistributedDataParallel refuses anything derived from `nn.SyncBatchNorm` on the CPU."""
    own = [name for name in vars(original) if name != "forward" and not name.startswith("__")]
    return original.__bases__ != (nn.SyncBatchNorm,) or description.calls_super or bool(own)


def restore(original: Any, kind: str, description: tuple[Any, ...]) -> nn.Module:
    """What pickles of converted modules call. Its name and arguments must not change."""
    described = Description(*description)
    is_synchronized = kind.startswith("synchronized")
    cls: Any = _synchronized_class(original, kind, described) if is_synchronized else original
    module: nn.Module = cls.__new__(cls)
    if kind == "block":
        handles.attach(module, _for_blocks(cls))
    elif not is_synchronized:
        handles.attach(module, _for_norms(_own_forward(cls, kind), kind, described))
    return module


restore.__module__ = "bnorm.torch.classes"


def _own_forward(cls: Any, kind: str) -> Any:
    """The one that the conversion stands for. If the class has another by now, that one runs."""
    return forwards.PYTORCHS if kind == "layer" or foreign.is_patched(cls) else cls.forward


def is_norm(module: nn.Module) -> bool:
    """Whether it is a batch norm of any kind, or at least looks like one."""
    if isinstance(module, compat.BatchNormBase):
        return True
    if type(module).__module__.startswith("torch.nn.") or isinstance(
        module, compat.InstanceNormBase
    ):
        return False
    if "batchnorm" in type(module).__name__.lower() and hasattr(module, "running_mean"):
        return True
    buffers = {name for name, _ in module.named_buffers(recurse=False)}
    return {"running_mean", "running_var"} <= buffers or foreign.describe(module) is not None


def _why_not_delegating(cls: Any) -> str | None:
    _, inherited, *_ = (vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))
    if inherited not in (forwards.PYTORCHS, nn.SyncBatchNorm.forward):
        return "its base class has a forward of its own too"
    return why if isinstance(why := delegation.redirected(cls.forward), str) else None


def obstacle(module: nn.Module, *, sync: bool = False) -> str | None:
    """Why a norm cannot be converted."""
    cls, described = type(module), foreign.describe(module)
    if not isinstance(foreign.forward_of(cls), types.FunctionType):
        return "its forward is not written in Python; use the model that was not scripted"
    if "forward" in vars(module) or hasattr(module, "parametrizations"):
        return "it is parametrized, or its forward has been replaced; convert it before that"
    if taken := [name for name in norms.ATTRIBUTES if hasattr(module, name)]:
        return f"it has an attribute {taken[0]!r}, which a converted norm needs; rename that"
    if described is None:
        base = nn.SyncBatchNorm if isinstance(module, nn.SyncBatchNorm) else compat.BatchNormBase
        if cls.forward is not base.forward:
            return OWN_FORWARD
        if not forwards.is_pytorchs_own(cls.forward, base.__module__):
            return "its class has been patched; undo that"
    elif described.calls_super and (why := _why_not_delegating(cls)):
        return why
    else:
        needed = ["running_mean", "running_var", "weight", "bias", *described.then]
        needed += ["eps"] * (described.eps is None)
        if missing := [name for name in needed if not hasattr(module, name)]:
            return f"it is registered, but has no {missing[0]}"
    if isinstance(module, nn.SyncBatchNorm) and not sync:
        return "it is PyTorch's synchronized norm, which only sync=True replaces"
    return None


def way_to_register(module: nn.Module) -> str:
    """For a norm whose obstacle is `OWN_FORWARD`."""
    name = type(module).__name__
    call = f"call register({name}, calls_super=True) first"
    if not isinstance(module, compat.BatchNormBase):
        return (
            f"derive {name} from one of torch.nn's batch norms, or if its statistics never change, "
            f"call register({name}, frozen=True) first"
        )
    if _why_not_delegating(type(module)) is None:
        return call
    return f"have it normalize with super().forward of torch.nn's class, and {call}"


def _kind(described: Description | None) -> str:
    return "layer" if described is None else "frozen" if described.frozen else "trainable"


def convert_norm(module: nn.Module) -> None:
    """Any other module is left alone."""
    if not is_norm(module) or norms.norm_of(module) is not None or obstacle(module) is not None:
        return
    kind = _kind(described := foreign.describe(module))
    forward = _own_forward(type(module), kind)
    handles.attach(module, _for_norms(forward, kind, described or Description()))


def synchronize(module: Any, process_group: Any) -> None:
    """For one that `convert_norm` has seen. True leaves the group that it has."""
    cls = type(module)
    is_pytorchs = isinstance(module, nn.SyncBatchNorm) and obstacle(module, sync=True) is None
    if is_pytorchs and cls is nn.SyncBatchNorm:
        module.__class__ = SyncBatchNorm
    elif is_pytorchs or (norms.is_layer(module) and not isinstance(module, SyncBatchNorm)):
        described = foreign.describe(module) if is_pytorchs else None
        kind = _kind(described)
        description: Any = described or ()
        if (handle := handles.handle_of(module)) is not None:
            kind, description = handle.bnorm_conversion.recipe
            handle.release(module)
            del module.bnorm_is_synchronized
        original: Any = DROP_INS.get(cls, cls)
        module.__class__ = _synchronized_class(
            original, f"synchronized {kind}", Description(*description)
        )
    if isinstance(module, SyncBatchNorm) and process_group is not True:
        module.process_group = process_group


def convert_blocks(blocks: list[nn.Module]) -> None:
    conversion_for: Any = functools.cache(_for_blocks)
    for block in blocks:
        if isinstance(block, fx.GraphModule):
            graph_modules.convert(block)
        else:
            handles.attach(block, conversion_for(type(block)))


def is_converted_block(module: nn.Module) -> bool:
    return handles.handle_of(module) is not None and norms.norm_of(module) is None
