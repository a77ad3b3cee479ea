"""What a fused norm keeps for its backward pass. It depends on the kind of call, and on no size."""

from operator import itemgetter
from typing import Any

import torch

from bnorm.backends import ABILITIES
from bnorm.torch.options import BIAS, COUNT, MASK, RESIDUAL, WEIGHT, Settings, X

# The positions of y, z, the gate and None, which `Keeping.keep` appends to a call's tensors.
_Y, _Z, _GATE, _NOTHING = range(COUNT + 1, COUNT + 5)


def differentiates(tensors: tuple[Any, ...]) -> bool:
    """Whether autograd will record the call, so that there can be a backward pass."""
    inputs = (tensors[i] for i in (X, RESIDUAL, WEIGHT, BIAS))
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)


def _needs_x(tensors: tuple[Any, ...], settings: Settings) -> bool:
    """Whether the norm's own gradients need x, whatever the activation needs."""
    weight = tensors[WEIGHT]
    return settings.mode == "batch" or (weight is not None and weight.requires_grad)


def _reads_z(tensors: tuple[Any, ...], settings: Settings) -> bool:
    """Whether backward reads z rather than forming it again from x and the residual."""
    if not settings.saves_like_pytorch or settings.activation is None:
        return False
    return tensors[RESIDUAL] is not None or not _needs_x(tensors, settings)


def stores_z_and_gate(
    tensors: tuple[Any, ...], settings: Settings, backend: str
) -> tuple[bool, bool]:
    """Whether the forward pass stores z, and whether it stores a gate.

    If backward has nothing to sum, all that it needs of a ReLU is the gate. Where PyTorch would
    keep the activation's output instead of z, so does bnorm.
    """
    if settings.activation is None or not differentiates(tensors):
        return False, False
    is_frozen = settings.mode == "given" and not _needs_x(tensors, settings)
    if is_frozen and settings.activation.name == "relu" and ABILITIES[backend].is_generated:
        return False, True
    return _reads_z(tensors, settings) and not settings.activation.keeps_output, False


class Keeping:
    """Which tensors one kind of call saves for backward, and with which settings that runs.

    Running statistics are not saved, and so may change before the backward pass.
    """

    def __init__(
        self,
        tensors: tuple[Any, ...],
        order: tuple[int, ...],
        settings: Settings,
        stored: tuple[bool, bool],
        may_overwrite_dy: bool = False,
    ) -> None:
        """`stored` comes from `stores_z_and_gate`. `order` is that of the output's axes."""
        self.has_z, self.has_gate = stored
        self.may_overwrite_dy = may_overwrite_dy
        self.order, self.forward_settings = order, settings
        inputs = [tensors[i] for i in (X, RESIDUAL, WEIGHT, BIAS)]
        self.dtypes = [None if t is None else t.dtype for t in inputs]
        self.has_odd_shapes = any(
            t is not None and t.dim() != len(settings.axis) for t in inputs[2:]
        )
        self.is_linear = settings.activation is None and tensors[MASK] is None
        """Whether the gradient by the residual is dy itself."""
        self.requests: dict[tuple[bool, ...], Any] = {}
        """The backward pass caches its requests here, by which gradients are needed."""

        activation = None if self.has_gate else settings.activation
        reads_z = activation is not None and _reads_z(tensors, settings)
        forms_z = activation is not None and not reads_z
        if activation is not None and reads_z and not self.has_z:
            activation = activation.of_output()
        self.settings = settings._replace(activation=activation)
        """The settings of the backward pass, whose activation may differ from the forward one."""
        weight, bias = (t is not None and t.requires_grad for t in inputs[2:])
        self.pick = itemgetter(
            X if forms_z or _needs_x(tensors, settings) else _NOTHING,
            _NOTHING if self.has_gate else MASK,
            RESIDUAL if forms_z else _NOTHING,
            _Z if self.has_z else _Y if reads_z else _NOTHING,
            _GATE if self.has_gate else _NOTHING,
            # The statistics hold copies of these two, which serve only higher derivatives.
            WEIGHT if weight else _NOTHING,
            BIAS if bias and forms_z else _NOTHING,
        )

    def keep(self, ctx: Any, tensors: tuple[Any, ...], results: list[Any], eps: float) -> None:
        y, z, gate, statistics = results
        ctx.kept = self, statistics, eps
        ctx.save_for_backward(*self.pick((*tensors, y, z, gate, None)))
        if self.has_z:
            ctx.set_materialize_grads(False)
        if self.has_odd_shapes:
            ctx.shapes = [None if t is None else t.shape for t in (tensors[WEIGHT], tensors[BIAS])]
