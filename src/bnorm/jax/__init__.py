"""bnorm for JAX: one function that works under every transformation."""

from bnorm.jax.explaining import explain
from bnorm.jax.functional import batch_norm

__all__ = ["batch_norm", "explain"]
