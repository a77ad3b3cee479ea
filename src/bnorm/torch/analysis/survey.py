"""What would be fused in a model, found by running its rewritten code without tensors."""

import ast
import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import MethodType
from typing import Any

from torch import fx, nn

from bnorm.torch.analysis.interpreter import UNKNOWN, Interpreter, attribute
from bnorm.torch.analysis.places import Place
from bnorm.torch.fusion import activations, methods, padding
from bnorm.torch.fusion.box import Box
from bnorm.torch.fusion.converted import Method, method_of
from bnorm.torch.fusion.folded import Folded
from bnorm.torch.fusion.outcomes import POOLED, was_added_apart, was_scaled_apart
from bnorm.torch.fusion.run import SETTINGS, Run, is_inert
from bnorm.torch.fusion.steps import Normalizing
from bnorm.torch.nn.norms import norm_of

# These builtins are really called, since loops over a model's layers are written with them.
_EVALUATED = (enumerate, zip, range, reversed, len, list)
_MISSING = object()
# A walk gives up after entering each module this many times on average, as recursion can make it.
_ENTRIES_PER_MODULE = 100
_DEEPEST_CALL = 40
# Whether code only pads is tried on an input of this many positions along each axis.
_SAMPLE_SIZE = 61


class SurveyBox(Box):
    """A box without tensors."""

    route: list[Any]
    """The blocks whose code has run while the box waited."""
    source: nn.Module | None = None
    """The norm or convolution from which its value comes."""
    ending = ""
    """Once it has run, why no further step has joined it."""

    def as_tensor(self) -> Any:
        return UNKNOWN


