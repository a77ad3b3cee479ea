"""Saying what runs for each norm of a model, and why."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from bnorm import backends
from bnorm.core import options, region
from bnorm.torch import compat, switch
from bnorm.torch.analysis import bypasses, survey
from bnorm.torch.dispatch import devices, threads
from bnorm.torch.fusion import methods
from bnorm.torch.fusion.folded import Folded
from bnorm.torch.fusion.layers import is_depthwise
from bnorm.torch.fusion.outcomes import RAN_APART
from bnorm.torch.nn.fused import Fused
from bnorm.torch.nn.layers import SyncBatchNorm
from bnorm.torch.nn.norms import Delegating, is_trainable_norm, norm_of
from bnorm.torch.nn.recognition import is_norm, obstacle
from bnorm.torch.tools.conversion import check_model
from bnorm.torch.tools.coverage import BY_ITS_TENSORS, why_not_as_converted
from bnorm.utilities.wording import escaped


class Entry(NamedTuple):
    """What `report` says of one norm."""

    name: str
    status: str
    """One of "fused", "plain" (alone on bnorm's kernels), "skipped" (the original) or "folded"."""
    detail: str
    """What the norm is fused with, or why it is not. This also names any back end but the CPU's."""


class Report(tuple[Entry, ...]):
    """One entry for each norm. It prints as a table."""

    @property
    def counts(self) -> Counter[str]:
        """How many norms have each status."""
        return Counter(entry.status for entry in self)

    def __str__(self) -> str:
        # Names are the user's text, and must not reach a terminal as control codes.
        labels = [escaped(entry.name) or "(the model)" for entry in self]
        width = max(map(len, labels), default=0)
        lines = [
            f"{n:{width}}  {e.status:7}  {e.detail}" for n, e in zip(labels, self, strict=True)
        ]
        statuses = ("fused", "plain", "skipped", *["folded"] * ("folded" in self.counts))
        counts = ", ".join(f"{self.counts[s]} {s}" for s in statuses)
        pool = "PyTorch's threads" if threads.uses_pytorchs() else "bnorm's own threads"
        if compat.missing:
            pool += (
                f"; {len(compat.missing)} of PyTorch's private names are replaced by slower code"
            )
        return "\n".join(
            [*lines, f"{len(self)} norms: {counts}; up to {torch.get_num_threads()} of {pool}"]
        )

    __repr__ = __str__


def _unreadable(block: nn.Module) -> str | None:
    """Return why the block's `forward` cannot be rewritten, or None if it can be."""
    cls = type(block)
    rewritten = methods.rewritten(getattr(cls, "forward", None))
    if why := survey.unconvertible(block):
        return f"{cls.__name__} {why}"
    return f"the forward of {cls.__name__} {rewritten}" if isinstance(rewritten, str) else None


def _why_plain(norm: nn.Module, parent: nn.Module | None, possible: list[survey.NormSite]) -> str:
    if any(site.joined for site in possible):
        return "the code around it has not been converted, or has changed since"
    if isinstance(norm, LazyModuleMixin):
        return "it is lazy, and is fused with nothing in its first call"
    if isinstance(norm_of(norm), Delegating):
        return "its class's own forward runs around it"
    if not compat.SHOWS_HOOKS:
        return "PyTorch's public API cannot tell whether it has hooks"
    if not compat.runs_only_forward(norm):
        return "it has hooks"
    # Graph modules hold their layers in bare modules.
    is_container = type(parent) is nn.Module or isinstance(parent, nn.ModuleList | nn.ModuleDict)
    unreadable = None if parent is None or is_container else _unreadable(parent)
    return unreadable or (possible[0].why if possible else "it has a forward of its own")


def _devices(norm: nn.Module) -> set[torch.device]:
    return {t.device for t in (*norm.parameters(False), *norm.buffers(False))}


def _outcome(
    norm: nn.Module,
    parent: nn.Module | None,
    sites: list[str],
    possible: list[survey.NormSite],
) -> tuple[str, str]:
    """Return a norm's status and detail.

    `sites` say what each of its calls is fused with as the model is, and `possible` are its calls
    with every block converted.
    """
    if switch.reasons:
        return "skipped", f"bnorm is off, since {switch.reasons[0]}"
    if why := why_not_as_converted(norm):
        return "skipped", why
    if norm_of(norm) is None:
        return "skipped", obstacle(norm) or "it has not been converted"
    for device in _devices(norm):
        if why := devices.obstacle(device, getattr(norm, "backend", backends.AUTO)):
            return "skipped", f"{why}, so PyTorch's operator runs"
    status, detail = _fused_or_plain(norm, parent, sites, possible)
    asked = getattr(norm, "backend", backends.AUTO)
    used = {devices.backend_for(device, asked) for device in _devices(norm)} or {
        devices.serving(torch.device("cpu"), asked)
    }
    return status, detail + "".join(f"; on {name}" for name in used - {"cpu"})


def _share(calls: int, total: int) -> str:
    return f" in {calls} of its {total} calls" if calls < total else ""


def _fused_or_plain(
    norm: nn.Module,
    parent: nn.Module | None,
    sites: list[str],
    possible: list[survey.NormSite],
) -> tuple[str, str]:
    if isinstance(parent, Fused) and parent.fusing_norm(parent.norm) is not None:
        return "fused", f"{parent.activation or 'no activation'}, and any residual"
    if not (fused := [*filter(None, sites)]):
        return "plain", _why_plain(norm, parent, possible)
    share = _share(len(fused), len(sites))
    return "fused", ", ".join(dict.fromkeys(fused)) + share


def _may_be_in_a_region(norm: nn.Module) -> bool:
    """Whether nothing that the report shows anyway keeps the norm apart from the convolutions."""
    if is_trainable_norm(norm) and norm.training:
        has_option = region.refused_option(options.Options.of(norm))
        if has_option or isinstance(norm, SyncBatchNorm):
            return False
    is_default = getattr(norm, "backend", backends.AUTO) == backends.AUTO
    return is_default and all(device.type == "cpu" for device in _devices(norm))


def _label(layer: nn.Module, names: Mapping[nn.Module, str]) -> str:
    kind = "depthwise convolution" if is_depthwise(layer) else "pointwise convolution"
    kind = "linear layer" if isinstance(layer, nn.Linear) else kind
    return f"{kind} {escaped(names.get(layer, ''))}"


def _site(
    norm: nn.Module, site: survey.NormSite, names: Mapping[nn.Module, str]
) -> tuple[str, list[str]]:
    """What one call of a norm is fused with, and remarks on the convolutions that were left."""
    layers = [layer for layer in (site.before, site.after) if layer is not None]
    if not (layers and _may_be_in_a_region(norm)):
        return " + ".join(site.joined), []
    if why := RAN_APART.get(norm):
        return " + ".join(site.joined), [f"in no region, since {why}"]
    left = [f"{_label(m, names)} is left, since {RAN_APART[m]}" for m in layers if m in RAN_APART]
    before, after = (
        [_label(layer, names)] if layer is not None and layer not in RAN_APART else []
        for layer in (site.before, site.after)
    )
    return " + ".join([*before, *["norm"] * bool(before), *site.joined, *after]), left


def _remarks(norm: nn.Module) -> str:
    remarks = ["synchronized"] * isinstance(norm, SyncBatchNorm)
    if is_trainable_norm(norm):
        remarks += [
            f"{name}={value!r}" for name, value in options.Options.of(norm).changed().items()
        ]
    remarks += ["frozen"] * (getattr(norm, "bnorm_frozen", None) is not None)
    remarks += [f"not folded: {why}" for why in [getattr(norm, "bnorm_unfolded", None)] if why]
    return "".join(f"; {remark}" for remark in remarks)


def report(model: nn.Module) -> Report:
    """Every norm of a model, as it is now: fused with what, plain or skipped, and why.

    It reads the model's code and does not run it. Only a run can show that the operands of an add
    differ in shape, layout or dtype, or that a convolution has shapes on which PyTorch is faster.
    From then on the report says so.
    """
    check_model(model)
    now, possible = (survey.survey(model, assume_converted=assume) for assume in (False, True))
    parents = {id(child): module for module in model.modules() for child in module.children()}
    bypassed, names = bypasses.of(model), {module: name for name, module in model.named_modules()}

    def entry(name: str, m: nn.Module) -> Entry:
        if isinstance(m, Folded):
            is_joined = id(m) in now.in_regions and not switch.reasons
            return Entry(name, "folded", f"into {escaped(m.into)}" + "; in a region" * is_joined)
        sites = [_site(m, site, names) for site in now.sites.get(id(m), [])]
        fused, left = [own for own, _ in sites], [remark for _, own in sites for remark in own]
        status, detail = _outcome(m, parents.get(id(m)), fused, possible.sites.get(id(m), []))
        if id(m) in now.left_out:
            layer, why = now.left_out[id(m)]
            left.append(f"{_label(layer, names)} is left, since {why}")
        detail += "".join(f"; {remark}" for remark in dict.fromkeys(left) if status != "skipped")
        if m in bypassed and status != "skipped":
            status = status if bypassed[m] else "skipped"
            detail = f"{detail}; {BY_ITS_TENSORS} too" if bypassed[m] else BY_ITS_TENSORS
        return Entry(name, status, detail + _remarks(m))

    modules = model.named_modules()
    return Report(
        entry(name, m) for name, m in modules if is_norm(m) or norm_of(m) or isinstance(m, Folded)
    )
