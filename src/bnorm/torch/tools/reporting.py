"""Saying what runs for each norm of a model, and why."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from bnorm import backends
from bnorm.core import options
from bnorm.torch import compat, switch
from bnorm.torch.analysis import bypasses, survey
from bnorm.torch.analysis.calls import Calls, Site
from bnorm.torch.analysis.chains import watcher_of
from bnorm.torch.dispatch import devices
from bnorm.torch.fusion import methods, outcomes
from bnorm.torch.fusion.folded import Folded
from bnorm.torch.nn.fused import Fused
from bnorm.torch.nn.layer_calls import is_instance_norm
from bnorm.torch.nn.layers import SyncBatchNorm
from bnorm.torch.nn.norms import Delegating, is_trainable_norm, norm_of
from bnorm.torch.nn.recognition import is_norm, obstacle
from bnorm.torch.tools.conversion import check_model
from bnorm.torch.tools.coverage import BY_ITS_TENSORS, INSTANCE_NORM, why_not_as_converted
from bnorm.torch.tools.reports import Cause, Entry, Report
from bnorm.utilities.wording import escaped

_ANOTHER_WAY = "its latest call took another way through the code than default arguments do"


class _Obstacle(NamedTuple):
    """Something at a norm that runs apart: the norm itself, a step or a convolution."""

    what: str
    module: nn.Module
    why: str


class _Finding(NamedTuple):
    status: str
    detail: str
    fused: float = 0
    """The part of the norm's bytes that are fused."""
    obstacles: tuple[_Obstacle, ...] = ()


def _unreadable(block: nn.Module) -> str | None:
    """Return why the block's `forward` cannot be rewritten, or None if it can be."""
    cls, name = type(block), escaped(type(block).__name__)
    rewritten = methods.rewritten(getattr(cls, "forward", None))
    if why := survey.unconvertible(block):
        return f"{name} {why}"
    return f"the forward of {name} {rewritten}" if isinstance(rewritten, str) else None


def _devices(norm: nn.Module) -> set[torch.device]:
    return {t.device for t in (*norm.parameters(False), *norm.buffers(False))}


def _why_skipped(norm: nn.Module) -> str | None:
    if switch.reasons:
        return f"bnorm is off, since {switch.reasons[0]}"
    if why := why_not_as_converted(norm):
        return why
    if norm_of(norm) is None:
        unconverted = INSTANCE_NORM if is_instance_norm(norm) else "it has not been converted"
        return obstacle(norm) or unconverted
    for device in _devices(norm):
        if why := devices.obstacle(device, getattr(norm, "backend", backends.AUTO)):
            return f"{why}, so PyTorch's operator runs"
    return None


def _other_backends(norm: nn.Module) -> str:
    asked = getattr(norm, "backend", backends.AUTO)
    used = {devices.backend_for(device, asked) for device in _devices(norm)} or {
        devices.serving(torch.device("cpu"), asked)
    }
    return "".join(f"; on {name}" for name in used - {"cpu"})


def _kind(layer: nn.Module) -> str:
    if isinstance(layer, nn.Linear):
        return "linear layer"
    return "pointwise convolution" if layer.groups == 1 else "depthwise convolution"


def _remarks(norm: nn.Module) -> str:
    remarks = ["synchronized"] * isinstance(norm, SyncBatchNorm)
    if is_trainable_norm(norm):
        remarks += [
            f"{name}={value!r}" for name, value in options.Options.of(norm).changed().items()
        ]
    remarks += ["frozen"] * (getattr(norm, "bnorm_frozen", None) is not None)
    remarks += [f"not folded: {why}" for why in [getattr(norm, "bnorm_unfolded", None)] if why]
    return "".join(f"; {remark}" for remark in remarks)


