"""Repeating a block's call without walking through its modules.

If a call has done nothing but fill one box, it leaves a `Shortcut` with that box's steps. A later
call takes it if all that the walk could have looked at is as it was. So that nothing is overlooked,
that is the whole of each module's and each class's attributes, compared by identity. A block
qualifies only if its code can see nothing else: no global, no property, and no value of a tensor.
"""

import ast
import functools
import gc
import operator
from collections.abc import Iterable
from itertools import chain
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from bnorm.torch import compat, patches, stack, tables
from bnorm.torch.fusion import activations, entries, layers, snapshots, source
from bnorm.torch.fusion.converted import conversion_of
from bnorm.torch.fusion.folded import Folded
from bnorm.torch.fusion.steps import Convolving, Described, Normalizing, Waiting
from bnorm.utilities.cache import REMEMBERED

# A block's `Shortcuts` are the attribute of this name.
SHORTCUTS = "bnorm_shortcuts"
# Making a shortcut takes as long as a few walks. So after each attempt twice as many calls go by,
# up to this many. Each call that takes a shortcut makes that one less.
_LONGEST_PAUSE = 256
_MOST_MODULES = 64
_SEQUENCES = patches.stock_forwards(nn.Sequential)
_LEAVES = {*layers.LINEAR, *layers.MAY_DO_NOTHING, *activations.BY_FORWARD, Folded.forward}
_SYNTAX = (
    *(ast.Assign, ast.AugAssign, ast.Return, ast.If, ast.IfExp, ast.Expr, ast.Constant),
    *(ast.Name, ast.Attribute, ast.Call, ast.BinOp, ast.Add, ast.expr_context),
    *(ast.Compare, ast.Is, ast.IsNot, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.Not),
)
_OVERRIDING = "forward", *tables.OF_NORMS
_FLAGS = (bool, int, float, str, type(None))
_PATCHES = (
    patches.CONVOLUTION,
    patches.LINEAR,
    patches.BATCH_NORM,
    patches.ADDITION,
    patches.DROPOUT,
)
_code_of = operator.attrgetter("__code__")


@functools.lru_cache(REMEMBERED)
def _attributes_read(code: Any) -> set[str] | None:
    """The attributes that a `forward` reads of its module, or None if it may see anything else.

    It may call and add, and branch on those attributes.
    """
    try:
        nodes = [node for statement in source.read(code).body for node in ast.walk(statement)]
    except source.UnreadableError:
        return None
    owner, *variables = code.co_varnames
    if (
        code.co_argcount != 2
        or code.co_kwonlyargcount
        or not all(isinstance(n, _SYNTAX) for n in nodes)
    ):
        return None
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    if any(
        getattr(a.value, "id", None) != owner or type(a.ctx) is not ast.Load for a in attributes
    ):
        return None
    owners = {attribute.value for attribute in attributes}
    tests: list[ast.AST] = [
        n for n in nodes if isinstance(n, ast.BoolOp | ast.UnaryOp | ast.Compare)
    ]
    tests += [node.test for node in nodes if isinstance(node, ast.If | ast.IfExp)]
    tested = {part for test in tests for part in ast.walk(test)}
    names = (node for node in nodes if isinstance(node, ast.Name) and node not in owners)
    if any(name.id not in variables or name in tested for name in names):
        return None
    return {attribute.attr for attribute in attributes}


def _shows_all(module: nn.Module) -> bool:
    """Whether what a call of the module does follows from its attributes and its class's."""
    function, conversion = type(module).forward, conversion_of(module)
    if not vars(module).keys().isdisjoint(_OVERRIDING) or type(function) is not FunctionType:
        return False
    if not compat.runs_only_forward(module) or not tables.leaves_to_tables(type(module)):
        return False
    # A snapshot does not show the order of an `OrderedDict`.
    if {*map(type, tables.tables_in(vars(module)))} != {dict}:
        return False
    if conversion is not None and conversion.norm is not None:
        return conversion.norm.is_steady(module)
    if function in _LEAVES:
        # The settings of a layer may be lists or tensors, and a subclass may compute them.
        is_stock = isinstance(module, Folded) or type(module).__module__.startswith("torch.nn.")
        return is_stock and not any(isinstance(v, list | Tensor) for v in vars(module).values())
    if function in _SEQUENCES:
        return type(module).__iter__ is nn.Sequential.__iter__  # type: ignore[attr-defined]
    names = _attributes_read(entries.code_of(function))
    if names is None or not all(type(getattr(type(module), n, None)) in _FLAGS for n in names):
        return False
    children = [child for _, child in tables.children(module)]
    values = (getattr(module, name, None) for name in names)
    return all(type(value) in _FLAGS or any(value is c for c in children) for value in values)


