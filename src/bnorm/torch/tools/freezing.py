"""Holding a model's norms to their running statistics, and releasing them."""

from typing import Any

from bnorm.core import checks
from bnorm.torch.nn import resets
from bnorm.torch.nn.layer_calls import is_instance_norm
from bnorm.torch.nn.norms import is_trainable_norm
from bnorm.torch.nn.recognition import is_norm
from bnorm.torch.tools.conversion import M, check_model, converted_norms
from bnorm.torch.tools.coverage import label


def _affine(layer: Any) -> dict[str, Any]:
    return {n: p for n, p in layer.named_parameters(recurse=False) if n in ("weight", "bias")}


def freeze(model: M, *, affine: bool = True) -> M:
    """Hold a model's norms to their running statistics, through any later `train()`.

    It works in place and returns the model. Norms that have not been converted are converted first.

    Args:
        affine: Whether weight and bias stop training too.
    """
    check_model(model)
    affine = checks.flag("affine", affine)
    for name, module in model.named_modules():
        if is_norm(module) and getattr(module, "running_mean", None) is None:
            raise ValueError(f"{label(name)} tracks no statistics, so it cannot be frozen")
    converted = converted_norms(model, "be frozen", follows_mode=True)
    for layer in filter(is_trainable_norm, converted.values()):
        if is_instance_norm(layer) and layer.running_mean is None:
            continue
        _release(layer)
        held = [name for name, p in _affine(layer).items() if affine and p.requires_grad]
        for name in held:
            parameter = getattr(layer, name)
            parameter.requires_grad, parameter.grad = False, None
        layer.bnorm_frozen, layer.training = tuple(held), False
        resets.remember(layer)
    return model


def _release(layer: Any) -> None:
    """Undo `freeze` for one layer, so that the parameters which it had stopped train again."""
    for name in layer.bnorm_frozen or ():
        if (parameter := _affine(layer).get(name)) is not None:
            parameter.requires_grad = True
    layer.bnorm_frozen = layer.bnorm_before_reset = layer.bnorm_remembered = None


def unfreeze(model: M) -> M:
    """Undo `freeze`, in place. The norms stay in eval mode until the next `train()`."""
    check_model(model)
    for module in model.modules():
        if is_trainable_norm(module):
            _release(module)
    return model
