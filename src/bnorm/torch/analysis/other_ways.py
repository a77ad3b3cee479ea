"""Checks for `fold`: could a flipped flag or another method part a layer from its norm?"""

import functools
from collections.abc import Iterable
from types import FunctionType
from typing import NamedTuple

from torch import nn

from bnorm.torch.analysis import names
from bnorm.torch.analysis.names import Use
from bnorm.torch.analysis.other_uses import Path, may_be_used_apart, split_at_owner
from bnorm.torch.analysis.pairs import DoubtingSurvey
from bnorm.torch.analysis.references import References
from bnorm.torch.fusion.run import CONTAINERS


class OtherMethod(NamedTuple):
    module: nn.Module
    name: str
    can_be_closed: bool
    """Whether it surely calls the layer without its norm, and nothing but a user calls it."""


class OtherWays:
    """The ways to use a model beyond calling it as it is set now."""

    def __init__(self, model: nn.Module, held: References, *, takes_subclasses: bool) -> None:
        survey = functools.partial(DoubtingSurvey, model, held, only_forward=takes_subclasses)
        self._survey = functools.cache(survey)

    def flag_may_part(self, layer_path: Path, norm_path: Path) -> bool:
        """Whether other flags could part the two."""
        survey, layer, norm = self._survey(), getattr(*layer_path[-1]), getattr(*norm_path[-1])
        # A flag may say where to stop in a container that holds both.
        holder, _ = layer_path[-1]
        are_together = isinstance(holder, CONTAINERS) and norm in holder.children()
        if are_together and may_be_used_apart(layer_path, survey):
            return True
        is_followed = layer in survey.before.get(norm, ()) or layer in survey.across_branches
        return is_followed and survey.parts(layer, norm)

    def parting_methods(self, layer_path: Path, norm_path: Path) -> list[OtherMethod]:
        """The methods beside `forward` that may use the layer or the norm without the other."""
        layer, norm = getattr(*layer_path[-1]), getattr(*norm_path[-1])
        holders, steps = zip(*layer_path, *norm_path, strict=True)
        found = []
        for module in dict.fromkeys(holders):
            for name, method in names.methods_of(module):
                reached = names.reached_from(module, method)
                if _is_internal(module, name) or names.named_by(reached).isdisjoint(steps):
                    continue
                is_method = isinstance(getattr(type(module), name), FunctionType)
                survey = self._survey(only=(module, name)) if is_method else None
                calls = [survey.calls[m] if survey else 0 for m in (layer, norm)]
                if (survey and survey.parts(layer, norm)) or (
                    (name, method) in names.non_setup_methods(module)
                    and _may_part_unfollowed(reached, module, (layer_path, norm_path), calls)
                ):
                    is_sure = calls[0] > 0 and calls[1] == 0
                    found.append(OtherMethod(module, name, is_sure and _is_closable(module, name)))
        return found


def _is_internal(module: nn.Module, name: str) -> bool:
    """Whether the method is `forward`, or a private or checkpointed piece of it."""
    pieces = names.reached_from_forward(module)
    others = (f for f in pieces if f.__name__ != "forward")
    checkpointing = [f for f in others if "checkpoint" in names.named_by([f])]
    is_piece = any(f.__name__ == name for f in pieces)
    is_checkpointed = any(name == f.__name__ or name in names.named_by([f]) for f in checkpointing)
    return is_piece and (name == "forward" or name.startswith("_") or is_checkpointed)


def _is_closable(module: nn.Module, name: str) -> bool:
    """Whether only a user calls the method, and by its name, unlike `train` or `__call__`."""
    overrides = (f for own, f in names.non_setup_methods(module) if hasattr(nn.Module, own))
    reached = names.reached_from(module, *overrides)
    return not name.startswith("__") and all(function.__name__ != name for function in reached)


def _uses(functions: list[FunctionType], module: nn.Module, path: Path) -> list[Use]:
    """What these functions of `module` do with the attribute that leads to the path's end."""
    if not (owners := split_at_owner(path)[0]):
        return []
    owner, name = owners[-1]
    return [use for use in names.uses(functions, name) if (use is Use.FOREIGN) != (owner is module)]


def _may_part_unfollowed(
    reached: Iterable[FunctionType], module: nn.Module, paths: tuple[Path, Path], calls: list[int]
) -> bool:
    """Whether the functions name the layer or the norm in more ways than the `calls` followed."""
    functions = [f for f in reached if f not in names.reached_from_forward(module)]
    if "running_var" in names.named_by(functions):
        return False  # Such code merges the two itself, and fails on what is left of the norm.
    uses = [_uses(functions, module, path) for path in paths]
    if uses[0] == uses[1] == [Use.OTHER] and not any(split_at_owner(p)[1] for p in paths):
        return False  # It lists both, as for a new sequence.
    for path, found, followed in zip(paths, uses, calls, strict=True):
        if holders := split_at_owner(path)[1]:
            # A container that is called runs both. Only the innermost can be opened between them.
            if len(holders) == 1 and not followed and set(found) - {Use.CALL}:
                return True
        elif len(found) > followed or {Use.ATTRIBUTE, Use.OTHER} & {*found}:
            return True
    return False
