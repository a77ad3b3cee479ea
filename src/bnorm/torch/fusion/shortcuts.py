"""The `Run` of an ordinary eager call, which takes its commonest steps in one function.

Between two convolutions the interpreter's caches are cold, and each instruction costs some ten
times what it does in a hot loop. `Run` says what every step means. The shortcuts here give the same
results in half of the instructions, and leave whatever is unusual to it.
"""

from sys import getrefcount
from types import MethodType
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Module

from bnorm.torch import compat, context
from bnorm.torch.compat import COMPILED_CALL, MODULE_CALL, hooks_in
from bnorm.torch.fusion.activations import BY_FORWARD
from bnorm.torch.fusion.run import HANDLE, HARMLESS, Box, Run, does_nothing
from bnorm.torch.options import Act


def _references_to_input(box: Box) -> int:
    return getrefcount(box.x)


_ONLY_THE_BOX = _references_to_input(Box(None, None, object()))


class EagerRun(Run):
    """It starts where `context.is_undisturbed()` holds, and asks again after other code has run.

    Without gradients, a norm may write its result over a convolution's that nobody else can reach.
    """

    _is_undisturbed = True
    _latest: Any = None
    """The result of the latest harmless module, for which PyTorch has allocated the memory."""

    def settle(self, *why: Any) -> None:
        if self._waiting:
            Run.settle(self, *why)
        self._is_undisturbed, self._latest = False, None

    def done(self, value: Any) -> Any:
        if self._waiting or type(value) is Box:
            value = Run.done(self, value)
        self._is_undisturbed, self._latest = False, None
        return value

    def _invoke(self, callee: Any, args: Any, kwargs: Any) -> Any:
        if callee is not getattr:
            self._is_undisturbed, self._latest = False, None
        return callee(*args, **kwargs)

    def _ask_again(self) -> bool:
        self._is_undisturbed = context.is_undisturbed()
        return self._is_undisturbed

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not isinstance(callee, Module):
            return Run.call(self, callee, value, *args, **kwargs)
        state, cls = callee.__dict__, type(callee)
        if (
            not (self._is_undisturbed or self._ask_again())
            or any(hooks_in(state))
            or COMPILED_CALL in state
            or cls.__call__ is not MODULE_CALL
        ):
            return Run.call(self, callee, value)

        if "forward" not in state:
            function = cls.forward
            if function in HARMLESS:
                if type(value) is Box:
                    value = self.value(value, callee)
                if is_grad_enabled():
                    self._note_kept(callee, value)
                    return function(callee, value)
                self._latest = value = function(callee, value)
                return value
            if function in BY_FORWARD:
                is_waiting = type(value) is Box and value.waits
                if is_waiting and (activation := BY_FORWARD[function](callee)):
                    return self._finish(value, activation, None)
            elif does_nothing(function, callee):
                return value
        elif type(bound := state["forward"]) is MethodType and HANDLE in state:
            method = state[HANDLE].bnorm_forward
            is_ours = bound.__self__ is state[HANDLE] and method is not None
            if is_ours and bound.__func__ is method.function and method.applies(callee):
                if (norm := method.norm) is None:
                    return method.flow(self, callee, self.shown(value) if self._waiting else value)
                if type(value) is Tensor and norm.takes_shortcuts:
                    if self._waiting:
                        self._settle_if_shared(callee)
                    box = Box(norm, callee, value)
                    box.may_overwrite, self._latest = value is self._latest, None
                    self._waiting.append(box)
                    return norm.follow(self, callee, box) if norm.then else box
        return Run.call(self, callee, value)

    def _finish(self, box: Box, activation: Act | None, why: Any) -> Any:
        if not (self._is_undisturbed or self._ask_again()):
            return Run._finish(self, box, activation, why)
        norm, module, residual = box.normalizer, box.module, box.residual
        saves_like_pytorch = residual is None or not self._keeps_anyway(box)
        overwrites = (
            box.may_overwrite
            and _references_to_input(box) == _ONLY_THE_BOX
            and compat.has_memory_to_itself(box.x)
        )
        self._stop_waiting(box)
        x = box.x
        y = norm.shortcut(module, x, None, residual, activation, saves_like_pytorch, overwrites)
        if y is None:
            return norm.normalize(module, x, residual, activation, None, saves_like_pytorch)
        if y is x:
            box.result = y
        return y
