"""Which instruction set the kernels use, and what follows from the processor's own."""

import os

from bnorm.backends.vector import jit
from bnorm.backends.vector.target import Target
from bnorm.core.dtypes import BFLOAT16, DType

# A library that keeps its values in 16 bits overtakes the kernels, whose buffers hold float32, at
# these numbers of multiply-adds for each value: if they widen the values, and if they pair them.
MAX_WIDENED_INTENSITY = 32
MAX_PAIRED_INTENSITY = 64
# These are LLVM's names. Any Arm core is taken to have such units, since most recent ones do.
_BFLOAT16_UNITS, _FLOAT16_UNITS = ("avx512bf16", "amx-bf16"), ("avx512fp16", "amx-fp16")


def target() -> Target:
    """The widest instruction set of this machine, or the one that `BNORM_ISA` names."""
    available = jit.host_targets()
    name = os.environ.get("BNORM_ISA") or jit.widest_target().name
    if name not in available:
        raise ValueError(f"BNORM_ISA is {name!r}, but this machine runs {', '.join(available)}")
    return available[name]


def takes_dot_products(dtype: DType) -> bool:
    """Whether products of this dtype use AVX-512's dot products. The processors with matrix units
    are no faster with those than in float32."""
    if dtype != BFLOAT16 or target().name != "avx512":
        return False
    return "avx512bf16" in jit.host_features() and "amx-bf16" not in jit.host_features()


def most_intensity(dtype: DType) -> int | None:
    """The `core.convolutions.Setting` of that name, for PyTorch's products on this processor."""
    if takes_dot_products(dtype):
        return MAX_PAIRED_INTENSITY
    units = _BFLOAT16_UNITS if dtype == BFLOAT16 else _FLOAT16_UNITS
    has_units = not target().is_x86 or not jit.host_features().isdisjoint(units)
    return MAX_WIDENED_INTENSITY if dtype.itemsize == 2 and has_units else None