class _Reporter:
    """Finds what there is to say of each norm of one model."""

    def __init__(self, model: nn.Module) -> None:
        self.calls, self._possible = (Calls(model, assume_converted=a) for a in (False, True))
        self.names = {module: name for name, module in model.named_modules()}
        self._parents = {child: module for module in model.modules() for child in module.children()}
        self._bypassed = bypasses.of(model)
        self._by_id = {id(module): module for module in self.names}
        self._model = model

    @functools.cached_property
    def _with_any_arguments(self) -> Calls:
        return Calls(self._model, assume_converted=False, trusts_defaults=False)

    def _region_of(self, ran: outcomes.Ran) -> list[nn.Module]:
        """The modules of the call's region, if that had a convolution."""
        members = [self._by_id[key] for key in ran.region if key in self._by_id]
        return members if any(isinstance(m, compat.FOLDABLE_LAYERS) for m in members) else []

    def _unforeseen(self, norm: nn.Module) -> outcomes.Ran | None:
        """The norm's latest call, if its arguments may have led it another way than the defaults.
        Any other difference means that the model has changed since."""
        sites = self.calls.sites[norm]
        foreseen = {(site.is_fused, site.is_in_region) for site in sites} or {(False, False)}
        for ran in outcomes.latest_calls(norm):
            is_new = (ran.is_fused, bool(self._region_of(ran))) not in foreseen
            if is_new and self._with_any_arguments.sites[norm] != sites:
                return ran
        return None

    def regions(self) -> list[list[nn.Module]]:
        instead = {m: ran for m in self.names if (ran := self._unforeseen(m))}
        foreseen = (own for own in self.calls.regions if instead.keys().isdisjoint(own))
        return [*foreseen, *filter(None, map(self._region_of, instead.values()))]

    def _as_it_ran(self, norm: nn.Module, ran: outcomes.Ran) -> _Finding:
        if not ran.is_fused:
            return _Finding("plain", _ANOTHER_WAY, 0, (_Obstacle("plain", norm, _ANOTHER_WAY),))
        steps = ["add"] * ran.is_added + [repr(a.resolved()) for a in [ran.activation] if a]
        joined = "a region" if ran.region else " + ".join(steps)
        return _Finding("fused", f"{joined}, since {_ANOTHER_WAY}", 1)

    def finding(self, norm: nn.Module) -> _Finding:
        if isinstance(norm, Folded):
            is_joined = norm in self.calls.in_regions and not switch.reasons
            return _Finding("folded", f"into {escaped(norm.into)}" + "; in a region" * is_joined)
        if why := self._why_skipped(norm):
            return _Finding("skipped", why + _remarks(norm), 0, (_Obstacle("skipped", norm, why),))
        if ran := self._unforeseen(norm):
            return self._as_it_ran(norm, ran)
        status, detail, fused, obstacles = self._fused_or_plain(norm)
        detail += _other_backends(norm)
        left = [*self.calls.left_beside(norm)]
        cuts = dict.fromkeys(site.cut for site in self.calls.sites[norm] if site.cut and not left)
        detail += "".join(f"; in no region, since {why}" for why in cuts)
        for layer, why in left:
            detail += f"; {self._label(layer)} is left, since {why}"
            obstacles += (_Obstacle(f"{_kind(layer)} left", layer, why),)
        detail += f"; {BY_ITS_TENSORS} too" * (norm in self._bypassed)
        return _Finding(status, detail + _remarks(norm), fused, obstacles)

    def _why_skipped(self, norm: nn.Module) -> str | None:
        if why := _why_skipped(norm):
            return why
        if norm in self._bypassed and not self._bypassed[norm]:
            return BY_ITS_TENSORS
        is_given = not norm.training and getattr(norm, "running_mean", None) is not None
        is_given = is_given or not is_trainable_norm(norm)
        if is_given and norm in self.calls.compiled and norm not in self.calls.in_regions:
            return "the compiler fuses a norm with given statistics by itself"
        return None

    def _fused_or_plain(self, norm: nn.Module) -> _Finding:
        parent, sites = self._parents.get(norm), self.calls.sites[norm]
        if isinstance(parent, Fused) and parent.fusing_norm(parent.norm) is not None:
            return _Finding("fused", f"{parent.activation or 'no activation'}, and any residual", 1)
        pieces = dict.fromkeys(
            _Obstacle(f"{' + '.join(site.apart)} ran apart", norm, site.why)
            for site in sites
            if site.apart
        )
        in_pieces = "; ".join(f"{what}, since {why}" for what, _, why in pieces)
        if fused := [self._steps(norm, site) for site in sites if site.is_fused]:
            detail = ", ".join(dict.fromkeys(fused))
            detail += f" in {len(fused)} of its {len(sites)} calls" * (len(fused) < len(sites))
            ends = (s.why for s in sites if s.is_fused and not s.joined and s.after is None)
            for why in dict.fromkeys(ends):
                detail += f"; nothing joins after it, since {why}"
            detail += f"; {in_pieces}" * bool(pieces)
            plain = (_Obstacle("plain", norm, s.why) for s in sites if not (s.is_fused or s.apart))
            return _Finding("fused", detail, self._fused_part(norm), (*pieces, *plain))
        if pieces:
            return _Finding("plain", in_pieces, 0, tuple(pieces))
        why = self._why_plain(norm, parent)
        return _Finding("plain", why, 0, (_Obstacle("plain", norm, why),))

    def _fused_part(self, norm: nn.Module) -> float:
        sites, calls = self.calls.sites[norm], self.calls.ran(norm)
        sizes = [sum(ran.size for ran in calls if ran.is_fused is way) for way in (True, False)]
        part = sum(site.is_fused for site in sites) / len(sites)
        return sizes[0] / sum(sizes) if part < 1 and all(sizes) else part

    def _why_plain(self, norm: nn.Module, parent: nn.Module | None) -> str:
        possible = self._possible.sites[norm]
        if any(site.joined for site in possible):
            return "the code around it has not been converted, or has changed since"
        if isinstance(norm, LazyModuleMixin):
            return "it is lazy, and is fused with nothing in its first call"
        if isinstance(norm_of(norm), Delegating):
            return "its class's own forward runs around it"
        if not compat.SHOWS_HOOKS:
            return "PyTorch's public API cannot tell whether it has hooks"
        if watcher := watcher_of(norm):
            return f"it {watcher}"
        if parent is not None and not self._possible.is_called(norm) and not _unreadable(parent):
            return "no code that can be followed calls it"
        # Graph modules hold their layers in bare modules.
        is_container = type(parent) is nn.Module or isinstance(
            parent, nn.ModuleList | nn.ModuleDict
        )
        unreadable = None if parent is None or is_container else _unreadable(parent)
        return unreadable or (possible[0].why if possible else "it has a forward of its own")

    def _label(self, layer: nn.Module) -> str:
        return f"{_kind(layer)} {escaped(self.names.get(layer, ''))}"

    def _steps(self, norm: nn.Module, site: Site) -> str:
        # Only a run shows whether a product is one with a gate.
        firsts = (ran.region[:2] for ran in self.calls.ran(norm))
        is_gated = site.before is not None and (outcomes.NO_MODULE, id(site.before)) in firsts
        before = [] if site.before is None else [self._label(site.before), "norm"]
        after = [] if site.after is None else [self._label(site.after)]
        return " + ".join([*["gate"] * is_gated, *before, *site.joined, *after])


