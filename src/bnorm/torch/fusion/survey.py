"""What would be fused in a model, found by running its rewritten code without tensors."""

from abc import ABC
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any, Generic, NamedTuple

from torch import nn

from bnorm.torch import classes, context
from bnorm.torch.fusion import methods
from bnorm.torch.fusion.interpreter import UNKNOWN, Interpreter, attribute, is_inert
from bnorm.torch.fusion.run import Box, Norm, Run, flow_of
from bnorm.torch.options import Act

# Loops over a model's layers are written with these.
_EVALUATED = (enumerate, zip, range, reversed, len, list)
_MISSING = object()
# A walk gives up after entering each module this many times on average, as recursion can make it.
_ENTRIES_PER_MODULE = 100
_DEEPEST_CALL = 40


class Site(NamedTuple):
    """One call of a norm."""

    fused: bool
    detail: str
    """What it is fused with, or why it is not."""


class _Traced(Box):
    def __init__(self, norm: Norm | None, private: bool, route: list[Any]) -> None:
        super().__init__(UNKNOWN, norm, private)
        self.route = route
        """The blocks whose code has held it."""


def _name(callee: Any) -> str:
    return repr(str(getattr(callee, "__name__", type(callee).__name__)))[1:-1]


class Survey(Run):
    trusts_defaults = True
    """Whether the arguments that a method is not given are taken to have their default values."""

    def __init__(self, assume_converted: bool) -> None:
        super().__init__()
        self._assume_converted = assume_converted
        self._budget = 0
        self._stack: list[Any] = []
        self._blocks: dict[int, nn.Module] = {}
        self._entered: set[tuple[int, int]] = set()
        self.sites: dict[int, list[Site]] = {}
        """By the id of the norm."""

    @property
    def blocks(self) -> list[nn.Module]:
        """The modules whose code has to be rewritten for the fused sites."""
        return [
            block
            for block in self._blocks.values()
            if unconvertible(block) is None and not isinstance(block, Norm)
        ]

    def branch(self) -> None:
        self.settle("a branch that depends on the data comes before its result is used")

    def is_too_deep(self) -> bool:
        return len(self._stack) > _DEEPEST_CALL

    def start(self, module: nn.Module, more: Iterable[str] = ()) -> None:
        """As if it were called by code that has not been rewritten."""
        cls = type(module)
        original = classes.original_of(module) or cls
        # Its other methods may be called from code that cannot be followed.
        names = ["forward"] if isinstance(module, Norm) else methods.reachable(original)
        for name in dict.fromkeys([*names, *more]):
            flow = self._flow(module, getattr(cls, name))
            if (
                flow is not None
                and name not in vars(module)
                and (id(module), id(flow)) not in self._entered
            ):
                self._budget = _ENTRIES_PER_MODULE * len(list(module.modules()))
                self._stack, self._waiting = [], []
                # Any values can meet here, even ones that no real call would bring together. What
                # cannot be followed stays unfused.
                with suppress(Exception):
                    self.done(self._enter(flow, module, UNKNOWN, (), {}))

    def _box(self, tensor: Any, norm: Norm | None, private: bool, source: Any) -> Box:
        return _Traced(
            norm, private, [*self._stack[-1:], *(source.route if private and norm else [])]
        )

    def _normalize(self, box: Any, activation: Act | None, why: Any) -> Any:
        parts = ["add"] * (box.residual is not None)
        parts += [repr(activation.resolved())] if activation else []
        if parts:
            self._blocks |= {id(block): block for block in box.route}
        elif isinstance(why, nn.Module) and not context.runs_only_forward(why):
            why = f"the {_name(why)} that follows it has hooks"
        elif not isinstance(why, str):
            why = "an unknown function follows it" if why is UNKNOWN else f"{_name(why)} follows it"
        self.sites.setdefault(id(box.norm), []).append(Site(bool(parts), " + ".join(parts) or why))
        return UNKNOWN

    def _accepts(self, norm: Norm, value: Any) -> bool:
        return True

    def _alike(self, x: Any, residual: Any) -> bool:
        return residual is UNKNOWN

    def _flow(self, owner: Any, method: Any) -> Any:
        if not isinstance(owner, nn.Module) or self.is_too_deep():
            return None
        if isinstance(owner, Norm):
            return flow_of(method)
        if flow_of(method) is not None:
            return methods.rewritten(method.__wrapped__)
        if self._assume_converted and unconvertible(owner) is None:
            return next(
                (r for r in methods.reachable(type(owner)).values() if r.original is method), None
            )
        return None

    def _enter(self, flow: Any, owner: Any, value: Any, args: Any, kwargs: Any) -> Any:
        self._budget -= 1
        if self._budget < 0:
            raise RecursionError
        self._entered.add((id(owner), id(flow)))
        if isinstance(value, _Traced):
            value.route.append(owner)
        self._stack.append(owner)
        if isinstance(flow, methods.Rewritten):
            result = Interpreter(self, flow, (owner, value, *args), kwargs).result()
        else:
            result = flow(self, owner, value)
        self._stack.pop()
        if isinstance(result, _Traced):
            result.route += self._stack[-1:]
        return result

    def _sum(self, left: Any, right: Any, in_place: bool) -> Any:
        return left + right if type(left) is type(right) is int else UNKNOWN

    def _invoke(self, callee: Any, args: Any, kwargs: Any) -> Any:
        if callee is getattr and isinstance(args[1], str):
            return attribute(*args)
        if callee is hasattr and isinstance(args[1], str):
            found = attribute(*args, _MISSING)
            return UNKNOWN if found is UNKNOWN else found is not _MISSING
        if any(callee is f for f in _EVALUATED) and all(map(is_inert, (*args, *kwargs.values()))):
            with suppress(TypeError, ValueError):
                result = callee(*args, **kwargs)
                return list(result) if callee in (enumerate, zip, reversed) else result
        return UNKNOWN


def unconvertible(module: nn.Module) -> str | None:
    """Why a block cannot take on a converted class, or has no use for one."""
    cls = type(module)
    if cls.__module__.startswith("torch.") and cls is not nn.Sequential:
        return "is PyTorch's own"
    hooks = ("__reduce__", "__reduce_ex__", "__init_subclass__", "__slots__")
    bases = [base for base in cls.__mro__ if base not in (object, Generic, ABC)]
    if any(name in vars(base) for base in bases for name in hooks):
        return "has its own way of being pickled or subclassed"
    for name, member in (item for base in bases for item in vars(base).items()):
        names = set(member.__code__.co_names) if isinstance(member, FunctionType) else set()
        theirs = str(getattr(member, "__module__", "")).startswith("torch.")
        if "super" in names and names & {"__class__", "type"} and name != "__init__" and not theirs:
            return "may call super() with its own class, which a subclass would break"
    if hasattr(module, "parametrizations") or hasattr(module, "running_mean"):
        return "is parametrized, or is a norm itself"
    return None


def survey(model: nn.Module, *, assume_converted: bool = False) -> Survey:
    """Of the model as it is, or as it would be with every block converted."""
    result = Survey(assume_converted)
    for module in model.modules():
        if any(isinstance(part, Norm) for part in module.modules()):
            result.start(module)
    return result