class Surroundings:
    """What a block's call depends on beyond its modules. Blocks of the same classes share one."""

    def __init__(self, classes: frozenset[Any], activations: frozenset[str]) -> None:
        bases = {base for cls in classes for base in cls.__mro__[:-1]}
        # A class shows its namespace only through a view.
        self._namespaces = gc.get_referents(*map(vars, bases))
        self._snapshot = snapshots.take(self._namespaces, ())
        self._held = [*map(dict, self._namespaces)]
        self._functions = [cls.forward for cls in classes]
        self._codes = [*map(_code_of, self._functions)]
        self._patches = *_PATCHES, *(patches.ACTIVATIONS[name] for name in activations)

    def are_unchanged(self) -> bool:
        if not snapshots.matcher()(self._snapshot, *self._namespaces):
            return False
        if [*map(_code_of, self._functions)] != self._codes:
            return False
        return not (
            stack.may_be_in_checkpoint() or any(map(patches.Functions.are_patched, self._patches))
        )


@functools.lru_cache(64)
def _surroundings(*key: Any) -> list[Surroundings]:
    """The one item of this list is replaced once it is out of date."""
    return [Surroundings(*key)]


class Contents(NamedTuple):
    """What a box holds, but for x and a residual that is x."""

    steps: tuple[Waiting, ...]
    norms: tuple[Any, ...]
    last: Normalizing | None
    described: Described
    kind: layers.Kind
    """That of the convolution which comes first."""
    rank: int


def _tensors_in(own_tables: list[Any]) -> list[Any]:
    """The parameters and buffers in these tables of modules, and then None."""
    return [*chain(*map(dict.values, own_tables)), None]


def _tables_of_tensors(modules: Iterable[nn.Module]) -> list[Any]:
    return [table for m in modules for table in tables.tables_in(vars(m))[:2] if table]


class Shortcut:
    """It holds no tensor, so that one which has been replaced is freed. A layer that has been
    replaced is freed at the block's next call in the same mode."""

    def __init__(self, block: nn.Module, contents: Contents) -> None:
        _, *self._modules = modules = [*block.modules()]
        self._class, states = type(block), [*map(vars, modules)]
        self._tables = [*chain(*map(tables.tables_in, states), *map(compat.hooks_in, states))]
        self._snapshot = snapshots.take((*states, *self._tables), Tensor | nn.Module)
        # Without the block's own shortcuts there is no cycle, which would keep its modules alive.
        self._held = [*map(list, self._tables), *({**own, SHORTCUTS: None} for own in states)]
        self._of_tensors = _tables_of_tensors(modules)

        places = {id(t): i for i, t in enumerate(_tensors_in(self._of_tensors))}
        described = contents.described
        self._weights = [places[id(t)] for t in described.weights]
        self._buffers = [places[id(t)] for t in described.buffers]
        self._steps = [
            (step._replace(weight=None, bias=None), places[id(step.weight)], places[id(step.bias)])  # type: ignore[arg-type]
            if isinstance(step, Convolving)
            else (step, -1, -1)
            for step in contents.steps
        ]
        self._rest = contents._replace(
            steps=(), described=described._replace(weights=[], buffers=[])
        )

        steps = (step for step in (*contents.steps, contents.last) if isinstance(step, Normalizing))
        names = frozenset(step.activation.name for step in steps if step.activation)
        classes = frozenset(map(type, modules))
        shared = _surroundings(classes, names)
        if not shared[0].are_unchanged():
            shared[0] = Surroundings(classes, names)
        self.surroundings = shared[0]

    def contents_for(self, block: nn.Module) -> Contents | None:
        """What the block's call would put in a box, or None unless its modules are as they were."""
        states = vars(block), *map(vars, self._modules)
        if not (
            type(block) is self._class
            and snapshots.matcher()(self._snapshot, *states, *self._tables)
        ):
            return None
        tensors = _tensors_in(self._of_tensors)
        _, norms, last, known, kind, rank = self._rest
        weights = [*map(tensors.__getitem__, self._weights)]
        buffers = [*map(tensors.__getitem__, self._buffers)]
        described = Described(known.steps, weights, buffers, *known[3:])
        steps = [
            step
            if weight < 0
            else Convolving(step.module, tensors[weight], tensors[bias], *step[3:])
            for step, weight, bias in self._steps
        ]
        return Contents(tuple(steps), norms, last, described, kind, rank)


class Shortcuts:
    """A block's shortcuts, by whether it trains and by whether gradients are on."""

    def __init__(self) -> None:
        self.known: dict[tuple[bool, bool], Shortcut] = {}
        self._pause = self._calls_to_wait = 0

    def note_taken(self) -> None:
        self._pause = max(self._pause - 1, 0)

    def is_due(self) -> bool:
        """Whether this call, which could leave a shortcut, should try to."""
        self._calls_to_wait -= 1
        if self._calls_to_wait >= 0:
            return False
        self._calls_to_wait, self._pause = self._pause, min(2 * self._pause + 1, _LONGEST_PAUSE)
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has None in its place."""
        return type(None), ()


def may_have_shortcut(block: nn.Module) -> bool:
    modules = [*block.modules()]
    if len(modules) > _MOST_MODULES or not all(map(_shows_all, modules)):
        return False
    # A shortcut finds a tensor by its one place in the tables.
    tensors = _tensors_in(_tables_of_tensors(modules))
    ids = [id(t) for t in tensors if t is not None]
    return len(ids) == len({*ids})
