"""The layer that takes the place of Keras' own."""

from typing import Any

import keras
from keras import ops

from bnorm.activations import Activation
from bnorm.keras import activating, compat, passes
from bnorm.utilities.signatures import extending


def _check_residual(residual: Any, inputs: Any) -> None:
    theirs, ours = tuple(residual.shape), tuple(inputs.shape)
    pairs = zip(theirs, ours, strict=False)
    if len(theirs) != len(ours) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise ValueError(f"residual has shape {theirs}, but inputs has shape {ours}")


# A file of weights finds a layer by the name of its class, so this has the name of Keras' own.
@keras.saving.register_keras_serializable(package="bnorm")
class BatchNormalization(compat.SharingTrainable, keras.layers.BatchNormalization):  # type: ignore[misc]
    """`keras.layers.BatchNormalization`, with its arguments and its weights.

    Calling it with `residual=` adds that to the norm's result. With Keras' `renorm`, the norm
    itself is Keras' code.

    Args:
        activation: It follows the norm and any residual, in the same kernel. It is a name or a
            function of `keras.activations` that bnorm has, or anything that `bnorm.forward` takes.
        synchronized: It is accepted on every back end, where Keras takes it only on TensorFlow's.
    """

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

    @property
    def runs_keras_code(self) -> bool:
        return bool(getattr(self, "renorm", False))

    def call(
        self,
        inputs: Any,
        training: bool | None = None,
        mask: Any = None,
        residual: Any = None,
        inputs_mask: Any = None,
        fused_activation: Activation | None = None,
    ) -> Any:
        """Computes `activation(norm(inputs) + residual)`.

        Keras hands over the mask as `inputs_mask` if there is a residual. A converted model passes
        the activation that follows this call as `fused_activation`.
        """
        mask = inputs_mask if mask is None else mask
        activation = self.activation or fused_activation
        if residual is not None:
            _check_residual(residual, inputs)
        if self.runs_keras_code:
            z = super().call(inputs, training=training, mask=mask)
            return activating.apply(z if residual is None else z + residual, activation)
        if mask is not None and len(mask.shape) != len(inputs.shape) - 1:
            raise ValueError(
                f"mask has shape {tuple(mask.shape)}, but must have one axis less than inputs, "
                f"which has shape {tuple(inputs.shape)}"
            )
        training = bool(training and self.trainable)
        if not keras.backend.is_float_dtype(inputs.dtype):
            inputs = ops.cast(inputs, "float32")
        lined_up = None if mask is None or not training else ops.cast(mask, "bool")[..., None]
        y, running = passes.run(
            passes.LayerCall(self, inputs, training, lined_up, residual, activation)
        )
        if training:
            self.moving_mean.assign(running[0])
            self.moving_variance.assign(running[1])
        return ops.cast(y, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "activation": activating.for_config(self.activation)}
