"""How many registers a thread may have, and how much of a block fits them.

The compiler is held to the number given here, and the tiler counts on it. These rules keep every
kernel from spilling on the GPUs that the tests compile for.
"""

from bnorm.backends.triton.slabs import VECTOR_BYTES, KernelDemands, Slabs
from bnorm.core.activation import CUSTOM
from bnorm.core.dtypes import FLOAT64

# With `USUAL` registers a thread, a multiprocessor holds 32 warps. No thread can exceed `ALL`.
USUAL, MORE, ALL = 64, 128, 255
# An H100 has this many registers in all, on its 132 multiprocessors.
ON_THE_CHIP = 2**23

# A thread takes this many bytes of each tensor in a block. With 32 warps that keeps 32 KB of a
# tensor in flight on a multiprocessor, which hides the latency of memory.
THREAD_BYTES = 32
# A value that is loaded alone needs an address of its own, so a thread takes at most this many.
THREAD_SINGLE_VALUES = 8


def _is_transcendental(work: KernelDemands) -> bool:
    return work.activation is not None and work.activation.is_costly


def _is_custom(work: KernelDemands) -> bool:
    return work.activation is not None and work.activation.name == CUSTOM


def _has_costly_activation(work: KernelDemands) -> bool:
    """Whether the activation needs many registers. In backward that includes its derivative, which
    is trivial only for ReLU."""
    is_trivial = work.activation is None or work.activation.name == "relu"
    return _is_transcendental(work) or (work.backward and not is_trivial)


def _sums_half_vectors(slabs: Slabs, work: KernelDemands) -> bool:
    """Whether the kernel sums vectors narrower than a full access, and so needs twice the
    addresses. Backward reads 16-bit columns that way."""
    return work.reduces and 1 < slabs.vector < VECTOR_BYTES // work.dtype.itemsize


def _takes_deep_blocks(slabs: Slabs, work: KernelDemands) -> bool:
    """Whether half as many threads each take twice the values. Backward's sums over columns gain by
    that, since fewer threads work out the coefficients and leave records."""
    is_usual = slabs.family == "interleaved" and slabs.vector > 1 and slabs.warps > 1
    is_light = work.dtype != FLOAT64 and not _is_custom(work) and not _is_transcendental(work)
    return is_usual and is_light and work.backward and work.reduces and not work.has_wider_operand


def thread_values(slabs: Slabs, work: KernelDemands) -> int:
    """How many values of a block one thread takes. It takes half where it has more to hold."""
    values = THREAD_BYTES // work.dtype.itemsize * (2 if _takes_deep_blocks(slabs, work) else 1)
    values = values if slabs.vector > 1 else min(values, THREAD_SINGLE_VALUES)
    is_interleaved = slabs.family == "interleaved"
    is_crowded = (
        work.has_further
        or _has_costly_activation(work)
        or (work.has_extra_input and is_interleaved)
        or (work.backward and slabs.for_one_launch)
        or _sums_half_vectors(slabs, work)
    )
    return values // 2 if is_crowded else values


def limit(slabs: Slabs, work: KernelDemands, *, masked: bool, wide: bool) -> int:
    """The most registers that a thread of this kernel may have. `wide` means 64-bit offsets."""
    is_float64, is_interleaved = work.dtype == FLOAT64, slabs.family == "interleaved"
    if _is_custom(work) or wide or (is_float64 and _is_transcendental(work)):
        return ALL
    has_harder_offsets = (
        masked
        or len(slabs.rows) > 1
        or (slabs.vector == 1 and not slabs.for_one_launch)
        or (is_interleaved and slabs.warps == 1)
    )
    has_harder_arithmetic = (
        is_float64
        or _takes_deep_blocks(slabs, work)
        or work.has_wider_operand
        or work.has_further
        or (_has_costly_activation(work) and work.has_extra_input)
        or (_sums_half_vectors(slabs, work) and work.has_extra_input)
        or (_is_transcendental(work) and (work.backward or is_interleaved))
    )
    return MORE if has_harder_offsets or has_harder_arithmetic else USUAL
