"""Which depthwise convolutions of a model would run as one call with a neighbouring norm."""

from typing import Any, NamedTuple

from torch import nn

from bnorm.core import depthwise
from bnorm.torch.analysis.interpreter import UNKNOWN
from bnorm.torch.analysis.survey import Survey
from bnorm.torch.fusion import padding
from bnorm.torch.fusion.box import Box
from bnorm.torch.fusion.chaining import Chain, ChainingRun, chain_in
from bnorm.torch.nn.chains import EMPTY, is_depthwise
from bnorm.torch.nn.folded import Folded
from bnorm.torch.nn.norms import norm_of
from bnorm.torch.options import Act

# Whether code only pads is tried on an input of this many positions along each axis.
_SAMPLE_SIZE = 61


class Found(NamedTuple):
    """One call of a convolution. Its neighbours are norms, or what `fold` has left of them."""

    before: nn.Module | None
    activation: Act | None
    layer: nn.Module
    after: nn.Module | None
    after_activation: Act | None


def _is_neighbour(module: nn.Module) -> bool:
    return isinstance(module, Folded) or norm_of(module) is not None


def _is_taken(module: Any) -> bool:
    return is_depthwise(module) and bool(module.groups >= depthwise.MIN_CHANNELS)


class Chains(Survey, ChainingRun):
    """It goes as a run without gradients does, in which a convolution takes what follows it."""

    def __init__(self, model: nn.Module, *, assume_converted: bool) -> None:
        super().__init__(assume_converted)
        self._callee: Any = None
        self._routes: list[list[Any]] = []
        self.found: list[Found] = []
        if any(map(_is_taken, model.modules())):
            for module in model.modules():
                if any(map(_is_neighbour, module.modules())):
                    self.start(module)
        self._blocks = {id(block): block for route in self._routes for block in route}

    @property
    def members(self) -> list[nn.Module]:
        """Those that have to be marked. A norm after a convolution is taken without."""
        folded = [found.after for found in self.found if isinstance(found.after, Folded)]
        norms = [found.before for found in self.found if found.before is not None]
        return [*norms, *(found.layer for found in self.found), *folded]

    def _mark(self, module: Any) -> Chain | None:
        if not self._assume_converted:
            return super()._mark(module)
        return EMPTY if _is_neighbour(module) or _is_taken(module) else None

    def _call_marked(self, mark: Chain, callee: Any, value: Any) -> Any:
        if isinstance(callee, Folded) and not isinstance(value, Box):
            value = self._extend(value, mark)
            value.folded_before = callee
            return value
        self._callee = callee
        result = super()._call_marked(mark, callee, value)
        self._callee = None
        if isinstance(callee, Folded) and isinstance(result, Box):
            result.folded_after = callee  # type: ignore[attr-defined]
        return result

    def _extend(self, value: Any, chain: Chain) -> Any:
        box: Any = super()._extend(value, chain)
        box.folded_before = getattr(value, "folded_before", None)
        box.folded_after = getattr(value, "folded_after", None)
        return box

    def _shape(self, x: Any) -> tuple[int, ...] | None:
        layer = self._callee
        if not is_depthwise(layer):
            return 1, 1, _SAMPLE_SIZE, _SAMPLE_SIZE
        return 1, layer.groups, *[_SAMPLE_SIZE] * (layer.weight.dim() - 2)

    def _can_wait(self) -> bool:
        return True

    def _note(self, *arguments: Any) -> padding.Noted | None:
        callee, shape, widths, args, kwargs = arguments
        if callee is padding.PAD and args and (args[0] is UNKNOWN or UNKNOWN in args[0]):
            args = (0, 0), *args[1:]
        return padding.note(callee, shape, widths, args, kwargs)

    def _for_add(self, value: Any) -> Any:
        if (chain := chain_in(value)) is not None and chain.after is not None:
            value.folded_after = chain.after[1]
        return super()._for_add(value)

    def _finish(self, box: Any, activation: Act | None, why: Any) -> Any:
        self._stop_waiting(box)
        if isinstance(box.normalizer, Chain) and (chain := box.normalizer).layer is not None:
            before = chain.before[1] if chain.before else chain.activation and box.folded_before
            after = chain.after[1] if chain.after else box.folded_after
            if before is not None or after is not None:
                self.found.append(Found(before, chain.activation, chain.layer, after, activation))
                self._routes.append(box.route)
        return UNKNOWN