def _causes(
    findings: Mapping[nn.Module, _Finding],
    sizes: Mapping[nn.Module, int],
    names: Mapping[nn.Module, str],
) -> Iterator[Cause]:
    """The obstacles by their reasons. Each weighs as much as the norms at which it is met."""
    weights: Counter[tuple[str, str]] = Counter()
    concerned: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for norm, size in sizes.items():
        obstacles = findings[norm].obstacles
        weights.update(dict.fromkeys([(what, why) for what, _, why in obstacles], size))
        for what, module, why in obstacles:
            concerned[what, why][names.get(module, "")] = None
    total = sum(sizes.values())
    for (what, why), size in weights.most_common():
        yield Cause(size / total, what, tuple(concerned[what, why]), why)


def report(model: nn.Module) -> Report:
    """Every norm of a model, as it is now: fused with what, plain or skipped, and why.

    It reads the model's code and does not run it. Only a run can show what depends on the tensors,
    such as shapes on which PyTorch is faster, and how many bytes each norm gets. From then on the
    report says so.
    """
    check_model(model)
    reporter = _Reporter(model)
    names = reporter.names
    norms = [m for m in names if is_norm(m) or is_instance_norm(m) or norm_of(m)]
    listed = {*norms, *(m for m in names if isinstance(m, Folded))}
    findings = {m: reporter.finding(m) for m in names if m in listed}
    result = Report(Entry(names[m], own.status, own.detail) for m, own in findings.items())
    if not switch.reasons:
        regions = (tuple(names.get(m, "") for m in own) for own in reporter.regions())
        result.regions = tuple(dict.fromkeys(regions))
    seen = {
        n: sum(ran.size for ran in reporter.calls.ran(n)) + outcomes.traced_bytes(n) for n in norms
    }
    if sizes := {norm: size for norm, size in seen.items() if size}:
        fused = sum(size * findings[norm].fused for norm, size in sizes.items())
        result.fused_share, result.unweighed = fused / sum(sizes.values()), len(norms) - len(sizes)
        result.causes = tuple(_causes(findings, sizes, names))
    return result
