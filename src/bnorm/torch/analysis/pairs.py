"""Finding from a model's code which norms are the only readers of the layer before them.

The layer is a convolution or a linear one. `other_uses` checks the code that was not followed.
"""

import ast
import builtins
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from torch import fx, nn
from torch.utils.checkpoint import checkpoint

from bnorm.torch import compat
from bnorm.torch.analysis import names
from bnorm.torch.analysis.interpreter import UNKNOWN
from bnorm.torch.analysis.references import References
from bnorm.torch.analysis.survey import Survey
from bnorm.torch.fusion import entries, methods, source
from bnorm.torch.fusion.box import Box
from bnorm.torch.fusion.converted import Method
from bnorm.torch.fusion.layers import LINEAR
from bnorm.torch.fusion.run import CONTAINERS
from bnorm.torch.nn.fused import Fused
from bnorm.torch.nn.recognition import is_norm

# A module that is given to one of these functions has not escaped. Loops over a model's layers are
# written with them, and then followed.
_HARMLESS = [vars(builtins)[name] for name in names.HARMLESS_BUILTINS]
_HARMLESS += [enumerate, zip, reversed, list, checkpoint]
# These methods give a module's children, and the next ones give all that is below it.
_CHILDREN = ("children", "named_children", "items", "values", "get")
_DESCENDANTS = ("modules", "named_modules", "get_submodule", "get_parameter", "state_dict")
_PARAMETERS = ("parameters", "named_parameters", "buffers", "named_buffers")


def _is_norm_or_fused(module: nn.Module) -> bool:
    return is_norm(module) or isinstance(module, Fused)


def _gives_descendants(name: Any, caller: Any) -> bool:
    """Whether a module's method of that name gives the function `caller` all below the module.

    `next(self.parameters())` does not count, as the usual way to find a model's device and dtype.
    """
    named = set(entries.code_of(caller).co_names)
    only_looks = "next" in named and not named.isdisjoint(("device", "dtype"))
    return name in _DESCENDANTS or (name in _PARAMETERS and not only_looks)


