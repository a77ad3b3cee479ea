"""The `Run` of an ordinary eager call, which takes its commonest steps in one function.

Between two convolutions the interpreter's caches are cold, and each instruction costs far
more than it does in a hot loop. `Run` says what every step means. This class gives the same
results in fewer instructions, and leaves whatever is unusual to `Run`.

Without gradients, a norm writes its result over its input if all of these hold:

- The input is the result of the harmless module that has just run, and so was not lent by anyone.
- Only the norm's box refers to it, and no other tensor shares its memory, which is PyTorch's own.
- No variable will go on showing the box to a debugger, which would need the input to compute it.
  Code that leaves such a variable behind passes the box through `Run.shown`.
"""

from collections.abc import Callable
from types import MethodType, NoneType
from typing import Any
from weakref import ref

from torch import Tensor, is_grad_enabled
from torch.nn import Module

from bnorm.torch import context
from bnorm.torch.compat import COMPILED_CALL, OWN_CALL, USUAL_CALLS, calls_of, hooks_in
from bnorm.torch.fusion.activations import BY_FORWARD, is_fusable
from bnorm.torch.fusion.box import Box, owns_input
from bnorm.torch.fusion.chaining import MARK, ChainingRun, chain_in
from bnorm.torch.fusion.effects import PADDING_FORWARDS
from bnorm.torch.fusion.run import HARMLESS, Run, does_nothing
from bnorm.torch.options import Act


class EagerRun(ChainingRun):
    """A run that starts while `context.is_undisturbed()` holds.

    Only after other code has run does it check that again, and look for patches and checkpoints.
    """

    _is_undisturbed = True
    _latest: Callable[[], Any] = NoneType
    """Gives the result of the latest harmless module, to which it refers weakly."""
    _repeating: Any = None
    _fusable: Any = None
    """The latest class for which `may_repeat` held, and the latest activation that was fusable."""

    def settle(self, *why: Any) -> None:
        if self._waiting:
            Run.settle(self, *why)
        self._is_undisturbed, self._latest = False, NoneType

    def done(self, value: Any) -> Any:
        if self._waiting or type(value) is Box:
            value = Run.done(self, value)
        self._is_undisturbed, self._latest = False, NoneType
        return value

    def _invoke(self, callee: Any, args: Any, kwargs: Any) -> Any:
        if callee is not getattr:
            self._is_undisturbed, self._latest = False, NoneType
        return callee(*args, **kwargs)

    def _call_harmless(self, callee: Any, function: Any, x: Any) -> Any:
        """A harmless module comes here only with hooks or when watched, so other code may run."""
        self._is_undisturbed = False
        return Run._call_harmless(self, callee, function, x)

    def _ask_again(self) -> bool:
        self._is_undisturbed = context.is_undisturbed()
        self._repeating = self._fusable = None
        return self._is_undisturbed

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not isinstance(callee, Module):
            return ChainingRun.call(self, callee, value, *args, **kwargs)
        state = callee.__dict__
        if (
            not (self._is_undisturbed or self._ask_again())
            or any(hooks_in(state))
            or COMPILED_CALL in state
            or OWN_CALL in state
            or calls_of(type(callee)) != USUAL_CALLS
            or type(bound := callee.forward) is not MethodType
        ):
            return ChainingRun.call(self, callee, value)

        function: Any = bound.__func__
        if bound.__self__ is not callee:
            return ChainingRun.call(self, callee, value)
        conversion: Any = callee.bnorm_conversion
        if conversion is not None:
            method = conversion.flowing.get(function)
            if method is not None and method.applies(callee):
                if (norm := method.norm) is None:
                    # The caller's variable outlasts the steps inside the block.
                    return method.flow(callee, self, self.shown(value) if self._waiting else value)
                if type(value) is Tensor and norm.remembers_calls:
                    if self._waiting:
                        self._settle_if_shared(callee)
                    box = Box(norm, callee, value)
                    box.may_overwrite, self._latest = value is self._latest(), NoneType
                    self._waiting.append(box)
                    return norm.follow(self, callee, box) if norm.then else box
                if norm.remembers_calls and chain_in(value) is not None:
                    return norm.flow(callee, self, value)
        elif MARK in state and (result := self._call_marked(callee, value)) is not None:
            return result
        elif function in HARMLESS:
            if type(value) is Box:
                if function in PADDING_FORWARDS:
                    return ChainingRun.call(self, callee, value)
                value = self.value(value, callee)
            if is_grad_enabled():
                self._note_kept(callee, value)
                return bound(value)
            value = bound(value)
            self._latest = ref(value) if type(value) is Tensor else NoneType
            return value
        elif function in BY_FORWARD:
            is_waiting = type(value) is Box and value.waits
            activation = BY_FORWARD[function](callee) if is_waiting else None
            if activation is not None and (activation is self._fusable or is_fusable(activation)):
                self._fusable = activation
                if value.module is None or MARK in value.module.__dict__:
                    return self._activate(value, activation)
                return self._finish(value, activation, None)
        elif does_nothing(function, callee):
            return value
        return ChainingRun.call(self, callee, value)

    def _finish(self, box: Box, activation: Act | None, why: Any) -> Any:
        if not (self._is_undisturbed or self._ask_again()):
            return Run._finish(self, box, activation, why)
        norm, module, residual = box.normalizer, box.module, box.residual
        if not norm.remembers_calls or not (
            type(module) is self._repeating or norm.may_repeat(type(module))
        ):
            return Run._finish(self, box, activation, why)
        self._repeating = type(module)
        saves_like_pytorch = residual is None or not self._keeps_anyway(box)
        overwrites = box.may_overwrite and owns_input(box)
        self._stop_waiting(box)
        x = box.x
        y = norm.normalize_again(
            module, x, None, residual, activation, saves_like_pytorch, overwrites
        )
        if y is None:
            return norm.normalize(module, x, residual, activation, None, saves_like_pytorch)
        if y is x:
            # The box can no longer compute its own value, and so shows what has become of it.
            box.result = y
        return y


class RecomputingRun(EagerRun):
    """The run inside a `recompute` block.

    It keeps `context.saving.untouched` up to date: the autograd nodes of the norms whose results no
    other code can have written to yet.
    """

    def _finish(self, box: Box, activation: Act | None, why: Any) -> Any:
        y = super()._finish(box, activation, why)
        if (untouched := context.saving.untouched) is not None:
            untouched.add(y.grad_fn)
        return y

    def _forget_untouched(self, result: Any = None) -> Any:
        if (untouched := context.saving.untouched) is not None:
            untouched.clear()
        return result

    def settle(self, *why: Any) -> None:
        self._forget_untouched(super().settle(*why))

    def done(self, value: Any) -> Any:
        return self._forget_untouched(super().done(value))

    def _invoke(self, callee: Any, args: Any, kwargs: Any) -> Any:
        self._forget_untouched()
        return super()._invoke(callee, args, kwargs)

    def _call_harmless(self, callee: Any, function: Any, x: Any) -> Any:
        self._forget_untouched()
        return super()._call_harmless(callee, function, x)
