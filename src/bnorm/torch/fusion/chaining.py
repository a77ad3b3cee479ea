"""The steps by which a run joins a depthwise convolution and its neighbours into one call.

`convert` marks the modules of each such chain. A mark only says where waiting is worth a try: what
is joined is decided in each call, as any other fusion is.
"""

from sys import getrefcount
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled
from torch.nn import Module

from bnorm.torch import compat, context
from bnorm.torch.fusion import padding
from bnorm.torch.fusion.box import Box
from bnorm.torch.fusion.run import Norm, Run
from bnorm.torch.options import Act

# The attribute of a marked module, which holds the empty `Chain`.
MARK = "bnorm_chain"


class Link(NamedTuple):
    """A norm that is part of a chain."""

    norm: Norm
    module: Any


class Steps(NamedTuple):
    """What is to be done to a tensor, in this order. Any of it may be missing."""

    before: Link | None = None
    activation: Act | None = None
    widths: padding.Widths = ()
    layer: Any = None
    """The convolution."""
    convolution: Any = None
    """Its weight, bias and geometry, which by then includes the `widths`."""
    after: Link | None = None


class Chain(Norm):
    """Some steps that wait in a box as a norm does. An activation may follow them, but no add."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps

    def of(self, steps: Steps) -> "Chain":
        return type(self)(steps)

    def is_passed_over(self, module: Any, x: Any) -> bool:
        """Whether it is what `fold` has left of a norm, and would return x."""
        raise NotImplementedError

    def convolution(self, layer: Any, shape: tuple[int, ...], widths: padding.Widths) -> Any:
        """Or None, if calling the layer is not known to be just a depthwise convolution."""
        raise NotImplementedError


def _references_to_input(box: Box) -> int:
    return getrefcount(box.x)


_ONLY_THE_BOX = _references_to_input(Box(None, None, object()))


def owns_input(box: Box) -> bool:
    """Whether no other code can reach its x."""
    return _references_to_input(box) == _ONLY_THE_BOX and compat.has_memory_to_itself(box.x)


def _steps_in(value: Any) -> Steps | None:
    """If it is a box in which a chain waits."""
    is_chain = isinstance(value, Box) and value.waits and isinstance(value.normalizer, Chain)
    return value.normalizer.steps if is_chain else None


def _has_hooks(callee: Any) -> bool:
    return isinstance(callee, Module) and not compat.runs_only_forward(callee)


class ChainingRun(Run):
    _has_chains = False
    """Whether any has been started."""

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = None
        if isinstance(callee, Module) and (mark := self._mark(callee)) is not None:
            if not (args or kwargs) and compat.runs_only_forward(callee):
                result = self._call_marked(mark, callee, value)
        elif self._waiting and isinstance(value, Box) and not _has_hooks(callee):
            result = self._pad(callee, value, args, kwargs)
        return Run.call(self, callee, value, *args, **kwargs) if result is None else result

    def defer(self, norm: Norm, module: Any, value: Any) -> Box:
        steps = _steps_in(value)
        if steps is not None and steps.layer is not None and steps.after is None:
            return self._extend(
                value, value.normalizer.of(steps._replace(after=Link(norm, module)))
            )
        return Run.defer(self, norm, module, value)

    def add(self, left: Any, right: Any, in_place: bool = False) -> Any:
        if self._has_chains:
            left, right = self._for_add(left), self._for_add(right)
        return Run.add(self, left, right, in_place)

    def _activate(self, box: Box, activation: Act) -> Any:
        chain = self._open_chain(box)
        if chain is None or chain.steps.activation is not None or chain.steps.widths:
            return self._finish(box, activation, None)
        return self._extend(box, chain.of(chain.steps._replace(activation=activation)))

    def _settle_if_shared(self, module: Any) -> None:
        """The box of a chain names only one of its norms."""
        if self._has_chains and any(map(_steps_in, self._waiting)):
            return self.settle()
        return Run._settle_if_shared(self, module)

    def _extend(self, value: Any, chain: Chain) -> Box:
        """A new box, since a debugger may go on showing the old one."""
        self._has_chains, module, x, source = True, None, value, None
        if isinstance(value, Box):
            self._stop_waiting(value)
            module, x, source = value.module, value.x, value
        box = self._box(chain, module, x, None, source)
        self._waiting.append(box)
        return box

    def _open_chain(self, value: Any) -> Chain | None:
        """The chain that a waiting box is or can start, if it has no convolution yet."""
        if not (isinstance(value, Box) and value.waits and value.residual is None):
            return None
        if isinstance(chain := value.normalizer, Chain):
            return chain if chain.steps.layer is None else None
        if (mark := self._mark(value.module)) is None or self._shape(value.x) is None:
            return None
        return mark.of(Steps(Link(value.normalizer, value.module)))

    def _pad(self, callee: Any, box: Box, args: Any, kwargs: Any) -> Box | None:
        if (chain := self._open_chain(box)) is None or (shape := self._shape(box.x)) is None:
            return None
        noted = self._note(callee, shape, chain.steps.widths, args, kwargs)
        if noted is None or noted.convolution is not None or noted.widths == chain.steps.widths:
            return None
        return self._extend(box, chain.of(chain.steps._replace(widths=noted.widths)))

    def _call_marked(self, mark: Chain, callee: Any, value: Any) -> Any:
        """None if the call is not taken."""
        x = value if not isinstance(value, Box) else value.x if value.waits else value.result
        if not isinstance(callee, compat.LAYERS):
            if not mark.is_passed_over(callee, x):
                return None
            if isinstance(value, Box) or not self._can_wait() or self._shape(x) is None:
                return value
            return self._extend(value, mark)
        shape, chain = self._shape(x), self._open_chain(value)
        del x
        if chain is None or not self._may_keep_input(value, chain.steps):
            value, chain = self.value(value, callee), mark
            shape = self._shape(value)
        convolution = shape and mark.convolution(callee, shape, chain.steps.widths)
        if not convolution:
            return None
        steps = chain.steps._replace(widths=(), layer=callee, convolution=convolution)
        box = self._extend(value, chain.of(steps))
        return box if self._can_wait() else self._finish(box, None, None)

    def _for_add(self, value: Any) -> Any:
        """An add is fused with the norm after the convolution, which so leaves the chain."""
        if (steps := _steps_in(value)) is None:
            return value
        if steps.after is None:
            return self.value(value, "an add follows it")
        x = self._finish(
            self._extend(value, value.normalizer.of(steps._replace(after=None))), None, None
        )
        box = self._box(*steps.after, x, None, value)
        self._waiting.append(box)
        return box

    # The survey replaces the methods below.

    def _mark(self, module: Any) -> Chain | None:
        mark: Chain | None = module.__dict__.get(MARK)
        return mark

    def _shape(self, x: Any) -> tuple[int, ...] | None:
        """None unless a chain can start from x."""
        is_usual = type(x) is Tensor and x.is_cpu and not x.is_nested and context.is_eager()
        return x.shape if is_usual else None

    def _can_wait(self) -> bool:
        """Whether a convolution can take what follows it. A backward pass would need its output."""
        return not is_grad_enabled()

    def _may_keep_input(self, box: Box, steps: Steps) -> bool:
        """Code may still change a tensor that the original would not have kept for backward."""
        is_kept_anyway = steps.before is not None and steps.before.norm.is_pytorchs_operator
        return is_kept_anyway or self._can_wait() or owns_input(box)

    def _note(self, *arguments: Any) -> padding.Noted | None:
        return padding.note(*arguments)
