"""Saying what runs for each norm of a model, and why."""

from collections import Counter, defaultdict
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from bnorm import backends
from bnorm.core import depthwise, options
from bnorm.torch import compat, switch
from bnorm.torch.analysis import bypasses, survey
from bnorm.torch.analysis.chains import ChainSurvey, FoundChain
from bnorm.torch.dispatch import devices, threads
from bnorm.torch.fusion import methods
from bnorm.torch.fusion.chains import RAN_APART
from bnorm.torch.fusion.folded import Folded
from bnorm.torch.nn.fused import Fused
from bnorm.torch.nn.layer_calls import is_instance_norm
from bnorm.torch.nn.layers import SyncBatchNorm
from bnorm.torch.nn.norms import Delegating, is_trainable_norm, norm_of
from bnorm.torch.nn.recognition import is_norm, obstacle
from bnorm.torch.options import Act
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
    if any(site.fused for site in possible):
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
    return unreadable or (possible[0].detail if possible else "it has a forward of its own")


def _devices(norm: nn.Module) -> set[torch.device]:
    return {t.device for t in (*norm.parameters(False), *norm.buffers(False))}


def _outcome(
    norm: nn.Module,
    parent: nn.Module | None,
    sites: list[survey.NormSite],
    possible: list[survey.NormSite],
) -> tuple[str, str]:
    """Return a norm's status and detail, leaving chains aside.

    `sites` are its calls as the model is, and `possible` those with every block converted.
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
    sites: list[survey.NormSite],
    possible: list[survey.NormSite],
) -> tuple[str, str]:
    if isinstance(parent, Fused) and parent.fusing_norm(parent.norm) is not None:
        return "fused", f"{parent.activation or 'no activation'}, and any residual"
    if not (fused := [site for site in sites if site.fused]):
        return "plain", _why_plain(norm, parent, possible)
    share = _share(len(fused), len(sites))
    return "fused", ", ".join(dict.fromkeys(site.detail for site in fused)) + share


def _activation(act: Act | None) -> list[str]:
    return [repr(act.resolved())] if act else []


def _in_chains(model: nn.Module) -> dict[nn.Module, tuple[list[str], list[str]]]:
    """Map each norm to labels of the convolutions that it leads into, and of those it follows."""
    names = {module: escaped(name) for name, module in model.named_modules()}
    found: dict[nn.Module, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for chain in filter(_runs_as_one, ChainSurvey(model, assume_converted=False).found):
        layer = f"depthwise convolution {names.get(chain.layer, '')}"
        if chain.before is not None and _may_join(chain.before):
            found[chain.before][0].append(" + ".join([*_activation(chain.activation), layer]))
        if chain.after is not None and not is_instance_norm(chain.after):
            found[chain.after][1].append(layer)
    return found


def _runs_as_one(chain: FoundChain) -> bool:
    is_on_cpu = all(device.type == "cpu" for device in _devices(chain.layer))
    return is_on_cpu and not switch.reasons and chain.layer not in RAN_APART


def _may_join(norm: nn.Module) -> bool:
    """Whether the norm can lead a chain. What only a call can show is taken from the latest one."""
    is_default = getattr(norm, "backend", backends.AUTO) == backends.AUTO
    synchronizes = isinstance(norm, SyncBatchNorm) and norm.training
    if is_trainable_norm(norm):
        chosen = options.Options.of(norm)
        if norm.training and depthwise.refused_option(chosen):
            return False
    return is_default and not synchronizes and norm not in RAN_APART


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
    differ in shape, layout or dtype; from then on that add is no longer listed as fused. Nor is a
    chain whose latest call ran apart, as it does on shapes for which PyTorch is faster.
    """
    check_model(model)
    surveys = [survey.survey(model, assume_converted=assume).sites for assume in (False, True)]
    parents = {id(child): module for module in model.modules() for child in module.children()}
    bypassed, chains = bypasses.of(model), _in_chains(model)

    def entry(name: str, m: nn.Module) -> Entry:
        into, after = (", ".join(dict.fromkeys(part)) for part in chains[m])
        follows = f"; in a chain after {after}" if after else ""
        if isinstance(m, Folded):
            leads = f"; without gradients, in a chain with {into}" if into else ""
            return Entry(name, "folded", f"into {escaped(m.into)}{leads}{follows}")
        status, detail = _outcome(m, parents.get(id(m)), *(s.get(id(m), []) for s in surveys))
        if status != "skipped":
            if into:
                status, detail = (
                    "fused",
                    into + _share(len(chains[m][0]), len(surveys[0].get(id(m), []))),
                )
            detail += follows
        if m in bypassed and status != "skipped":
            status = status if bypassed[m] else "skipped"
            detail = f"{detail}; {BY_ITS_TENSORS} too" if bypassed[m] else BY_ITS_TENSORS
        return Entry(name, status, detail + _remarks(m))

    modules = model.named_modules()
    return Report(
        entry(name, m) for name, m in modules if is_norm(m) or norm_of(m) or isinstance(m, Folded)
    )
