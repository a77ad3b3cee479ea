"""The steps by which a run joins a depthwise convolution and its neighbours into one call.

`convert` marks the modules of each such chain. A mark only says where waiting is worth a try: what
is joined is decided in each call, as any other fusion is.
"""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Module

from bnorm.torch import compat, context
from bnorm.torch.fusion import padding
from bnorm.torch.fusion.box import Box, owns_input
from bnorm.torch.fusion.chains import RAN_APART, Chain, is_passed_over
from bnorm.torch.fusion.converted import Normalizer
from bnorm.torch.fusion.run import Run
from bnorm.torch.options import Act

# A module is marked by having this attribute.
MARK = "bnorm_chain"


def chain_in(value: Any) -> Chain | None:
    """Return the chain that waits in the value, or None if the value is no such box."""
    is_chain = isinstance(value, Box) and value.waits and isinstance(value.normalizer, Chain)
    return value.normalizer if is_chain else None


def _has_hooks(callee: Any) -> bool:
    return isinstance(callee, Module) and not compat.runs_only_forward(callee)


class ChainingRun(Run):
    """A run in which a marked norm goes on waiting, to join a depthwise convolution."""

    _has_chains = False
    """Whether this run has started any chain."""
    _is_undisturbed = False
    """Whether `context.is_undisturbed()` is known to hold."""

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = None
        if isinstance(callee, Module) and self._is_marked(callee):
            if not (args or kwargs) and compat.runs_only_forward(callee):
                result = self._call_marked(callee, value)
        elif self._waiting and isinstance(value, Box) and not _has_hooks(callee):
            result = self._pad(callee, value, args, kwargs)
        return Run.call(self, callee, value, *args, **kwargs) if result is None else result

    def defer(self, norm: Normalizer, module: Any, value: Any) -> Box:
        chain = chain_in(value)
        if chain is not None and chain.layer is not None and chain.after is None:
            self._settle_if_shared(module)
            if value.waits:
                return self._extend(value, chain.followed_by((norm, module)))
        return Run.defer(self, norm, module, value)

    def add(self, left: Any, right: Any, in_place: bool = False) -> Any:
        if self._has_chains:
            left, right = self._for_add(left), self._for_add(right)
        return Run.add(self, left, right, in_place)

    def _activate(self, box: Box, activation: Act) -> Any:
        chain = self._open_chain(box)
        if chain is None or chain.activation is not None or chain.widths:
            return self._finish(box, activation, None)
        return self._extend(box, Chain(chain.before, activation))

    def _extend(self, value: Any, chain: Chain) -> Box:
        """Return a waiting box for the chain, which takes the place of a box or starts at a tensor.

        The box is a new one, since a debugger may go on showing the old one.
        """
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
            return chain if chain.layer is None else None
        if not self._is_marked(value.module) or self._shape(value.x) is None:
            return None
        return Chain((value.normalizer, value.module))

    def _pad(self, callee: Any, box: Box, args: Any, kwargs: Any) -> Box | None:
        """Return the box with the callee's padding added, or None unless the callee only pads."""
        if (chain := self._open_chain(box)) is None or (shape := self._shape(box.x)) is None:
            return None
        noted = self._note(callee, shape, chain.widths, args, kwargs)
        if noted is None or noted.convolution is not None or noted.widths == chain.widths:
            return None
        return self._extend(box, Chain(chain.before, chain.activation, noted.widths))

    def _call_marked(self, callee: Any, value: Any) -> Any:
        """Take the call of a marked module without hooks into a chain, or else return None."""
        if not isinstance(callee, compat.FOLDABLE_LAYERS):
            return self._pass_over(callee, value)
        chain = self._open_chain(value)
        if chain is not None and self._may_keep_input(value, chain):
            shape = self._shape(value.x)
        else:
            if chain is not None and chain.before is not None:
                self._note_left_out(chain.before[1])
            value, chain = self.value(value, callee), Chain()
            shape = self._shape(value)
        if shape is None or (chain := chain.convolved(callee, shape)) is None:
            self._note_left_out(callee)
            return None
        box = self._extend(value, chain)
        return box if self._can_wait() else self._finish(box, None, None)

    def _pass_over(self, callee: Any, value: Any) -> Any:
        """Skip what `fold` has left of a norm, which starts a chain as the norm did.

        Return None if the callee cannot be skipped.
        """
        if isinstance(value, Box):
            x = value.x if value.waits else value.result
            return value if is_passed_over(callee, x) else None
        if not is_passed_over(callee, value):
            return None
        return self._extend(value, Chain()) if self._can_wait() and self._shape(value) else value

    def _for_add(self, value: Any) -> Any:
        """Prepare an operand of an add by running any chain that waits in it.

        A norm after the convolution leaves the chain and goes on waiting, to be fused with the add.
        """
        if (chain := chain_in(value)) is None:
            return value
        if chain.after is None:
            return self.value(value, "an add follows it")
        x = self._finish(self._extend(value, chain.followed_by(None)), None, None)
        box = self._box(*chain.after, x, None, value)
        self._waiting.append(box)
        return box

    # `analysis.chains` overrides the methods below where they would need tensors.

    def _is_marked(self, module: Any) -> bool:
        return MARK in module.__dict__

    def _note_left_out(self, module: Any) -> None:
        if self._is_undisturbed or context.is_eager():
            RAN_APART.add(module)

    def _shape(self, x: Any) -> tuple[int, ...] | None:
        """Return the shape of x if a chain can start from it, or else None."""
        is_usual = type(x) is Tensor and x.is_cpu and not x.is_nested
        return x.shape if is_usual and (self._is_undisturbed or context.is_eager()) else None

    def _can_wait(self) -> bool:
        """Whether a convolution may wait for what follows it. Backward would need its output."""
        return not is_grad_enabled()

    def _may_keep_input(self, box: Box, chain: Chain) -> bool:
        """Whether the chain may keep the box's input for backward.

        Other code may still change a tensor that the original model would not have kept.
        """
        is_kept_anyway = chain.before is not None and chain.before[0].original_keeps_input
        return is_kept_anyway or self._can_wait() or owns_input(box)

    def _note(self, *arguments: Any) -> padding.PaddingTrace | None:
        return padding.trace(*arguments)