def _modules_in(value: Any) -> Iterator[nn.Module]:
    if isinstance(value, nn.Module):
        yield value
    elif type(value) in (tuple, list) or isinstance(value, dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _modules_in(part)


def _with_items(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Yield each module, and all that code can get from it without naming an attribute."""
    for module in modules:
        yield module
        if isinstance(module, CONTAINERS):
            yield from _with_items(module.children())


class _Output(Box):
    """A box that stands for the output of a convolution or linear layer, to track who reads it."""

    def __init__(self, layer: nn.Module, branches: int, inside: list[int]) -> None:
        super().__init__(UNKNOWN)
        self.waits, self.result = False, UNKNOWN
        self.layer, self.branches, self.inside = layer, branches, inside
        self.is_read = False


class PairSurvey(Survey):
    """A survey that records which layer's output each norm reads, whatever the arguments.

    It follows every method of the model's modules, or with `only_forward` those that `forward`
    names. With `only`, a module and a name, it follows that one method.
    """

    trusts_defaults = False

    def __init__(
        self,
        model: nn.Module,
        held: References,
        *,
        only_forward: bool,
        only: tuple[nn.Module, str] | None = None,
    ) -> None:
        super().__init__(assume_converted=True)
        self._branches, self._takes_subclasses = 0, only_forward
        self._inside: list[int] = []
        """The numbers of the branches that the walk is in."""
        self._outputs: list[_Output] = []
        self._functions: list[Any] = []
        self._followed: set[Any] = set()
        self._walked: set[tuple[nn.Module, Any]] = set()
        self._serves_forward = True
        self._called_unseen: dict[Any, None] = {}
        """The modules and methods that were called in a way that could not be followed."""
        self.across_branches: set[nn.Module] = set()
        """The layers whose output enters or leaves a branch that the input decides."""
        self.escaped_in_branches: set[nn.Module] = set()
        """The modules that such a branch hands to other code, themselves or through their owner."""
        self.held = held
        self.calls: Counter[nn.Module] = Counter()
        self.unseen_calls: Counter[nn.Module] = Counter()
        """Those of `calls` that were made by code which was not followed."""
        self.before: dict[nn.Module, list[nn.Module | None]] = defaultdict(list)
        """For each call of a norm, the layer whose output it alone reads, or else None."""
        self.ran_alone: set[nn.Module] = set()
        """The sequences that no followed code calls or loops over."""
        self.escaped = set(_with_items(held.modules))
        """The modules that code which was not followed can reach without naming them."""
        if only is not None:
            module, name = only
            self._call_with_any_input(getattr(module, name))
        for module in model.modules() if only is None else ():
            if isinstance(module, fx.GraphModule):
                read = (node.target for node in module.graph.find_nodes(op="get_attr"))
                self.escaped.update(module.get_submodule(t.rpartition(".")[0]) for t in read)
            if not _is_norm_or_fused(module) and any(map(_is_norm_or_fused, module.modules())):
                is_sequence = isinstance(module, nn.Sequential)
                if is_sequence and module not in self.calls:
                    if all(child in self.calls for child in module.children()):
                        continue  # Its owner loops over it.
                    self.ran_alone.add(module)
                more = () if only_forward else names.non_setup_methods(module)
                self.start(module, [name for name, _ in more])
                if any(self._passes_itself_on(f) for f in names.reached_methods(module)):
                    self.escaped.update(module.modules())
                self._note_unfollowed_methods(module)
        counted: set[Any] = set()
        while fresh := [callee for callee in self._called_unseen if callee not in counted]:
            counted.update(fresh)
            for callee in fresh:
                self._call_with_any_input(callee)

    def _walk(self, module: nn.Module, method: Method, *, is_called: bool = False) -> None:
        """Unless the method is `forward` or `is_called` by the model, only a user could call it."""
        self._serves_forward = is_called or getattr(method, "name", None) == "forward"
        if (module, method.function) not in self._walked:
            if self._serves_forward:
                self._walked.add((module, method.function))
            super()._walk(module, method)

    def _note_unfollowed_methods(self, module: nn.Module) -> None:
        """Take a method that could not be followed to call every block below that it names."""
        named = names.named_by(f for f in names.reached_methods(module) if f not in self._followed)
        for path, part in module.named_modules() if named else ():
            if path.rpartition(".")[2] in named:
                self._called_unseen[part] = None

    def _call_with_any_input(self, callee: Any) -> None:
        """Count a call whose input could come from anywhere, and whose result anyone could read."""
        is_module = isinstance(callee, nn.Module)
        module = callee if is_module else callee.__self__
        bound = callee.forward if is_module else callee
        if _is_norm_or_fused(module) or isinstance(module, compat.FOLDABLE_LAYERS):
            if bound == module.forward:
                self.calls[module] += 1
                self.unseen_calls[module] += 1
                self.before[module].append(None)
        elif (method := self._method(module, bound, UNKNOWN)) is not None:
            self._walk(module, method, is_called=True)

    def _passes_itself_on(self, method: Any) -> bool:
        """Whether a method that was not followed may give its module to other code."""
        code = entries.code_of(method)
        if method in self._followed or not code.co_argcount:
            return False
        try:
            tree = source.parse(code)
        except source.UnreadableError:
            return True
        own = code.co_varnames[0]
        return own in names.passed_on(tree) or any(
            isinstance(node, ast.Attribute)
            and getattr(node.value, "id", None) == own
            and (node.attr in _CHILDREN or _gives_descendants(node.attr, method))
            for node in ast.walk(tree)
        )

    def hand_over(self, callee: Any, values: Iterable[Any]) -> None:
        # A user's call of one method through another is like a direct one, which `fold` cannot see.
        is_method = type(callee) is MethodType and self._serves_forward
        owner = callee.__self__ if is_method else callee
        if isinstance(owner, nn.Module):
            self._called_unseen[callee] = None
        # Other methods pass modules around to set them up, or to save them.
        if self._functions[-1] not in names.reached_from_forward(self._stack[-1]):
            return
        values = [*values]
        if callee is getattr:
            if values[1:2] == [UNKNOWN] and isinstance(values[0], nn.Module):
                self.escaped.update(_with_items(values[0].children()))
        elif not any(callee is harmless for harmless in _HARMLESS):
            for module in _modules_in(values):
                self.escaped.update(module.modules())
                if self._inside:
                    self.escaped_in_branches.update([module, *module.children()])
        if type(callee) in (MethodType, BuiltinMethodType):
            owner, name = callee.__self__, getattr(callee, "__name__", None)
            if isinstance(owner, nn.Module) and _gives_descendants(name, self._functions[-1]):
                self.escaped.update(owner.modules())
            elif name in _CHILDREN:
                children = owner.children() if isinstance(owner, nn.Module) else _modules_in(owner)
                self.escaped.update(_with_items(children))

    def branch(self, *, enters: bool) -> None:
        super().branch(enters=enters)
        self._branches += 1
        if enters:
            self._inside = [*self._inside, self._branches]
            return
        for output in self._outputs:
            if output.inside == self._inside and not output.is_read:
                self.across_branches.add(output.layer)
        self._inside = self._inside[:-1]

    def value(self, value: Any, why: Any = "") -> Any:
        if isinstance(value, _Output):
            value.is_read = True
            if value.inside != self._inside:
                self.across_branches.add(value.layer)
        return super().value(value, why)

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_module = isinstance(callee, nn.Module)
        if is_module and _is_norm_or_fused(callee):
            is_output = isinstance(value, _Output) and value.branches == self._branches
            self.before[callee].append(value.layer if is_output and not value.is_read else None)
            self.calls[callee] += 1
            self.value(value)
            return UNKNOWN
        if self._takes_subclasses and isinstance(callee, compat.FOLDABLE_LAYERS):
            # What a subclass does with its weight is left to the run that is watched.
            self.value(value)
            result = self._output_of(callee)
        else:
            result = super().call(callee, value, *args, **kwargs)
        if is_module:
            self.calls[callee] += 1
        return result

    def _enter(self, method: Method, module: Any, value: Any, args: Any, kwargs: Any) -> Any:
        self._functions.append(getattr(method, "inner", method).function)
        self._followed.add(self._functions[-1])
        try:
            return super()._enter(method, module, value, args, kwargs)
        finally:
            self._functions.pop()

    def _may_join(self, x: Any) -> bool:
        return False

    def _may_extend(self, x: Any) -> bool:
        return False

    def _call_harmless(self, callee: Any, function: Any, x: Any) -> Any:
        is_plain = function in LINEAR and callee.forward.__self__ is callee
        return self._output_of(callee) if is_plain and compat.runs_only_forward(callee) else UNKNOWN

    def _output_of(self, layer: nn.Module) -> _Output:
        self._outputs.append(_Output(layer, self._branches, self._inside))
        return self._outputs[-1]

    def _method(self, module: Any, bound: Any, value: Any) -> Method | None:
        function: Any = getattr(bound, "__func__", None)
        if self.is_too_deep() or not isinstance(function, FunctionType):
            return None
        is_torchs = str(function.__module__).startswith("torch.")
        if is_torchs and not isinstance(module, fx.GraphModule | nn.Sequential):
            return None
        result = methods.rewritten(function, function.__name__)
        return None if isinstance(result, str) else result


class DoubtingSurvey(PairSurvey):
    """A `PairSurvey` for which any flag may have been flipped since, `training` too."""

    def as_trusted(self, value: Any) -> Any:
        is_collection = isinstance(value, list | tuple | set | dict)
        is_plain_data = is_collection and next(_modules_in(value), None) is None
        is_flag = value is None or isinstance(value, bool | int | float | str)
        return UNKNOWN if is_flag or is_plain_data else value

    def side_to_walk(self, branch: ast.If | ast.IfExp) -> Any:
        """A side that checkpoints cannot be followed, and is taken to do what the other does."""
        sides: list[Any] = [branch.body, branch.orelse]
        body, orelse = ("checkpoint" in ast.unparse(side) for side in sides)
        return UNKNOWN if body == orelse else orelse

    def parts(self, layer: nn.Module, norm: nn.Module) -> bool:
        """Whether the walk has come to one of the two without the other."""
        paired = self.before.get(norm, []).count(layer)
        # Code that names both, as a checkpointed closure does, is judged by `other_uses`.
        paired += min(self.unseen_calls[layer], self.unseen_calls[norm])
        return layer in self.across_branches or {self.calls[layer], self.calls[norm]} != {paired}
