"""The `Box`, which a variable of rewritten code holds in the place of a norm's result."""

import copy
from collections.abc import Callable
from sys import getrefcount
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.torch import compat
from bnorm.torch.dispatch.terms import activate
from bnorm.torch.fusion.padding import Widths
from bnorm.torch.fusion.steps import Convolving, Normalizing, Scaling, Waiting


class Box:
    """The result of steps that may not have run yet: a norm with its neighbours, or a region.

    Rewritten code passes a box on only where its variable is used for the last time. So whoever
    gets a waiting box is the only reader of the result. Only a debugger or a traceback can show a
    box to anyone else, and to them it behaves as its tensor.

    The `steps` end with a convolution or a gate. Then comes `last`, which may still grow, and
    then padding.
    """

    # A box waits until its work is done or moves to another box. It was given once any code has
    # asked for its tensor, and is shown if a variable may go on holding it.
    waits, was_given, is_shown = True, False, False
    result: Any = None

    def __init__(
        self,
        x: Any,
        may_overwrite: bool = False,
        steps: tuple[Waiting, ...] = (),
        norms: tuple[Any, ...] = (),
        last: Normalizing | None = None,
        widths: Widths = (),
    ) -> None:
        self.x, self.steps, self.last, self.widths = x, steps, last, widths
        self.may_overwrite = may_overwrite
        """Whether a result may take the place of x, as far as is known; see `Run`."""
        self.norms = norms
        """The modules of all its norms, and whatever `fold` has left of others."""

    def as_tensor(self) -> Any:
        """Return the result. If there is none yet, copies of the steps run, so nothing changes."""
        if self.result is not None:
            return self.result
        y = self.x
        with torch.no_grad():
            for step in (*self.steps, *filter(None, [self.last])):
                if isinstance(step, Convolving):
                    y = step.module.forward(F.pad(y, step.widths))
                    continue
                if isinstance(step, Scaling):
                    y = step.times(y)
                    continue
                normalizer, module = copy.deepcopy((step.normalizer, step.module))
                y = normalizer.normalize(module, y) if normalizer else y
                y = activate(y + step.added.residual if step.added else y, step.activation)
            return F.pad(y, self.widths)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_opened(args), **{name: _opened(v) for name, v in (kwargs or {}).items()})


def _references_to_input(box: Box) -> int:
    return getrefcount(box.x)


_ONLY_THE_BOX = _references_to_input(Box(object()))


def owns_input(box: Box) -> bool:
    """Whether no other code can reach the box's input `x`, or the memory of that tensor."""
    return _references_to_input(box) == _ONLY_THE_BOX and compat.is_held_only_by_python(box.x)


def _opened(value: Any) -> Any:
    """Return the value with its boxes replaced by their tensors, also in tuples and lists."""
    if type(value) in (tuple, list):
        return type(value)(map(_opened, value))
    return value.as_tensor() if isinstance(value, Box) else value


def _forwarded(name: str) -> Callable[..., Any]:
    """Return a method for `Box` that calls the method of that name on the box's tensor."""
    return lambda box, *others: getattr(box.as_tensor(), name)(*_opened(others))


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
for _name in (
    *(side + name for name in _ARITHMETIC for side in ("", "r")),
    *("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "len", "iter", "float", "repr"),
):
    setattr(Box, f"__{_name}__", _forwarded(f"__{_name}__"))
# With `__getattr__` instead, the interpreter would be slow to find a box's own attributes.
for _name in dir(Tensor):
    if not _name.startswith("_"):
        setattr(Box, _name, property(lambda box, name=_name: getattr(box.as_tensor(), name)))  # type: ignore[misc]
