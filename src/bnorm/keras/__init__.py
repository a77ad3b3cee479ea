"""bnorm for Keras 3: `convert(model)`, or a layer with a fused activation and residual."""

from bnorm.keras.conversion import convert, revert
from bnorm.keras.layer import BatchNormalization
from bnorm.keras.reporting import report

__all__ = ["BatchNormalization", "convert", "report", "revert"]