class Survey(Run):
    """A run without tensors, which finds the blocks that a fused site passes through."""

    trusts_defaults = True
    """Whether the arguments that a method is not given are taken to have their default values."""

    def __init__(self, assume_converted: bool) -> None:
        super().__init__()
        self._assume_converted = assume_converted
        self._methods_of: Callable[[type], Mapping[str, Any]] = functools.cache(methods.reachable)
        self._budget = 0
        self._stack: list[Any] = []
        self._blocks: dict[int, nn.Module] = {}
        self._entered: set[tuple[int, int]] = set()
        self.place: Place | None = None
        """Where the walk is."""
        self.called: set[int] = set()

    @property
    def blocks(self) -> list[nn.Module]:
        """The modules whose code calls a norm, or has to be rewritten for a fused site."""
        return [
            block
            for block in self._blocks.values()
            if unconvertible(block) is None and norm_of(block) is None
        ]

    def hand_over(self, callee: Any, values: Iterable[Any]) -> None:
        """Note that code which is not followed gets these values. Only `fold` needs to know."""

    def as_trusted(self, value: Any) -> Any:
        """What the walk takes an attribute or a global to be, which has this value now."""
        return value

    def side_to_walk(self, branch: ast.If | ast.IfExp) -> Any:
        """For a test whose outcome is not known: True or False to assume one, or else `UNKNOWN`."""
        return UNKNOWN

    def branch(self, *, enters: bool) -> None:
        """Note that the walk enters or leaves code that may or may not run."""
        self.settle("a branch that depends on the data comes before its result is used")

    def is_too_deep(self) -> bool:
        return len(self._stack) > _DEEPEST_CALL

    def cover(self, model: nn.Module) -> None:
        """Walk every part of the model that has a norm."""
        for module in model.modules():
            # Other code may call a sequence's items, as it does for a pyramid of features.
            is_sequence = isinstance(module, nn.Sequential) and not self._assume_converted
            if is_sequence and any(id(child) in self.called for child in module.children()):
                continue
            if any(norm_of(part) or isinstance(part, Folded) for part in module.modules()):
                self.start(module)

    def start(self, module: nn.Module, more: Iterable[str] = ()) -> None:
        """Walk the module's methods, and any `more`, as if unconverted code had called them."""
        # Code that cannot be followed may call a block's other methods too, not only `forward`.
        names = ["forward"] if norm_of(module) else self._methods_of(type(module))
        for name in dict.fromkeys([*names, *more]):
            is_property = isinstance(getattr(type(module), name, None), property)
            bound = None if is_property else getattr(module, name, None)
            method = self._method(module, bound, UNKNOWN)
            if method is not None and (id(module), id(method.function)) not in self._entered:
                self._walk(module, method)

    def _walk(self, module: nn.Module, method: Method) -> None:
        """Follow one method for an input that could come from anywhere."""
        self._budget = _ENTRIES_PER_MODULE * len(list(module.modules()))
        self._stack, self._waiting = [], []
        # Any values can meet here, even ones that no real call would bring together. What cannot
        # be followed stays unfused.
        with suppress(Exception):
            self.done(self._enter(method, module, UNKNOWN, (), {}))

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.called.add(id(callee))
        owner = getattr(callee, "__self__", None) if isinstance(callee, MethodType) else callee
        if isinstance(owner, nn.Module) and norm_of(owner):
            # Even a norm that stays plain is reached sooner from a converted block. And one that
            # has hooks now, as a lazy one does, may have none later.
            self._blocks |= {id(block): block for block in self._stack[-1:]}
        return super().call(callee, value, *args, **kwargs)

    def _box(self, *fields: Any) -> Box:
        box = SurveyBox(*fields)
        box.route = self._stack[-1:]
        return box

    def _move(self, box: Any, *fields: Any) -> Box:
        new = super()._move(box, *fields)
        assert isinstance(new, SurveyBox)
        new.route, new.source = box.route, box.source
        return new

    def _may_join(self, x: Any) -> bool:
        return x is UNKNOWN

    def _may_extend(self, x: Any) -> bool:
        return x is UNKNOWN

    def _is_pooled(self, layer: Any, x: Any) -> bool:
        return layer in POOLED

    def _leak(self, callee: Any, function: Any, args: Any, kwargs: Any) -> Any:
        return activations.leak_of(callee, function, args, kwargs)

    def _may_scale(self, box: Box, *values: Any) -> bool:
        has_refused = bool(box.norms) and was_scaled_apart(box.norms[-1])
        return all(not has_refused if v is UNKNOWN else isinstance(v, SETTINGS) for v in values)

    def _factor(self, box: Box, callee: Any, args: Any, kwargs: Any) -> Any:
        return UNKNOWN

    def _shape(self, value: Any, layer: Any) -> tuple[int, ...] | None:
        if layer is None:
            return 1, 1, _SAMPLE_SIZE, _SAMPLE_SIZE
        return 1, layer.groups, *[_SAMPLE_SIZE] * len(layer.kernel_size)

    def _trace(self, *arguments: Any) -> padding.PaddingTrace | None:
        callee, shape, widths, args, kwargs = arguments
        if callee is nn.functional.pad and args and (args[0] is UNKNOWN or UNKNOWN in args[0]):
            args = (1, 1), *args[1:]
        return padding.trace(callee, shape, widths, args, kwargs)

    def _finish(self, box: Any, why: Any) -> Any:
        last = box.last or Normalizing()
        has_more = last.activation or last.added or last.factor is not None
        if box.norms and (box.steps or has_more):
            self._blocks |= {id(block): block for block in box.route}
        return UNKNOWN

    def _call_harmless(self, callee: Any, function: Any, x: Any) -> Any:
        return UNKNOWN

    def _note_watched(self, module: nn.Module) -> None:
        pass

    def _note_left_out(self, layer: Any, why: str) -> None:
        pass

    def _note_apart(self, box: Box) -> None:
        if box.waits and box.norms and was_added_apart(box.norms[-1]):
            self.value(box, "the two sides of its add have differed in shape, dtype or layout")

    def _may_add(self, box: Box, residual: Any) -> bool:
        return residual is UNKNOWN and not (box.norms and was_added_apart(box.norms[-1]))

    def _method(self, module: Any, bound: Any, value: Any) -> Method | None:
        if self.is_too_deep():
            return None
        if (method := method_of(bound)) is not None:
            fuses = method.norm is None or method.norm.fuses
            return method if fuses else None
        if not self._assume_converted or norm_of(module) or unconvertible(module):
            return None
        own = self._methods_of(type(module)).values()
        function = getattr(bound, "__func__", None)
        return next((method for method in own if method.function is function), None)

    def _enter(self, method: Method, module: Any, value: Any, args: Any, kwargs: Any) -> Any:
        self._budget -= 1
        if self._budget < 0:
            raise RecursionError
        self._entered.add((id(module), id(method.function)))
        self._note_route(module)
        self._stack.append(module)
        if isinstance(method, methods.Decorated):
            x = self.call_unknown(method.function, value, (), {})
            result = self.done(Interpreter(self, method.inner, (module, x, *args), kwargs).result())
        elif isinstance(method, methods.Rewritten):
            result = Interpreter(self, method, (module, value, *args), kwargs).result()
        else:
            result = method.flow(module, self, value)  # type: ignore[misc]
        self._stack.pop()
        self._note_route(*self._stack[-1:])
        return result

    def _note_route(self, *modules: Any) -> None:
        for box in self._waiting:
            assert isinstance(box, SurveyBox)
            box.route += modules

    def _is_gate(self, factor: Any, x: Any) -> bool:
        return factor is UNKNOWN and self._may_join(x)

    def _product(self, left: Any, right: Any) -> Any:
        return left * right if type(left) is type(right) is int else UNKNOWN

    def _sum(self, left: Any, right: Any, in_place: bool) -> Any:
        return left + right if type(left) is type(right) is int else UNKNOWN

    def _invoke(self, callee: Any, args: Any, kwargs: Any) -> Any:
        self.hand_over(callee, [*args, *kwargs.values()])
        if callee is getattr and isinstance(args[1], str):
            return self.as_trusted(attribute(*args))
        if callee is hasattr and isinstance(args[1], str):
            found = attribute(*args, _MISSING)
            if found is _MISSING:
                return self.as_trusted(False)
            return UNKNOWN if self.as_trusted(found) is UNKNOWN else True
        if any(callee is f for f in _EVALUATED) and all(map(is_inert, (*args, *kwargs.values()))):
            with suppress(TypeError, ValueError):
                result = callee(*args, **kwargs)
                return list(result) if callee in (enumerate, zip, reversed) else result
        return UNKNOWN


def unconvertible(module: nn.Module) -> str | None:
    """Return why a block cannot be converted or would gain nothing, or None if it can be."""
    cls = type(module)
    if isinstance(module, fx.GraphModule):
        return None
    if cls.__module__.startswith("torch.") and cls is not nn.Sequential:
        return "is PyTorch's own"
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        return "has its own way of being pickled"
    if hasattr(module, "parametrizations") or hasattr(module, "running_mean"):
        return "is parametrized, or is a norm itself"
    return None


def blocks_to_convert(model: nn.Module) -> list[nn.Module]:
    survey = Survey(assume_converted=True)
    survey.cover(model)
    return survey.blocks
