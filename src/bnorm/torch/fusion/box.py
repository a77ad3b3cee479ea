"""The `Box`, which a variable of rewritten code holds in the place of a norm's result."""

import copy
from collections.abc import Callable
from sys import getrefcount
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.core import region
from bnorm.torch import compat
from bnorm.torch.dispatch.regions.steps import activate
from bnorm.torch.fusion import layers
from bnorm.torch.fusion.padding import Widths
from bnorm.torch.fusion.steps import Convolving, Described, Gating, Normalizing, Waiting


def _on_copies(step: Normalizing, x: Tensor) -> Tensor:
    normalizer, module = copy.deepcopy((step.normalizer, step.module))
    y = normalizer.normalize(module, x) if normalizer else x
    y = activate(y, step.activation, step.leak) if step.activates_first else y
    y = y if step.factor is None else y * step.factor
    if (added := step.added) is not None:
        y = y + (_on_copies(added.norm, added.residual) if added.norm else added.residual)
    return y if step.activates_first else activate(y, step.activation, step.leak)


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
    described: Described | None = None
    """All its steps as one region, if a shortcut has brought that along."""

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
        """Whether a result may take the place of x, as far as is known; see `running`."""
        self.norms = norms
        """The modules of all its norms, and whatever `fold` has left of others."""

    @property
    def ends_with_convolution(self) -> bool:
        is_open = self.last is None and not self.widths
        return is_open and bool(self.steps) and self.steps[-1].module is not None

    @property
    def is_lone_norm(self) -> bool:
        """Whether it waits with nothing but a norm, whose input PyTorch would keep too."""
        last = self.last
        if not self.waits or self.steps or self.widths or last is None or last.normalizer is None:
            return False
        is_bare = last.activation is None and last.added is None and last.factor is None
        return is_bare and last.normalizer.original_keeps_input

    @property
    def _starts_a_gate(self) -> bool:
        return len(self.steps) == 1 and getattr(self.steps[0], "is_pooled", False)

    @property
    def has_both_layers_of_a_gate(self) -> bool:
        return len(self.steps) > 1 and getattr(self.steps[0], "is_pooled", False)

    @property
    def takes_activation(self) -> bool:
        if (last := self.last) is None:
            return (bool(self.norms) and not self.widths) or self._starts_a_gate
        is_open = last.activation is None and (last.factor is None or last.added is not None)
        return is_open and not self.widths

    @property
    def takes_factor(self) -> bool:
        last = self.last
        is_open = last is not None and last.added is None and last.factor is None
        return is_open and last.normalizer is not None and not self.widths  # type: ignore[union-attr]

    @property
    def takes_residual(self) -> bool:
        if self.widths or not (self.steps or self.last):
            return False
        if not self.norms:
            return self.last is None and isinstance(self.steps[-1], Gating)
        return self.last is None or self.last.added is None

    def takes_convolution(self, kind: layers.Kind) -> bool:
        """Only a region's first convolution may skip positions."""
        last = self.last
        if last is not None and (last.added is not None or last.factor is not None):
            return False
        # A gate, its first layer or a lone depthwise convolution waits for a pointwise one.
        if not self.norms:
            first = self.steps[0] if len(self.steps) == 1 else None
            is_waiting = isinstance(first, Gating) or getattr(first, "is_depthwise", False)
            return (is_waiting or self._starts_a_gate) and kind in (
                layers.POINTWISE,
                layers.WIDENING,
            )
        if kind == layers.STRIDED:
            return False
        if len(self.steps) < region.ENOUGH_CONVOLUTIONS:
            return True
        count = [*map(type, self.steps)].count(Convolving)
        return region.has_room(count, kind == layers.WIDENING)

    def as_tensor(self) -> Any:
        """Return the result. If there is none yet, copies of the steps run, so nothing changes."""
        if self.result is not None:
            return self.result
        y = self.x
        with torch.no_grad():
            for step in (*self.steps, *filter(None, [self.last])):
                if isinstance(step, Convolving):
                    y = step.module.forward(F.pad(y, step.widths))
                else:
                    y = step.times(y) if isinstance(step, Gating) else _on_copies(step, y)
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
