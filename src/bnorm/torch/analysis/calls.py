"""The calls that a chain comes to, given what its latest run has noted in `fusion.outcomes`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from bnorm import backends
from bnorm.core import options, region
from bnorm.torch import compat
from bnorm.torch.analysis.chains import Chain, ChainSurvey
from bnorm.torch.fusion import outcomes
from bnorm.torch.fusion.folded import Folded
from bnorm.torch.fusion.outcomes import How
from bnorm.torch.fusion.steps import Convolving, Normalizing, Waiting
from bnorm.torch.nn.layer_calls import is_instance_norm
from bnorm.torch.nn.layers import SyncBatchNorm
from bnorm.torch.nn.norms import is_trainable_norm


class Call(NamedTuple):
    """Steps that run at once."""

    steps: tuple[Waiting, ...]
    cut: str | None
    """Why a neighbour in the chain is not among them, or None if they are the whole chain."""
    ending: str
    """Why the next step is not."""

    @property
    def is_region(self) -> bool:
        """Whether bnorm runs a convolution. A pointwise one by itself stays with PyTorch."""
        convolutions = [step for step in self.steps if isinstance(step, Convolving)]
        return bool(convolutions) and (len(self.steps) > 1 or convolutions[0].is_depthwise)


class Site(NamedTuple):
    """One call of a norm."""

    joined: tuple[str, ...]
    """The steps on single elements that run with the norm."""
    why: str
    """Why no more of those do."""
    apart: tuple[str, ...] = ()
    """Those that the code would allow, but that have run by themselves."""
    before: nn.Module | None = None
    after: nn.Module | None = None
    """These two are the convolutions next to it in a region."""
    cut: str | None = None
    """Why it has run apart from the convolutions of its chain."""

    @property
    def is_in_region(self) -> bool:
        return self.before is not None or self.after is not None

    @property
    def is_fused(self) -> bool:
        return bool(self.joined) or self.is_in_region


def _why_in_no_region(norm: nn.Module) -> str | None:
    """What keeps the norm from any convolution, whatever its input."""
    if is_instance_norm(norm):
        return "it is an instance norm"
    if is_trainable_norm(norm) and norm.training:
        if option := region.refused_option(options.Options.of(norm)):
            return f"it trains with {option}"
        if isinstance(norm, SyncBatchNorm):
            return "it is synchronized"
    if getattr(norm, "backend", backends.AUTO) != backends.AUTO:
        return "it has another back end"
    is_on_cpu = all(t.is_cpu for t in (*norm.parameters(False), *norm.buffers(False)))
    return None if is_on_cpu else "it is not on the CPU"


def _why_alone(step: Waiting) -> str | None:
    if step.module is None:
        return None
    noted = outcomes.why_apart(step.module, How.ALONE)
    if isinstance(step, Convolving):
        return noted
    return _why_in_no_region(step.module) or noted


def _why_first(step: Waiting, is_compiled: bool) -> str | None:
    if is_compiled and isinstance(step, Convolving) and step.widths:
        return "padding runs apart in compiled code"
    return None if step.module is None else outcomes.why_apart(step.module, How.FIRST)


def _calls_of(chain: Chain, is_compiled: bool) -> Iterator[Call]:
    """Cut the chain wherever it has been cut. A convolution that ran alone is in no call."""
    steps, start, cut = chain.steps, 0, None
    if not any(isinstance(step, Convolving) for step in steps):
        yield Call(steps, None, chain.ending)
        return
    for i, step in enumerate(steps):
        alone, first = _why_alone(step), _why_first(step, is_compiled)
        is_norm = isinstance(step, Normalizing)
        if alone:
            cut = f"the {'norm' if is_norm else 'convolution'} beside it runs apart: {alone}"
        elif first:
            cut = f"the region is cut before the {'norm' if is_norm else 'convolution'}: {first}"
        else:
            continue
        if start < i:
            yield Call(steps[start:i], cut, cut)
        if alone and is_norm:
            yield Call((step,), alone, chain.ending if i + 1 == len(steps) else alone)
        start = i + bool(alone)
    if start < len(steps):
        yield Call(steps[start:], cut, chain.ending)


def _names(step: Normalizing) -> tuple[str, ...]:
    added = ["drop path"] * (step.factor is not None) + ["add"] * (step.added is not None)
    activation = [repr(step.activation.resolved())] if step.activation else []
    activation = activation if step.leak is None else ["prelu"]
    return (*activation, *added) if step.activates_first else (*added, *activation)


def _own_sites(step: Normalizing, ending: str) -> Iterator[tuple[nn.Module, Site]]:
    """The sites of the step's norm and of its residual's, as `Running._in_pieces` leaves them."""
    if step.added is not None and step.added.norm is not None:
        other, joined = step.added.norm.module, ("add to another norm",)
        why = outcomes.why_apart(step.module, How.WITHOUT_OTHER_NORM)
        yield other, Site((), why, joined) if why else Site(joined, ending)
        step = step._replace(added=step.added._replace(norm=None))
    names = _names(step)
    if step.is_lone_call or not (why := outcomes.why_apart(step.module, How.IN_PIECES)):
        yield step.module, Site(names, ending)
    else:
        taken = step.activates_first and step.leak is None
        yield step.module, Site(names[:taken], why, names[taken:])


def _sites_in(call: Call) -> Iterator[tuple[nn.Module, Site]]:
    layers = [step.module if isinstance(step, Convolving) else None for step in call.steps]
    for i, step in enumerate(call.steps):
        if isinstance(step, Normalizing) and step.module is not None:
            before, after = [None, *layers][i], [*layers, None][i + 1]
            cut = outcomes.why_apart(step.module, How.ALONE) if call.cut else None
            for norm, site in _own_sites(step, call.ending):
                is_own = norm is step.module
                yield norm, site._replace(before=before, after=after, cut=cut) if is_own else site


def compiled_parts(model: nn.Module) -> set[nn.Module]:
    """The modules that are within a compiled one, or that have last run in compiled code."""
    found = {module for module in model.modules() if outcomes.ran_compiled(module)}
    for module in model.modules():
        is_wrapper = compat.uncompiled(module) is not module
        if is_wrapper or any(map(compat.compiler_of, vars(module).values())):
            found.update(module.modules())
    return found


class Calls:
    """All calls of a model's norms, as it is or as if every block were converted."""

    def __init__(
        self, model: nn.Module, *, assume_converted: bool, trusts_defaults: bool = True
    ) -> None:
        self._survey = ChainSurvey(assume_converted)
        self._survey.trusts_defaults = trusts_defaults
        # Two norms meet in an add only with gradients, which a model in eval mode seldom has.
        with torch.set_grad_enabled(model.training):
            self._survey.cover(model)
        self.compiled = compiled_parts(model)
        self.sites: dict[nn.Module, list[Site]] = defaultdict(list)
        self.regions: list[list[nn.Module]] = []
        self.in_regions: set[nn.Module] = set()
        """The norms and convolutions of all regions, and what `fold` has left of norms there."""
        self._left: dict[nn.Module, str | None] = {}
        for chain in self._survey.chains:
            for call in _calls_of(chain, not self.compiled.isdisjoint(chain.norms)):
                self._add(call, chain)

    def _add(self, call: Call, chain: Chain) -> None:
        for norm, site in _sites_in(call):
            self.sites[norm].append(site)
        modules = [step.module for step in call.steps if step.module is not None]
        if not call.is_region:
            self._left |= dict.fromkeys(modules, call.cut)
            return
        last = call.steps[-1]
        if isinstance(last, Normalizing) and last.added and last.added.norm:
            modules.append(last.added.norm.module)
        self.regions.append(modules)
        self.in_regions.update(modules, (m for m in chain.norms if isinstance(m, Folded)))

    def ran(self, norm: nn.Module) -> list[outcomes.Ran]:
        """The norm's latest eager calls: at most as many as the code shows for one of the model."""
        return outcomes.latest_calls(norm, max(len(self.sites[norm]), 1))

    def is_called(self, norm: nn.Module) -> bool:
        return id(norm) in self._survey.called

    def left_beside(self, norm: nn.Module) -> Iterator[tuple[nn.Module, str]]:
        """The convolutions next to a norm that PyTorch runs, each with the reason."""
        if not all(t.is_cpu for t in norm.buffers(False)):
            return  # A GPU has no regions with convolutions.
        for layer in self._survey.neighbours[norm]:
            if layer not in self.in_regions:
                known = self._left.get(layer), self._survey.refusals.get(layer)
                noted = outcomes.why_apart(layer, How.ALONE)
                yield layer, next(filter(None, (noted, *known)), "it is in no norm's region")
