"""Moving norms into the layers before them.

`analysis.pairs` proves from the code where that is safe, `folding_example` sees it in a real run,
and `folding_weights` does the arithmetic.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from bnorm.torch import compat, patches, tables
from bnorm.torch.analysis import computed_names, references
from bnorm.torch.analysis.other_uses import Path, has_other_uses, may_part
from bnorm.torch.analysis.other_ways import OtherMethod, OtherWays
from bnorm.torch.analysis.pairs import PairSurvey
from bnorm.torch.fusion.folded import Closed
from bnorm.torch.nn import foreign, norms
from bnorm.torch.nn.converting import is_converted_block, revert_blocks
from bnorm.torch.nn.fused import Fused
from bnorm.torch.nn.recognition import is_norm, obstacle
from bnorm.torch.tools import examples
from bnorm.torch.tools.conversion import M, check_model, fuse_blocks
from bnorm.torch.tools.coverage import why_not_as_converted
from bnorm.torch.tools.folding_example import READ_ELSEWHERE, USED_ALONE, Watch
from bnorm.torch.tools.folding_weights import Absorbed, absorbed, channels_of

# An output may move by this many times the square root of its dtype's eps, relative to its largest
# value. Rounding in deep networks stays well below that, and a norm that is missed does not.
TOLERANCE = 3
_OTHER_AXIS = "it normalizes another axis than the outputs of the layer before it"

Paths = dict[nn.Module, list[Path]]
# A finder takes a norm, and returns the layer that only this norm reads, or why there is none.
Finder = Callable[[Any], nn.Module | str]


def _paths(model: nn.Module) -> Paths:
    """Return the paths to each module. One that is in the model more than once has at least two."""
    found: Paths = {}
    pending: list[tuple[nn.Module, Path]] = [(model, [])]
    for module, path in pending:
        found.setdefault(module, []).append(path)
        children = tables.children(module) if len(found[module]) <= 2 else ()
        pending += [(child, [*path, (module, name)]) for name, child in children]
    return found


def _as_called(norm: nn.Module, path: Path) -> tuple[nn.Module, Path]:
    """Return the module that is called for this norm, which may be a `Fused`, and its path."""
    return (path[-1][0], path[:-1]) if path and isinstance(path[-1][0], Fused) else (norm, path)


def _axis(norm: Any) -> int:
    return norm.axis if norms.is_trainable_norm(norm) else 1


def _why_not_foldable(norm: Any) -> str | None:
    """Return why the norm cannot be folded into any layer, or None if it can be."""
    described = foreign.describe(norm) or foreign.Description()
    is_converted = norms.norm_of(norm) is not None
    if why := why_not_as_converted(norm) if is_converted else obstacle(norm, sync=True):
        return why
    if patches.BATCH_NORM.are_patched():
        return "F.batch_norm has been patched"
    if described.calls_super:
        return "its class's own forward runs around it"
    if norm.training and not (described.frozen or isinstance(norms.norm_of(norm), norms.Frozen)):
        return "it is in training mode"
    if norm.running_mean is None:
        return "it tracks no statistics"
    return None if compat.runs_only_forward(norm) else "it has hooks"


def _address(parameter: Tensor) -> int:
    return int(parameter.untyped_storage().data_ptr() + parameter.storage_offset())


def _why_not_into(norm: Any, layer: Any, owners: Counter[int]) -> str | None:
    """Return why the norm cannot be folded into this layer, or None if it can be.

    `owners` counts the model's parameters at each address.
    """
    own = [t for t in (layer.weight, layer.bias) if t is not None]
    are_plain = all(type(t) is nn.Parameter and not t.is_meta for t in own)
    if not (are_plain and layer.weight.is_floating_point()):
        return "the layer before it is parametrized, lazy, quantized or sharded"
    rank, axis = layer.weight.dim(), _axis(norm)
    takes = compat.ranks_of(norm) or [rank]
    is_on_outputs = (rank, axis) == (2, -1) or (axis in (1, 1 - rank) and rank in takes)
    if len(norm.running_mean) != channels_of(layer) or not is_on_outputs:
        return _OTHER_AXIS
    if not compat.runs_only_forward(layer):
        return "the layer before it has hooks"
    if any(owners[_address(t)] > 1 for t in own):
        return "the layer before it shares its parameters"
    return None


def _proved(paths: Paths, pairs: PairSurvey, norm: nn.Module) -> nn.Module | str:
    """The `Finder` for a `fold` without an example, which relies on the model's code alone."""
    called, called_path = _as_called(norm, paths[norm][0])
    if not (sources := set(pairs.before.get(called, ()))):
        return "no code that can be read calls it"
    if len(sources) > 1 or (layer := sources.pop()) not in paths:
        return READ_ELSEWHERE
    assert layer is not None
    if len(paths[norm]) > 1 or len(paths[layer]) > 1:
        return "it or the layer before it is in the model twice"
    layer_path = paths[layer][0]
    holder = layer_path[-1][0]
    together = isinstance(holder, nn.Sequential) and holder is called_path[-1][0]
    if pairs.calls[layer] != pairs.calls[called]:
        return USED_ALONE
    if any(has_other_uses(each, pairs, together) for each in (layer_path, called_path)):
        return "it or the layer before it is also within reach of code that was not followed"
    if not isinstance(layer, nn.Linear) and not compat.convolves_as_usual(layer):
        return "the layer before it has its own way of convolving"
    return layer


