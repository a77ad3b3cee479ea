"""Checks for `fold`: could a flipped flag or another method part a layer from its norm?"""

import functools
from types import FunctionType
from typing import NamedTuple

from torch import nn

from bnorm.torch.analysis import names
from bnorm.torch.analysis.names import Use
from bnorm.torch.analysis.other_uses import Path, split_at_owner
from bnorm.torch.analysis.pairs import DoubtingSurvey
from bnorm.torch.analysis.references import References
from bnorm.torch.fusion.entries import code_of


class OtherMethod(NamedTuple):
    module: nn.Module
    name: str
    can_be_closed: bool
    """Whether it surely calls the layer without its norm, and nothing but a user calls it."""


class OtherWays:
    """The ways to use a model beyond calling it as it is set now."""

    def __init__(self, model: nn.Module, held: References, *, takes_subclasses: bool) -> None:
        self._survey = functools.cache(
            functools.partial(DoubtingSurvey, model, held, only_forward=takes_subclasses)
        )

    def flag_may_part(self, layer: nn.Module, norm: nn.Module) -> bool:
        """Whether other flags would part the two, in code that can be followed."""
        survey = self._survey()
        is_followed = layer in survey.before.get(norm, ()) or layer in survey.across_branches
        return is_followed and survey.parts(layer, norm)

    def parting_methods(self, layer_path: Path, norm_path: Path) -> list[OtherMethod]:
        """The methods beside `forward` that may use the layer or the norm without the other."""
        layer, norm = getattr(*layer_path[-1]), getattr(*norm_path[-1])
        found = []
        for module in dict.fromkeys(module for module, _ in (*layer_path, *norm_path)):
            in_forward = names.reached_from_forward(module)
            for name, method in names.non_setup_methods(module):
                reached = [f for f in names.reached_from(module, method) if f not in in_forward]
                named = set[str]().union(*(names.names_in(code_of(f)) for f in reached))
                if "running_var" in named or named.isdisjoint(_steps(layer_path, norm_path)):
                    continue  # The first fails by itself, since a folded norm has no statistics.
                is_method = isinstance(getattr(type(module), name), FunctionType)
                survey = self._survey(only=(module, name if is_method else "forward"))
                calls = {m: survey.calls[m] * is_method for m in (layer, norm)}
                if (is_method and survey.parts(layer, norm)) or any(
                    _has_unfollowed_use(reached, module, path, calls[getattr(*path[-1])])
                    for path in (layer_path, norm_path)
                ):
                    is_sure = calls[layer] > 0 and calls[norm] == 0
                    found.append(OtherMethod(module, name, is_sure and _is_closable(module, name)))
        return found


def _steps(*paths: Path) -> set[str]:
    return {name for path in paths for _, name in path}


def _is_closable(module: nn.Module, name: str) -> bool:
    """Whether PyTorch would never come to the method, as it does to `train` and what that calls."""
    overrides = (f for own, f in names.non_setup_methods(module) if hasattr(nn.Module, own))
    reached = (f for override in overrides for f in names.reached_from(module, override))
    return all(function.__name__ != name for function in reached)


def _has_unfollowed_use(
    functions: list[FunctionType], module: nn.Module, path: Path, followed: int
) -> bool:
    """Whether these functions of `module` name the path's end in more ways than were followed."""
    owners, holders = split_at_owner(path)
    if not owners:
        return False
    owner, name = owners[-1]
    uses = [use for function in functions for use in names.uses(function, name)]
    uses = [use for use in uses if (use is Use.FOREIGN) != (owner is module)]
    if holders:
        # A container that is called runs both. Only the innermost can be opened between them.
        return len(holders) == 1 and not followed and any(use is not Use.CALL for use in uses)
    return len(uses) > followed or bool({Use.ATTRIBUTE, Use.OTHER} & {*uses})
