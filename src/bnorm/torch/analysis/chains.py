"""The survey behind `report`: which steps wait together, and why no further one joins them."""

from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from bnorm.torch import compat
from bnorm.torch.analysis.interpreter import UNKNOWN
from bnorm.torch.analysis.survey import Survey, SurveyBox
from bnorm.torch.fusion import drop_path, layers
from bnorm.torch.fusion.box import Box
from bnorm.torch.fusion.run import OTHER_CODE, READ, RETURNED
from bnorm.torch.fusion.steps import Convolving, Waiting
from bnorm.torch.nn.norms import norm_of
from bnorm.utilities.wording import escaped


class Chain(NamedTuple):
    """The steps of one box. They run as one call, unless their tensors make it a few."""

    steps: tuple[Waiting, ...]
    norms: tuple[nn.Module, ...]
    ending: str
    """Why no further step joins them."""


def watcher_of(module: nn.Module) -> str | None:
    """What makes a call of the module more than its class's `forward`, as in "has hooks"."""
    if vars(module).get(compat.COMPILED_CALL) is not None:
        return "is compiled by itself"
    if "forward" in vars(module):
        return "has had its forward replaced"
    return None if compat.runs_only_forward(module) else "has hooks"


def _is_candidate(callee: Any) -> bool:
    """Whether it is a pointwise convolution, or a depthwise one of any kind."""
    if not isinstance(callee, compat.FOLDABLE_LAYERS):
        return False
    layer: Any = callee
    return layers.kind_of(layer) is not None or 1 < layer.groups == layer.in_channels


def _why_not_after(box: Box, layer: nn.Module) -> str:
    """Why a convolution that a region could take starts a box of its own."""
    if box.last is not None and (box.last.added is not None or box.last.factor is not None):
        return "a region ends after an add or drop path"
    if not box.norms:
        return "another convolution follows it"
    if layers.kind_of(layer) == layers.STRIDED:
        return "a pointwise convolution with a stride starts a new region"
    return "the region has as many convolutions as it takes"


class ChainSurvey(Survey):
    """A survey that keeps its chains, and knows which convolutions are next to which norms."""

    def __init__(self, assume_converted: bool) -> None:
        super().__init__(assume_converted)
        self.chains: list[Chain] = []
        self.neighbours: dict[nn.Module, dict[nn.Module, None]] = defaultdict(dict)
        """For each norm, the convolutions that make its input or get its result, in order."""
        self.refusals: dict[nn.Module, str] = {}
        """Why these convolutions join no norm's chain, as far as the code shows."""
        self._latest_read: Any = None

    def value(self, value: Any, why: Any = READ) -> Any:
        self._latest_read = value
        return super().value(value, why)

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_norm = isinstance(callee, nn.Module) and norm_of(callee) is not None
        if not (is_norm or _is_candidate(callee)):
            return super().call(callee, value, *args, **kwargs)
        is_read = value is UNKNOWN and self.place is not None and self.place.reads_a_variable()
        given = self._latest_read if is_read else value
        source = given.source if isinstance(given, SurveyBox) else None
        result = super().call(callee, value, *args, **kwargs)
        if is_norm and _is_candidate(source):
            self.neighbours[callee][source] = None  # type: ignore[index]
        elif not is_norm and source is not None and norm_of(source):
            self.neighbours[source][callee] = None
            if not given.waits and given.ending:
                self.refusals.setdefault(callee, f"no norm takes its result, and {given.ending}")
        if not is_norm and layers.kind_of(callee) is None:
            self.refusals[callee] = (
                "it is transposed, has three dimensions or multiplies its channels"
            )
        elif not is_norm and (watcher := watcher_of(callee)):
            self.refusals[callee] = f"it {watcher}"
        return self._from(callee, result)

    def _from(self, source: nn.Module | None, result: Any, ending: str = "") -> Any:
        """The result in a box that names its source. One that has run stays known this way."""
        if result is UNKNOWN:
            result = SurveyBox(UNKNOWN)
            result.waits, result.result, result.ending = False, UNKNOWN, ending
        if isinstance(result, SurveyBox):
            result.source = source
        return result

    def _activate(self, box: Any, activation: Any, leak: Any = None) -> Any:
        result = super()._activate(box, activation, leak)
        return self._from(box.source, result, "a region ends after an add")

    def _convolve(self, layer: Any, *rest: Any) -> Box | None:
        is_on_gpu = any(weight.is_cuda for weight in layer.parameters())
        return None if is_on_gpu else super()._convolve(layer, *rest)

    def _factor(self, box: Box, callee: Any, args: Any, kwargs: Any) -> Any:
        # Drop path may be off. On the meta device it draws no random numbers, but for the CPU's.
        with suppress(Exception), torch.random.fork_rng(devices=[]):
            like = torch.empty(2, 1, 1, 1, device="meta")
            if UNKNOWN not in (*args, *kwargs.values()):
                factor = drop_path.factor(callee, like, like.dtype, args, kwargs)
                return None if factor is None else UNKNOWN
        return UNKNOWN

    def _note_left_out(self, layer: Any, why: str) -> None:
        self.refusals[layer] = why

    def _finish(self, box: Any, why: Any) -> Any:
        box.ending = self._ending(box, why)
        steps = (*box.steps, *[box.last] * (box.last is not None))
        if box.norms or box.has_both_layers_of_a_gate:
            self.chains.append(Chain(steps, box.norms, box.ending))
            box.ending = box.ending.replace("its result", "the norm's result", 1)
        elif steps and isinstance(last := box.steps[-1], Convolving):
            is_for_norm = isinstance(why, nn.Module) and norm_of(why) is not None
            if is_for_norm or last.module not in self.refusals:
                self.refusals[last.module] = box.ending
        return super()._finish(box, why)

    def _ending(self, box: Box, why: Any) -> str:
        """Put into words what `Run.value` is given as its `why`."""
        place = self.place
        if why is None or place is None:
            return "nothing more can join an add and its activation"
        if why is READ and place.is_early_read():
            return f"its result {place.use()} in {place}, and elsewhere too"
        if why is READ or why is RETURNED:
            return f"its result {place.use()} in {place}"
        if why is OTHER_CODE:
            return f"{place.effect()} runs in {place}, before its result is used"
        if isinstance(why, str):
            return f"{why}, in {place}"
        if why is UNKNOWN:
            return f"its result is read by {place.effect()} in {place}"
        name = escaped(getattr(why, "__name__", type(why).__name__))
        reading = f"its result is read by `{name}` in {place}"
        if isinstance(why, nn.Module) and (watcher := watcher_of(why)):
            return f"{reading}, and that module {watcher}"
        if _is_candidate(why) and (kind := layers.kind_of(why)) and not box.takes_convolution(kind):
            return f"{reading}, and {_why_not_after(box, why)}"
        return reading
