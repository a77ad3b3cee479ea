"""An activation that holds every primitive."""

from bnorm import ops


def every_primitive(v):
    a = ops.exp(v) + ops.expm1(v) - ops.log(v) * ops.log1p(v) / ops.sqrt(abs(v))
    b = ops.tanh(v) + ops.sigmoid(v) + ops.softplus(v) + ops.erf(v)
    return ops.where((v < 0) & ~(v >= 1) | (v == 2), ops.minimum(a, b), ops.maximum(a, -b))
