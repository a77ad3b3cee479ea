"""bnorm for Flax: `linen.BatchNorm` and `nnx.BatchNorm`, to put in the place of Flax's."""

from bnorm.flax import linen, nnx

__all__ = ["linen", "nnx"]
