"""An executor on the threads of an OpenMP runtime that another library has loaded."""

from bnorm.backends.cpu.vector import INT, INT32, Module, Pointer
from bnorm.backends.cpu.vector.jit import widest_target
from bnorm.backends.cpu.vector.target import Target
from bnorm.core import system

_WORK, _CONTEXT, _THREADS = range(3)


def build(target: Target, parallel: int, thread_number: int) -> Module:
    module = Module(target)
    with module.function("member", 1) as b:
        job = Pointer.at(b.arguments[0], INT)
        thread = b.call(thread_number, returns=INT32).to(INT)
        with b.when(thread < job[_THREADS]):
            b.call(job[_WORK], job[_CONTEXT], thread)
    with module.function("execute", 3) as b:
        job = b.stack(3)
        job[_WORK], job[_CONTEXT], job[_THREADS] = b.arguments
        # The team keeps its usual size even if some have no work: a smaller one would end threads
        # that the next operation has to start again.
        b.call(parallel, module.address(b, "member"), job.address, 0, 0)
    return module


def executor(library: str) -> int | None:
    """The executor's address, for the runtime that the shared library links to, if any."""
    parallel = system.symbol(library, "GOMP_parallel")
    thread_number = system.symbol(library, "omp_get_thread_num")
    if parallel is None or thread_number is None:
        return None
    return build(widest_target(), parallel, thread_number).compile_forever()["execute"]
