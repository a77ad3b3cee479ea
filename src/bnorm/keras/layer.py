"""A layer like Keras' own, with an activation and a residual."""

from typing import Any

import keras

from bnorm.keras import activating, norms
from bnorm.utilities.signatures import extending


def _check_residual(residual: Any, inputs: Any) -> None:
    theirs, ours = tuple(residual.shape), tuple(inputs.shape)
    pairs = zip(theirs, ours, strict=False)
    if len(theirs) != len(ours) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise ValueError(f"residual has shape {theirs}, but inputs has shape {ours}")


# A file of weights finds a layer by the name of its class, so this has the name of Keras' own.
@keras.saving.register_keras_serializable(package="bnorm")
class BatchNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """`keras.layers.BatchNormalization`, with its arguments and its weights.

    Calling it with `residual=` adds that to the norm's result. With Keras' `renorm`, the norm
    itself is Keras' code.

    Args:
        activation: It follows the norm and any residual, in the same kernel. It is a name or a
            function of `keras.activations` that bnorm has, or anything that `bnorm.forward` takes.
        synchronized: It is accepted on every back end, where Keras takes it only on TensorFlow's.
    """

    bnorm_is_own_layer = True

    @extending(keras.layers.BatchNormalization.__init__)
    def __init__(
        self, *given: Any, synchronized: bool = False, activation: Any = None, **others: Any
    ) -> None:
        if synchronized and others.get("renorm"):
            # With renorm Keras' own code runs, so Keras decides whether it can synchronize.
            others["synchronized"] = True
        super().__init__(*given, **others)
        self.synchronized: bool = self.synchronized or synchronized
        self.activation = activating.resolve(activation)

    def call(
        self,
        inputs: Any,
        training: bool | None = None,
        mask: Any = None,
        residual: Any = None,
        inputs_mask: Any = None,
    ) -> Any:
        """Computes `activation(norm(inputs) + residual)`.

        Keras hands over the mask as `inputs_mask` if there is a residual.
        """
        mask = inputs_mask if mask is None else mask
        if residual is not None:
            _check_residual(residual, inputs)
        if getattr(self, "renorm", False):
            z = super().call(inputs, training=training, mask=mask)
            return activating.apply(z if residual is None else z + residual, self.activation)
        residual = norms.fused.residual if residual is None else residual
        activation = self.activation or norms.fused.activation
        return norms.normalize(self, inputs, training, mask, residual, activation)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "activation": activating.for_config(self.activation)}
