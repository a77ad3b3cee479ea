"""Telling users of each norm that a tool was asked to cover and cannot."""

import gc
import inspect
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn

from bnorm.torch import compat
from bnorm.torch.analysis import bypasses
from bnorm.torch.fusion.converted import method_of
from bnorm.torch.nn import foreign, layer_calls, norms, recognition
from bnorm.utilities.wording import escaped

INSTANCE_NORM = "it is an instance norm; convert with instance=True"
BY_ITS_TENSORS = "the code around it may pass its tensors to F.batch_norm"


def label(name: str) -> str:
    """Return a module's name for a message, escaped so that no control code reaches a terminal."""
    return escaped(name) or "the model"


def _comes_to_bnorm(forward: Any, norm: nn.Module) -> bool:
    """Whether this `forward` of a converted norm is known to end in bnorm."""
    if isinstance(norms.norm_of(norm), norms.Delegating):
        return getattr(forward, "__self__", None) is norm
    return method_of(forward) is not None and forward.__self__ is norm


def why_not_as_converted(norm: nn.Module) -> str | None:
    """Return why a converted norm no longer runs on bnorm, or may not. None means that it does."""
    if (normalizer := norms.norm_of(norm)) is None:
        return None
    if "forward" in vars(norm) and not _comes_to_bnorm(norm.forward, norm):
        return "its forward has been replaced"
    is_own_subclass = hasattr(norm, "bnorm_base") and type(norm).forward is not norm.bnorm_forward
    if not (is_own_subclass or _comes_to_bnorm(norm.forward, norm)):
        return "its class has been patched"
    functions = getattr(normalizer, "functions", None)
    return "F.batch_norm has been patched" if functions and functions.are_patched() else None


def _is_only_wrapped(norm: nn.Module) -> bool:
    """Whether the norm's `forward` has been replaced by a wrapper that still holds the class's.

    Some tools add one, to move or cast tensors on the way to the `forward` that they found.
    """
    if "forward" not in vars(norm):
        return False
    inner = inspect.unwrap(norm.forward, stop=inspect.ismethod)
    cells = getattr(norm.forward, "__closure__", None) or ()
    is_kept = any(inner is held for held in (*gc.get_referents(*cells), *vars(norm).values()))
    return is_kept and inner is not norm.forward and _comes_to_bnorm(inner, norm)


def _why_unconverted(norm: nn.Module) -> str | None:
    """Return why the norm cannot be converted and what to do about it, or None if it can be."""
    why = recognition.obstacle(norm, sync=True)
    if why == recognition.OWN_FORWARD:
        return f"it has a forward of its own; {recognition.way_to_register(norm)}"
    return why


def check_convertible(model: nn.Module, purpose: str) -> None:
    """Raise if a norm that derives from PyTorch's is unconverted and cannot be converted.

    `purpose` completes the message after "cannot", as "be frozen" does.
    """
    for name, module in model.named_modules():
        is_unconverted = isinstance(module, compat.BatchNormBase) and norms.norm_of(module) is None
        is_unknown = is_unconverted and type(module) is not nn.SyncBatchNorm
        if is_unknown and (why := _why_unconverted(module)):
            raise ValueError(f"{label(name)} cannot {purpose}: {why}")


def gaps(model: nn.Module, *, follows_mode: bool = False) -> dict[str, str]:
    """Map the name of each trainable norm that does not run on bnorm to the reason and the remedy.

    With `follows_mode` it is enough that a norm's attribute `training` is in bnorm's hands.
    """
    bypassed = {} if follows_mode else bypasses.of(model)
    found = {}
    for name, module in model.named_modules():
        if not recognition.is_norm(module) or getattr(foreign.describe(module), "frozen", False):
            continue
        if module in bypassed:
            found[name] = f"{BY_ITS_TENSORS}; call a norm instead, such as one for each width"
        elif norms.norm_of(module) is None:
            found[name] = _why_unconverted(module) or "it is PyTorch's own; pass sync=True"
        elif not follows_mode and (why := why_not_as_converted(module)):
            found |= {} if _is_only_wrapped(module) else {name: f"{why}; undo that"}
    return found


def unconverted_instance_norms(model: nn.Module) -> dict[str, str]:
    """Map the name of each unconverted instance norm to the reason and the remedy."""
    return {
        name: recognition.obstacle(module) or INSTANCE_NORM
        for name, module in model.named_modules()
        if layer_calls.is_instance_norm(module) and norms.norm_of(module) is None
    }


def warn(reasons: Mapping[str, str], purpose: str, stacklevel: int) -> None:
    """Warn once for each reason, with the names of all the norms that it holds for."""
    by_reason = defaultdict(list)
    for name, why in reasons.items():
        by_reason[why].append(label(name))
    for why, labels in by_reason.items():
        warnings.warn(f"{', '.join(labels)} cannot {purpose}: {why}", stacklevel=stacklevel + 1)
