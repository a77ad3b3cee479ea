"""Which norms only ever take the output of one convolution or linear layer, and alone."""

import ast
import inspect
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch import nn

from bnorm.torch import compat
from bnorm.torch.analysis.interpreter import UNKNOWN
from bnorm.torch.analysis.survey import Survey
from bnorm.torch.fusion import methods
from bnorm.torch.fusion.box import Box
from bnorm.torch.fusion.run import LINEAR, Method, method_of
from bnorm.torch.nn.converting import original_of

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_FRAMEWORKS = (
    "torch.",
    "builtins",
    *(f"transformers.{m}" for m in ("modeling_utils", "utils", "integrations", "generation")),
)
# Words in the names of methods that set a model up, or save it.
_SETTING_UP = {"init", "initialize", "reset", "state"}
# What may be read of a layer without its values.
_SETTINGS = {"in_channels", "out_channels", "in_features", "out_features", "groups"}
_SETTINGS |= {"kernel_size", "stride", "padding", "dilation"}


class _Output(Box):
    """That of a convolution or linear `layer`, which becomes None once other code has read it."""

    def __init__(self, layer: nn.Module, branches: int) -> None:
        super().__init__(None, None, UNKNOWN)
        self.waits, self.result = False, UNKNOWN
        self.layer: nn.Module | None = layer
        self.branches = branches


class Pairs(Survey):
    """Follows every method of a model's modules, whatever their arguments."""

    trusts_defaults = False

    def __init__(self, model: nn.Module, is_norm: Callable[[nn.Module], bool]) -> None:
        super().__init__(assume_converted=True)
        self._is_norm = is_norm
        self._branches = 0
        self.calls: Counter[nn.Module] = Counter()
        self.before: dict[nn.Module, list[nn.Module | None]] = defaultdict(list)
        """For each call of a norm, the layer whose output it alone reads."""
        self.ran_alone: set[nn.Module] = set()
        """The sequences that no followed code calls or loops over."""
        for module in model.modules():
            if not is_norm(module) and any(map(is_norm, module.modules())):
                is_sequence = isinstance(module, nn.Sequential)
                if is_sequence and module not in self.calls:
                    if all(child in self.calls for child in module.children()):
                        continue  # Its owner loops over it.
                    self.ran_alone.add(module)
                self.start(module, [name for name, _ in _methods(module)])

    def branch(self) -> None:
        super().branch()
        self._branches += 1

    def value(self, value: Any, why: Any = "") -> Any:
        if isinstance(value, _Output):
            value.layer = None
        return super().value(value, why)

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_module = isinstance(callee, nn.Module)
        if is_module and self._is_norm(callee):
            is_output = isinstance(value, _Output) and value.branches == self._branches
            self.before[callee].append(value.layer if is_output else None)
            self.calls[callee] += 1
            self.value(value)
            return UNKNOWN
        result = super().call(callee, value, *args, **kwargs)
        if is_module:
            self.calls[callee] += 1
        return result

    def _call_harmless(self, callee: Any, function: Any, x: Any) -> Any:
        is_plain = function in LINEAR and callee.forward.__self__ is callee
        return (
            _Output(callee, self._branches)
            if is_plain and compat.runs_only_forward(callee)
            else UNKNOWN
        )

    def _method(self, module: Any, function: Any, value: Any) -> Method | None:
        if self.is_too_deep() or not isinstance(function, FunctionType):
            return None
        if isinstance(method := method_of(function), methods.Replacement):
            function = getattr(type(module), method.name, None)
        is_torchs = str(function.__module__).startswith("torch.")
        if is_torchs and not isinstance(module, nn.Sequential):
            return None
        result = methods.rewritten(function, function.__name__)
        return None if isinstance(result, str) else result


def _methods(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Those that could compute: not the framework's, nor one that sets up."""
    cls = original_of(module)
    bases = [base for base in cls.__mro__ if not base.__module__.startswith(_FRAMEWORKS)]
    for name, member in (item for base in bases for item in vars(base).items()):
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType) and _SETTING_UP.isdisjoint(name.split("_")):
            yield name, function


def _uses(function: Any, name: str) -> Iterator[str]:
    """Each use of an attribute of that name: a "call" or "other" on self, or a "foreign" one."""
    code = inspect.unwrap(function).__code__
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        yield from ["other"] * (name in code.co_names)
        return
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    for node, parent in parents.items():
        if isinstance(node, ast.Attribute) and node.attr == name:
            owner = node.value.id if isinstance(node.value, ast.Name) else None
            if inspect.ismodule(function.__globals__.get(owner)):
                continue
            is_test = (
                isinstance(parent, ast.Compare | ast.If | ast.IfExp)
                and node is not getattr(parent, "body", None)
                and node is not getattr(parent, "orelse", None)
            )
            is_call = isinstance(parent, ast.Call) and parent.func is node
            if not is_test and getattr(parent, "attr", None) not in _SETTINGS:
                own = code.co_argcount > 0 and owner == code.co_varnames[0]
                yield ("call" if is_call else "other") if own else "foreign"


def has_other_uses(path: list[tuple[nn.Module, str]], pairs: Pairs, together: bool) -> bool:
    """Whether the source of its ancestors names a layer in more places than were followed.

    `path` has each ancestor from the model down, with the name of its child. The layer and its norm
    are `together` if they are in the same container, so that any call of that runs both.
    """
    owners = [i for i, (module, _) in enumerate(path) if not isinstance(module, _CONTAINERS)]
    if not owners:
        return False
    (owner, name), holders = path[owners[-1]], [module for module, _ in path[owners[-1] + 1 :]]
    own = Counter(use for _, function in _methods(owner) for use in _uses(function, name))
    above = (use for m, _ in path[: owners[-1]] for _, f in _methods(m) for use in _uses(f, name))
    calls = pairs.calls[getattr(*path[-1])]
    # A list may be indexed or looped over, if that was followed. A layer is only ever called.
    is_followed = bool(holders) and not pairs.ran_alone.intersection(holders)
    return (
        own["other"] + (0 if together and not own["other"] else own["call"]) > calls
        or (own["other"] > 0 and not is_followed)
        or "foreign" in above
    )
