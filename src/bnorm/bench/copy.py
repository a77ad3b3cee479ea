"""The unit of measure: a threaded copy with plain stores, into a buffer that exists.

The C library's `memcpy`, which NumPy calls, is neither: it runs on one thread and streams.
"""

import functools
from collections.abc import Callable

import numpy as np

from bnorm.arrays.allocate import allocator
from bnorm.backends import thread_limit
from bnorm.backends.cpu import program, runtime, settings, tiling
from bnorm.backends.cpu.runtime import job, pool
from bnorm.backends.vector import INT, Module, Pointer
from bnorm.backends.vector.jit import Code
from bnorm.backends.vector.types import INT16
from bnorm.bench import contenders
from bnorm.core.dtypes import Array
from bnorm.core.layout import memory_order

_CHUNK = tiling.MIN_TILE_BYTES // INT16.itemsize


@functools.cache
def _kernel() -> Code:
    module = Module(settings.target())
    with module.function("copy", 6) as b:
        _, operands, _, _, chunk, _ = b.arguments
        words = Pointer.at(operands, INT)
        source = Pointer.at(words[0], INT16)
        target = Pointer.at(words[1], INT16)
        first = chunk * _CHUNK
        stop = words[2].min(first + _CHUNK)
        for vectors in (b.whole_vectors, b.tail):
            with vectors(first, stop, tiling.line_elements(INT16)) as at:
                target[at] = source[at]
    return module.compile()


def generated(source: Array, target: Array) -> Callable[[], object]:
    """For dense arrays of one layout."""
    count = source.nbytes // INT16.itemsize
    threads = max(1, min(thread_limit.threads, source.size // program.MIN_ELEMENTS_PER_THREAD))
    header = job.JobHeader(threads, True, -(-count // _CHUNK), 1, 0, 0)
    table = np.array(job.table(header, [job.Stage(_kernel().addresses["copy"], 1)], []), np.int64)
    arguments = (pool.executor(threads), table, job.scratch_bytes(header), source, target, count)
    return functools.partial(runtime.builtins().launch, *arguments)


def copier(source: Array) -> Callable[[], object]:
    """PyTorch's `Tensor.copy_`, or where that is not installed a loop that does the same."""
    target = allocator(source.shape, source.dtype, memory_order(source.shape, source.strides))()
    if not contenders.is_installed("torch"):
        return generated(source, target)
    return functools.partial(contenders.as_tensor(target).copy_, contenders.as_tensor(source))
