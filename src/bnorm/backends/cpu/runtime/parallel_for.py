"""An executor on another library's threads, which it reaches through that library's parallel loop.

The loop is a C function `(begin, end, grain, body, data)`. It cuts the range into chunks, calls
`body(begin, end, data)` for each in any order and on any threads, and returns 0 unless it fails.
"""

from bnorm.backends.vector import INT, INT32, Module, Pointer, load_forever
from bnorm.backends.vector.target import Target

_WORK, _CONTEXT = range(2)


def build(target: Target) -> Module:
    module = Module(target)
    with module.function("body", 3) as b:
        first, _, data = b.arguments
        job = Pointer.at(data, INT)
        # One call serves the whole chunk, since a thread also takes the shares of absent ones.
        b.call(job[_WORK], job[_CONTEXT], first)
    with module.function("execute", 3) as b:
        work, context, threads = b.arguments
        job = b.stack(2)
        job[_WORK], job[_CONTEXT] = work, context
        status = b.call("loop", 0, threads, 1, b.symbol("body"), job.address, returns=INT32)
        with b.when(status != 0):  # The caller takes the tasks that a failed loop has left.
            b.call(work, context, 0)
    return module


def executor(loop: int) -> int:
    """The address of an executor, from that of the parallel loop."""
    return load_forever("parallel for", build, {"loop": loop})["execute"]
