"""How frameworks name a norm's arrays, and what they leave unsaid."""

from typing import Any, NamedTuple

from bnorm.core.options import KEYWORDS

ROLES = ("weight", "bias", "running_mean", "running_var")
# Keras' words for the weight and the bias, either of which a norm may be without.
LACKS = ("scale", "center")


class Convention(NamedTuple):
    """A framework's defaults.

    Attributes:
        names: Its names for the weight, bias, running mean and running variance.
        momentum: Its default momentum as bnorm takes it, which is the weight of the new batch.
        weights_old: Whether the framework's own momentum weights the running value instead.
        unbiased: Whether its running variance divides by `n - 1`.
    """

    names: tuple[str, str, str, str]
    separator: str
    eps: float
    momentum: float
    weights_old: bool
    unbiased: bool
    axis: int


CONVENTIONS = {
    "pytorch": Convention(ROLES, ".", 1e-5, 0.1, False, True, 1),
    "keras": Convention(
        ("gamma", "beta", "moving_mean", "moving_variance"), "/", 1e-3, 0.01, True, False, -1
    ),
    "flax": Convention(("scale", "bias", "mean", "var"), "/", 1e-5, 0.01, True, False, -1),
    "onnx": Convention(("scale", "B", "input_mean", "input_var"), ".", 1e-5, 0.1, True, False, 1),
    # TensorFlow.js's op never computes statistics, so the momentum and `unbiased` here only say how
    # bnorm goes on training.
    "tfjs": Convention(("scale", "offset", "mean", "variance"), "/", 1e-3, 0.01, True, False, -1),
    "paddle": Convention(("weight", "bias", "_mean", "_variance"), ".", 1e-5, 0.1, True, False, 1),
    "tape": Convention(("weight", "bias", "mean", "var"), "/", 1e-5, 0.1, False, True, 1),
}
# Flax keeps what trains and what does not in two trees of the same structure.
FLAX_TREES = ("params", "params", "batch_stats", "batch_stats")
# The names of a layer's number of batches, and of an online layer's number of values per channel.
BATCHES_TRACKED = "num_batches_tracked"
RUNNING_COUNT = "running_count"
# The key under which `save` records the layers' settings.
SETTINGS = "bnorm"
RECORDED = ("eps", "axis", "momentum", *KEYWORDS)


def convention(framework: Any) -> Convention:
    if not isinstance(framework, str) or framework not in CONVENTIONS:
        raise ValueError(f"framework is {framework!r}, but must be one of {', '.join(CONVENTIONS)}")
    return CONVENTIONS[framework]


def flipped_momentum(momentum: float) -> float:
    """Converts a momentum between the weight of the new batch and that of the running value.
    Rounding removes the noise of subtracting in binary."""
    return round(1 - momentum, 12)
