"""The two heaps that contenders run on. A process's environment chooses one before it starts."""

import numpy as np

# A fresh large array costs more in page faults than in arithmetic. "reused" has glibc keep what is
# freed, which removes them for every contender.
ENVIRONMENTS: dict[str, dict[str, str]] = {
    "reused": {
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
        "MALLOC_ARENA_MAX": "1",
    },
    "default": {},
}
HEAP_IN_TENSORS = 32
MOST_HEAP_BYTES = 6 << 30


def touch(tensor_bytes: int) -> None:
    """A heap that is never trimmed still faults while it grows, as it does for many calls."""
    np.ones(min(HEAP_IN_TENSORS * tensor_bytes + (64 << 20), MOST_HEAP_BYTES), np.uint8)
