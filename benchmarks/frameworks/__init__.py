"""bnorm under JAX, Flax and Keras, beside their own norms."""