def _observed(paths: Paths, pairs: PairSurvey, watch: Watch, norm: nn.Module) -> nn.Module | str:
    """The `Finder` for a `fold` with an example, which checks the watched run against the code."""
    if isinstance(found := watch.layer_before(norm), str):
        return found
    layer, ranks = found
    if _axis(norm) != -1 and ranks != {layer.get_parameter("weight").dim()}:
        return _OTHER_AXIS
    if norm in pairs.held.modules:
        return "a plain container or a function holds it too"
    if may_part(paths[layer][0], _as_called(norm, paths[norm][0])[1], pairs):
        return "other code, or another input, may use it or the layer before it alone"
    return layer


def _replace(undo: ExitStack, module: nn.Module, name: str, value: Any) -> None:
    """Set an attribute of the module, in a way that `undo` takes back."""
    if hasattr(module, name):
        undo.callback(setattr, module, name, getattr(module, name))
    else:
        undo.callback(delattr, module, name)
    setattr(module, name, value)


def _methods_to_close(
    paths: Paths, ways: OtherWays, norm: nn.Module, layer: nn.Module
) -> list[OtherMethod] | str:
    """Return the methods that must raise after this fold, or why it would not be safe even so."""
    _, called_path = _as_called(norm, paths[norm][0])
    if ways.flag_may_part(paths[layer][0], called_path):
        return "with other flags, it or the layer before it may be used alone"
    if method := computed_names.parting_method(paths[layer][0], called_path):
        return f"{method} may reach it or the layer before it by a computed name"
    methods = ways.parting_methods(paths[layer][0], called_path)
    for module, name, can_be_closed in methods:
        if not can_be_closed:
            return f"{type(module).__name__}.{name} may use it or the layer before it alone"
    return methods


