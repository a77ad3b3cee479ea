"""Converting one module, which keeps its class unless it is to be synchronized.

Choosing the modules of a model is left to `bnorm.torch.tools.conversion`.
"""

import functools
import types
from typing import Any

from torch import fx, nn
from torch.nn.modules.lazy import LazyModuleMixin

from bnorm.torch import compat
from bnorm.torch.fusion import methods
from bnorm.torch.fusion.converted import module_of
from bnorm.torch.nn import (
    foreign,
    forwards,
    graph_modules,
    handles,
    instances,
    layer_calls,
    norms,
    resets,
    reverting,
    statistics,
)
from bnorm.torch.nn.foreign import Description
from bnorm.torch.nn.handles import Conversion
from bnorm.torch.nn.layers import DROP_INS, SyncBatchNorm
from bnorm.torch.nn.recognition import is_norm, obstacle
from bnorm.utilities.cache import REMEMBERED

# How many conversions and classes are cached. They are small, and are made anew if needed again.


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
    """Register a buffer, widening a running statistic first. Assignments come here too."""
    layer = module_of(owner)
    if norms.is_trainable_norm(layer):
        tensor = statistics.admitted(layer, name, tensor)
    type(layer).register_buffer(layer, name, tensor, persistent)


def _reset(owner: Any) -> None:
    layer = module_of(owner)
    resets.reset(layer, functools.partial(type(layer).reset_running_stats, layer))


def _scriptable(owner: Any) -> Any:
    """The module that `jit.script` should compile: the layer, or a twin with PyTorch's dtypes.

    It compiles the class's own code, which cannot take mixed dtypes or options.
    """
    layer = module_of(owner)
    if used := norms.choices(layer):
        raise TypeError(f"torch.jit.script cannot compile a norm with the option {min(used)}")
    dtypes = {t.dtype for t in (layer.weight, layer.running_mean) if t is not None}
    return reverting.twin(layer) if len(dtypes) > 1 else layer


@functools.lru_cache(REMEMBERED)
def _for_norms(forward: Any, kind: str, description: Description) -> Conversion:
    """The conversion for a norm whose `kind` is "layer", "instance", "trainable" or "frozen"."""
    recipe = kind, tuple(description)
    if kind == "layer":
        method = forwards.NormForward(forward, norms.Trainable(), takes_mask=True)
    elif kind == "instance":
        method = instances.InstanceForward()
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
    """Pickle through `restore`, since a class from `_synchronized_class` cannot be imported."""
    cls = type(self)
    reduced: tuple[Any, ...] = cls.bnorm_original.__reduce_ex__(self, max(protocol, 2))
    return (restore, cls.bnorm_recipe, *reduced[2:]) if "bnorm_recipe" in vars(cls) else reduced


@functools.lru_cache(REMEMBERED)
def _synchronized_class(original: Any, kind: str, description: Description) -> type[nn.Module]:
    """A subclass of `SyncBatchNorm`, and if need be of `original`, with the original's name."""
    namespace = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__reduce_ex__": _reduce_synchronized,
        "bnorm_original": original,
        "bnorm_recipe": (original, kind, tuple(description)),
    }
    if kind == "synchronized trainable":
        method = forwards.described(original.forward, description, synchronized=True)
        namespace |= {"bnorm_norm": method.norm, "forward": method.function}
    if issubclass(original, LazyModuleMixin) and original.cls_to_become is not None:
        later: Any = DROP_INS.get(original.cls_to_become, original.cls_to_become)
        namespace["cls_to_become"] = _synchronized_class(later, kind, description)
    bases = (SyncBatchNorm, original) if _needs_base(original, description) else (SyncBatchNorm,)
    return types.new_class(original.__name__, bases, exec_body=lambda body: body.update(namespace))


def _needs_base(original: Any, description: Description) -> bool:
    """Whether the synchronized class has to derive from the original too.

    That is avoided where possible, since DistributedDataParallel refuses anything derived from
    `nn.SyncBatchNorm` on the CPU.
    """
    own = [name for name in vars(original) if name != "forward" and not name.startswith("__")]
    return original.__bases__ != (nn.SyncBatchNorm,) or description.calls_super or bool(own)


def restore(original: Any, kind: str, description: tuple[Any, ...]) -> nn.Module:
    """Make an empty converted module. Pickles call this, so its name and arguments must stay."""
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
    """The `forward` that a conversion stands for. If the class has another by then, that runs."""
    return forwards.PYTORCHS_FORWARD if kind == "layer" or foreign.is_patched(cls) else cls.forward


def _kind(described: Description | None) -> str:
    return "layer" if described is None else "frozen" if described.frozen else "trainable"


def convert_norm(module: nn.Module) -> None:
    """Convert a batch norm in place. Any other module, or one with an obstacle, is left alone."""
    if not is_norm(module) or norms.norm_of(module) is not None or obstacle(module) is not None:
        return
    kind = _kind(described := foreign.describe(module))
    forward = _own_forward(type(module), kind)
    handles.attach(module, _for_norms(forward, kind, described or Description()))


def convert_instance_norm(module: nn.Module) -> None:
    """Convert an instance norm in place. Any other module, or one with an obstacle, stays as is."""
    if (
        layer_calls.is_instance_norm(module)
        and norms.norm_of(module) is None
        and obstacle(module) is None
    ):
        handles.attach(module, _for_norms(type(module).forward, "instance", Description()))


def synchronize(module: Any, process_group: Any) -> None:
    """Make a norm that has been through `convert_norm` a `SyncBatchNorm`, by changing its class.

    If `process_group` is True, the norm keeps the group that it has.
    """
    cls = type(module)
    is_pytorchs = isinstance(module, nn.SyncBatchNorm) and obstacle(module, sync=True) is None
    if is_pytorchs and cls is nn.SyncBatchNorm:
        module.__class__ = SyncBatchNorm
    elif is_pytorchs or (norms.is_trainable_norm(module) and not isinstance(module, SyncBatchNorm)):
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
    """Give each block the rewritten methods that fuse its norms with their neighbours."""
    conversion_for: Any = functools.cache(_for_blocks)
    for block in blocks:
        if isinstance(block, fx.GraphModule):
            graph_modules.convert(block)
        else:
            handles.attach(block, conversion_for(type(block)))


def is_converted_block(module: nn.Module) -> bool:
    return handles.handle_of(module) is not None and norms.norm_of(module) is None
