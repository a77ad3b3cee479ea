"""Checks for `fold`: could code that was not followed use a layer, or part it from its norm?

A module's `Path` lists its ancestors from the model down, each with the name of its next child.
"""

import dis
from types import CodeType

from torch import nn

from bnorm.torch.analysis import names
from bnorm.torch.analysis.names import Use
from bnorm.torch.analysis.pairs import PairSurvey
from bnorm.torch.fusion.entries import code_of
from bnorm.torch.fusion.run import CONTAINERS

Path = list[tuple[nn.Module, str]]


def split_at_owner(path: Path) -> tuple[Path, list[nn.Module]]:
    """Return the path up to its last ancestor that is no container, and the containers below."""
    owners = (i + 1 for i, (module, _) in enumerate(path) if not isinstance(module, CONTAINERS))
    stop = max(owners, default=0)
    return path[:stop], [module for module, _ in path[stop:]]


def has_other_uses(path: Path, pairs: PairSurvey, together: bool) -> bool:
    """Whether the source of a module's ancestors names it in more places than were followed.

    A layer and its norm are `together` if they are in one sequence, so that a call runs both.
    """
    module, (owners, holders) = getattr(*path[-1]), split_at_owner(path)
    if module in pairs.escaped or not owners:
        return module in pairs.escaped
    *above, (owner, name) = owners
    own = names.uses(names.computing_methods(owner), name)
    called = own.count(Use.CALL)
    passed = own.count(Use.OTHER) + own.count(Use.ATTRIBUTE)
    # A list may be indexed or looped over, if that was followed. A layer is only ever called.
    is_followed = bool(holders) and not pairs.ran_alone.intersection(holders)
    return (
        passed + (0 if together and not passed else called) > pairs.calls[module]
        or (passed > 0 and not is_followed)
        or any(Use.FOREIGN in names.uses(names.computing_methods(m), name) for m, _ in above)
        or any(names.uses(names.reached_helpers(m), name) for m, _ in path)
        or Use.CALL in names.uses(names.setting_up_methods(owner), name)
        or name in pairs.held.names
    )


def _is_branch_or_index(step: dis.Instruction) -> bool:
    """Whether an instruction jumps or indexes. From Python 3.14 on, indexing is a `BINARY_OP`."""
    is_index = step.opname.endswith("SUBSCR") or (step.opname, step.argrepr) == ("BINARY_OP", "[]")
    return is_index or step.opcode in dis.hasjrel


def _has_choices(code: CodeType) -> bool:
    """Whether the code, or any code within it, has a branch, a loop, an index or a `getattr`."""
    if "getattr" in code.co_names or any(map(_is_branch_or_index, dis.get_instructions(code))):
        return True
    return any(_has_choices(inner) for inner in code.co_consts if isinstance(inner, CodeType))


def _may_choose_between(layer_path: Path, norm_path: Path) -> bool:
    """Whether any code from their last common owner down has a branch, a loop or an index."""
    steps = zip(layer_path, norm_path, strict=False)
    common = [step for step, other in steps if step[0] is other[0]]
    start = max(len(split_at_owner(common)[0]) - 1, 0)
    modules = {module for module, _ in (*layer_path[start:], *norm_path[start:])}
    return any(_has_choices(code_of(f)) for m in modules for f in names.reached_from_forward(m))


def may_be_used_apart(path: Path, pairs: PairSurvey) -> bool:
    """Whether the owner's code may use the path's last module in a way that was not followed."""
    module, (owners, holders) = getattr(*path[-1]), split_at_owner(path)
    if not owners:
        return False
    owner, name = owners[-1]
    own = names.uses(names.reached_from_forward(owner), name)
    if holders:
        # The container that holds it is indexed or looped over, and not simply called.
        is_opened = any(use is not Use.CALL for use in own)
        twins = (twin for twin in holders[-1].children() if type(twin) is type(module))
        has_idle_twins = pairs.calls[module] > 0 and not all(pairs.calls[twin] for twin in twins)
        is_unfollowed = holders[0] in pairs.ran_alone or has_idle_twins
        return is_opened and len(holders) == 1 and is_unfollowed
    return (
        Use.ATTRIBUTE in own
        or 0 < pairs.calls[module] < own.count(Use.CALL)
        or module in pairs.escaped_in_branches
    )


def may_part(layer_path: Path, norm_path: Path, pairs: PairSurvey) -> bool:
    """Whether another input could part a layer and a norm that one run has shown to go together."""
    layer, norm = getattr(*layer_path[-1]), getattr(*norm_path[-1])
    calls = pairs.calls
    if 0 < calls[norm] < calls[layer] or layer in pairs.across_branches:
        return True
    if may_be_used_apart(layer_path, pairs) or may_be_used_apart(norm_path, pairs):
        return True
    is_followed = set(pairs.before.get(norm, ())) == {layer}
    return not is_followed and _may_choose_between(layer_path, norm_path)
