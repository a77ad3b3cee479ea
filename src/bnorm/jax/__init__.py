"""bnorm for JAX: a norm that works under every transformation, and `fuse` for what is around it."""

from bnorm.jax.explaining import explain
from bnorm.jax.functional import batch_norm
from bnorm.jax.fusing import fuse

__all__ = ["batch_norm", "explain", "fuse"]
