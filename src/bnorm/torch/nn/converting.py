"""How one module is converted. It keeps its class, unless it is to be synchronized."""

import functools
import sys
import types
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from bnorm.torch import compat, context
from bnorm.torch.fusion import methods
from bnorm.torch.fusion.eager_run import EagerRun
from bnorm.torch.fusion.run import Norm, Run, module_of
from bnorm.torch.nn import foreign, handles, norms, reverting
from bnorm.torch.nn.foreign import Description
from bnorm.torch.nn.handles import Conversion
from bnorm.torch.nn.layers import DROP_INS, SyncBatchNorm

# What no module uses any more is small, and is made anew if it is needed again.
_REMEMBERED = 1024


def _is_pytorchs_own(function: Any, module: str) -> bool:
    code = getattr(function, "__code__", None)
    return (
        code is not None
        and code.co_filename.endswith(module.rpartition(".")[2] + ".py")
        and (function.__globals__ is vars(sys.modules[module]))
    )


# None if it had been patched before this import.
_BATCH_NORM = F.batch_norm if _is_pytorchs_own(F.batch_norm, F.__name__) else None


class _Forward(methods.Replacement):
    """A converted norm's. It gives way to whoever patches the class's, or `F.batch_norm`."""

    norm: Norm

    def __init__(self, original: Any, norm: Norm, takes_mask: bool) -> None:
        super().__init__("forward", original)
        self.norm, self.flow, self._takes_mask = norm, norm.flow, takes_mask

    def applies(self, module: Any) -> bool:
        return (
            type(module).forward is self.original
            and self.original.__code__ is self._code
            and F.batch_norm is _BATCH_NORM
        )

    def call_converted(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, mask = (
            (args[0], None) if len(args) == 1 and not kwargs else _input_and_mask(*args, **kwargs)
        )
        if (mask is not None and not self._takes_mask) or not isinstance(x, Tensor):
            return self.call_original(module, args, kwargs)
        if not self.norm.accepts(module, x):
            return self.call_original(module, args, kwargs)
        if not self.norm.then:
            return self.norm.normalize(module, x, None, None, mask)
        run = EagerRun() if context.is_undisturbed() else Run()
        return run.done(self.norm.flow(run, module, x))


def _input_and_mask(input: Any = None, mask: Any = None, *, x: Any = None) -> tuple[Any, Any]:
    """PyTorch calls the first argument `input`, and other libraries `x`."""
    return x if input is None else input, mask


class _SynchronizedForward(_Forward):
    """That of a synchronized class whose original has a `forward` of its own."""

    def applies(self, module: Any) -> bool:
        return True

    def call(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call_converted(owner, args, kwargs)

    def call_original(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.original(module, *args, **kwargs)


def _train(owner: Any, *args: Any, **kwargs: Any) -> Any:
    layer = module_of(owner)
    result = type(layer).train(layer, *args, **kwargs)
    norms.keep_frozen(layer)
    return result


def _cast(owner: Any, *args: Any, **kwargs: Any) -> Any:
    layer = module_of(owner)
    before = norms.statistics_of(layer)
    result = getattr(type(layer), compat.CAST)(layer, *args, **kwargs)
    norms.widen_statistics(layer, before)
    return result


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
    if kind == "frozen":
        method = _Forward(forward, norms.Frozen(description.then, description.eps), False)
        return Conversion({"forward": method.function}, {}, restore, recipe)
    method = _Forward(forward, norms.Trainable(description.then), kind == "layer")
    functions = {"forward": method.function, "train": _train, compat.CAST: _cast}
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
        norm = namespace["bnorm_norm"] = norms.Trainable(description.then)
        namespace["forward"] = _SynchronizedForward(original.forward, norm, False).function
    bases = SyncBatchNorm, original
    return types.new_class(original.__name__, bases, exec_body=lambda body: body.update(namespace))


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
# That of PyTorch's batch norms, whatever is put in its place later.
_FORWARD = compat.BatchNormBase.forward


def _own_forward(cls: Any, kind: str) -> Any:
    return _FORWARD if kind == "layer" else cls.forward


def original_of(module: nn.Module) -> type[nn.Module]:
    """Its class, or the one that a synchronized class was made from."""
    cls = type(module)
    original: type[nn.Module] = vars(cls).get("bnorm_recipe", [cls])[0]
    return original


def is_norm(module: nn.Module) -> bool:
    """Whether it is a batch norm of any kind, or at least named like one."""
    named = "batchnorm" in type(module).__name__.lower() and hasattr(module, "running_mean")
    return (
        named
        or isinstance(module, compat.BatchNormBase)
        or foreign.describe(type(module)) is not None
    )


def obstacle(module: nn.Module) -> str | None:
    """Why a norm cannot be converted."""
    cls, described = type(module), foreign.describe(type(module))
    if isinstance(module, LazyModuleMixin):
        return "it is lazy; convert the model after its first call"
    if "forward" in vars(module) or hasattr(module, "parametrizations"):
        return "it is parametrized, or its forward has been replaced"
    if isinstance(module, nn.SyncBatchNorm):
        return "it is PyTorch's synchronized norm, which only sync=True replaces"
    if taken := [name for name in norms.ATTRIBUTES if hasattr(module, name)]:
        return f"it has an attribute {taken[0]!r}, which a converted norm needs for itself"
    if not isinstance(cls.forward, types.FunctionType):
        return "its forward is not written in Python"
    if described is None:
        is_own = cls.forward is _FORWARD and _is_pytorchs_own(_FORWARD, nn.BatchNorm2d.__module__)
        return None if is_own else "it has a forward of its own; see register"
    needed = ["running_mean", "running_var", "weight", "bias", *described.then]
    missing = [
        name for name in [*needed, *["eps"] * (described.eps is None)] if not hasattr(module, name)
    ]
    return f"it is registered, but has no {missing[0]}" if missing else None


def convert_norm(module: nn.Module) -> None:
    """Any other module is left alone."""
    if not is_norm(module) or norms.norm_of(module) is not None or obstacle(module) is not None:
        return
    described = foreign.describe(type(module))
    kind = "layer" if described is None else "frozen" if described.frozen else "trainable"
    forward = _own_forward(type(module), kind)
    handles.attach(module, _for_norms(forward, kind, described or Description()))
    if kind != "frozen":
        norms.widen_statistics(module)


def synchronize(module: Any, process_group: Any) -> None:
    """For one that `convert_norm` has seen. True leaves the group that it has."""
    cls = type(module)
    if cls is nn.SyncBatchNorm and "forward" not in vars(module):
        module.__class__ = SyncBatchNorm
        norms.widen_statistics(module)
    elif norms.is_layer(module) and not isinstance(module, SyncBatchNorm):
        kind, description = "layer", ()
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
    conversions = {cls: _for_blocks(cls) for cls in {type(block) for block in blocks}}
    for block in blocks:
        handles.attach(block, conversions[type(block)])


def is_converted_block(module: nn.Module) -> bool:
    return handles.handle_of(module) is not None and norms.norm_of(module) is None