def _fold_each(paths: Paths, find: Finder, ways: OtherWays, undo: ExitStack) -> None:
    named = (m.named_parameters(recurse=False, remove_duplicate=False) for m in paths)
    owners = Counter(_address(p) for own in named for _, p in own if type(p) is nn.Parameter)
    places = defaultdict(list)
    for module in paths:
        for name, child in tables.children(module):
            places[child].append((module, name))

    def decide(norm: nn.Module) -> tuple[nn.Module, str, list[OtherMethod], Absorbed] | str:
        if isinstance(layer := _why_not_foldable(norm) or find(norm), str):
            return layer
        methods = _why_not_into(norm, layer, owners) or _methods_to_close(paths, ways, norm, layer)
        if isinstance(methods, str):
            return methods
        into = ".".join(name for _, name in paths[layer][0])
        outcome = absorbed(norm, layer, into)
        return outcome if isinstance(outcome, str) else (layer, into, methods, outcome)

    # Every decision is taken on the model as it was.
    decisions = {norm: decide(norm) for norm in filter(is_norm, paths)}
    for norm, decision in decisions.items():
        if isinstance(decision, str):
            _replace(undo, norm, "bnorm_unfolded", decision)
            continue
        layer, into, methods, outcome = decision
        _replace(undo, layer, "weight", outcome.weight)
        _replace(undo, layer, "bias", outcome.bias)
        for holder, name in places[norm]:
            _replace(undo, holder, name, outcome.stand_in)
        for module, name, _ in methods:
            if name not in vars(module):
                vars(module)[name] = Closed(f"{type(module).__name__}.{name}", into)
                undo.callback(vars(module).pop, name)


def _output(model: nn.Module, example: Any, watch: Watch | None = None) -> list[Tensor]:
    given = examples.copied(example)
    with ExitStack() as stack:
        stack.enter_context(examples.kept_random_state(model))
        stack.enter_context(examples.kept_buffers(model))
        stack.enter_context(compat.without_compiled_code())
        if watch is not None:
            stack.enter_context(watch.watching())
        output = examples.call(model, given)
    return [*examples.tensors_in(output)]


def _check_output(model: nn.Module, example: Any, expected: list[Tensor]) -> None:
    restored = "so the model has been restored"
    try:
        actual = _output(model, example)
    except Exception as error:
        raise ValueError(f"the folded model fails on the example, {restored}: {error!r}") from error
    if len(actual) != len(expected):
        raise ValueError(f"folding changes the number of outputs, {restored}")
    # An output in a wide dtype may have been computed in a narrow one.
    own = {p.dtype for p in model.parameters()}
    for i, (old, new) in enumerate(zip(expected, actual, strict=True)):
        dtypes = [d for d in (old.dtype, *own) if d.is_floating_point and old.is_floating_point()]
        eps = max((torch.finfo(dtype).eps for dtype in dtypes), default=0)
        allowed = TOLERANCE * eps**0.5 * examples.magnitude(old)
        if (apart := examples.difference(old, new)) > allowed:
            raise ValueError(
                f"folding changes output {i} by {apart:.3g}, where rounding explains "
                f"{allowed:.3g}, {restored}"
            )


def fold(model: M, example: Any = None) -> M:
    """Move each eval-mode norm into the convolution or linear layer before it, in place.

    What cannot be shown to be safe is left, and `report` says why. This cannot be undone, and
    changes the keys of `state_dict`. With an example, a method that calls a layer only without its
    norm does not prevent the fold, but raises from then on.

    Args:
        example: A tensor, a tuple of arguments or a mapping of keywords. With one, `fold` watches
            the model run, which shows more than its code does. It then checks the output, and on a
            difference restores the model and raises `ValueError`.
    """
    check_model(model)
    expected = None
    with torch.no_grad(), ExitStack() as undo:
        if example is not None:
            examples.check(example)
            if not (expected := _output(model, example)):
                raise ValueError("the model returns no tensor, so a fold cannot be checked")
        paths = _paths(model)
        held, has_example = references.of(model), expected is not None
        pairs = PairSurvey(model, held, only_forward=has_example)
        find: Finder = functools.partial(_proved, paths, pairs)
        if expected is not None:
            _output(model, example, watch := Watch(model))
            find = functools.partial(_observed, paths, pairs, watch)
        _fold_each(paths, find, OtherWays(model, held, takes_subclasses=has_example), undo)
        if expected is not None:
            _check_output(model, example, expected)
        undo.pop_all()
    if any(map(is_converted_block, model.modules())):
        fuse_blocks(model)
    else:
        revert_blocks(model)
    return model
