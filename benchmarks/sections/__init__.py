"""What is measured. Each section is a module whose `trials` lists its cases."""

from collections.abc import Callable
from typing import NamedTuple

from bnorm.bench.figures import Row


class Trial(NamedTuple):
    group: str
    case: str
    measure: Callable[[int], Row]
    """From a number of rounds to contenders' "seconds", or to "figures" by their headings."""
    is_extra: bool = False
    """Whether it is left out without `--all`, to keep the published run short."""


class Section(NamedTuple):
    packages: tuple[str, ...]
    """Those whose versions are recorded."""
    rounds: int = 5
    is_usual: bool = True
    """The others run only when named, as they need a browser, gigabytes of disk or minutes."""


_VISION = "torch", "torchvision", "timm"
SECTIONS = {
    "training": Section(_VISION),
    "compiled": Section(_VISION),
    "autocast": Section(_VISION),
    "inference": Section((*_VISION, "onnxruntime")),
    "costs": Section(_VISION),
    "flax": Section(("jax", "flax")),
    # Keras' heap takes a dozen steps to settle.
    "keras": Section(("keras", "jax", "torch"), rounds=15),
    "layers": Section(("torch", "jax", "onnxruntime")),
    "sweep": Section(("torch",), rounds=3),
    "chains": Section(("torch", "torchvision"), rounds=3),
    "features": Section(("torch", "torchvision", "torchrl")),
    "tapes": Section(("torch",)),
    "gpu_host": Section(("torch", "triton")),
    "fallback": Section(("torch", "torchvision")),
    "files": Section((), rounds=3, is_usual=False),
    "webgl": Section((), rounds=7, is_usual=False),
}
