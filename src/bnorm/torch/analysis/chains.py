"""Which depthwise convolutions of a model would run as one call with a neighbouring norm."""

from typing import Any, NamedTuple

from torch import nn

from bnorm.core import depthwise
from bnorm.torch.analysis.interpreter import UNKNOWN
from bnorm.torch.analysis.survey import Survey, SurveyBox
from bnorm.torch.fusion import padding
from bnorm.torch.fusion.box import Box
from bnorm.torch.fusion.chaining import ChainingRun, chain_in
from bnorm.torch.fusion.chains import Chain, is_depthwise
from bnorm.torch.fusion.converted import Normalizer
from bnorm.torch.fusion.folded import Folded
from bnorm.torch.nn.layer_calls import is_instance_norm
from bnorm.torch.nn.norms import norm_of
from bnorm.torch.options import Act

# Whether code only pads is tried on an input of this many positions along each axis.
_SAMPLE_SIZE = 61


class FoundChain(NamedTuple):
    """One call of a convolution. Its neighbours are norms, or what `fold` has left of them."""

    before: nn.Module | None
    activation: Act | None
    layer: nn.Module
    after: nn.Module | None


class _WithNeighbours(SurveyBox):
    """A box that also remembers the convolution's neighbours which its chain does not run.

    These are what `fold` has left of a norm, or a second norm that leaves the chain for an add.
    """

    first: nn.Module | None = None
    second: nn.Module | None = None


def _is_neighbour(module: nn.Module) -> bool:
    return isinstance(module, Folded) or (
        norm_of(module) is not None and not is_instance_norm(module)
    )


def _is_chainable(module: Any) -> bool:
    """Whether the module is a depthwise convolution with enough channels for the kernels."""
    return is_depthwise(module) and bool(module.groups >= depthwise.MIN_CHANNELS)


class ChainSurvey(Survey, ChainingRun):
    """A survey that finds a model's chains.

    It goes as a run without gradients does, in which a convolution takes what follows it.
    """

    def __init__(self, model: nn.Module, *, assume_converted: bool) -> None:
        super().__init__(assume_converted)
        self._callee: Any = None
        self._called: set[int] = set()
        self._routes: list[list[Any]] = []
        self.found: list[FoundChain] = []
        if any(map(_is_chainable, model.modules())):
            for module in model.modules():
                if any(map(_is_neighbour, module.modules())) and not self._is_taken_apart(module):
                    self.start(module)
        self._blocks = {id(block): block for route in self._routes for block in route}

    @property
    def members(self) -> list[nn.Module]:
        """The modules to be marked. An unfolded norm after a convolution needs no mark."""
        folded = [found.after for found in self.found if isinstance(found.after, Folded)]
        norms = [found.before for found in self.found if found.before is not None]
        return [*norms, *(found.layer for found in self.found), *folded]

    def _is_taken_apart(self, module: nn.Module) -> bool:
        """Whether other code calls this sequence's items, as it does for a pyramid of features."""
        if not isinstance(module, nn.Sequential):
            return False
        return any(id(child) in self._called for child in module.children())

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._called.add(id(callee))
        return super().call(callee, value, *args, **kwargs)

    def _is_marked(self, module: Any) -> bool:
        if not self._assume_converted:
            return super()._is_marked(module)
        return _is_neighbour(module) or _is_chainable(module)

    def _note_left_out(self, module: Any) -> None:
        pass

    def _box(self, norm: Normalizer, module: Any, x: Any, residual: Any, source: Any = None) -> Box:
        box = _WithNeighbours(
            norm, module, residual, self._stack[-1:] if source is None else source.route
        )
        if source is not None:
            box.first, box.second = source.first, source.second
        return box

    def _call_marked(self, callee: Any, value: Any) -> Any:
        if isinstance(callee, Folded) and not isinstance(value, Box):
            box: Any = self._extend(value, Chain())
            box.first = callee
            return box
        self._callee = callee
        result = super()._call_marked(callee, value)
        self._callee = None
        if isinstance(callee, Folded) and isinstance(result, _WithNeighbours):
            result.second = callee
        return result

    def _shape(self, x: Any) -> tuple[int, ...] | None:
        layer = self._callee
        if not is_depthwise(layer):
            return 1, 1, _SAMPLE_SIZE, _SAMPLE_SIZE
        return 1, layer.groups, *[_SAMPLE_SIZE] * (layer.weight.dim() - 2)

    def _can_wait(self) -> bool:
        return True

    def _note(self, *arguments: Any) -> padding.PaddingTrace | None:
        callee, shape, widths, args, kwargs = arguments
        if callee is nn.functional.pad and args and (args[0] is UNKNOWN or UNKNOWN in args[0]):
            args = (0, 0), *args[1:]
        return padding.trace(callee, shape, widths, args, kwargs)

    def _for_add(self, value: Any) -> Any:
        if (chain := chain_in(value)) is not None and chain.after is not None:
            value.second = chain.after[1]
        return super()._for_add(value)

    def _finish(self, box: Any, activation: Act | None, why: Any) -> Any:
        self._stop_waiting(box)
        if isinstance(box.normalizer, Chain) and (chain := box.normalizer).layer is not None:
            before = chain.before[1] if chain.before else chain.activation and box.first
            after = chain.after[1] if chain.after else box.second
            if before is not None or after is not None:
                self.found.append(FoundChain(before, chain.activation, chain.layer, after))
                self._routes.append(box.route)
        return UNKNOWN
