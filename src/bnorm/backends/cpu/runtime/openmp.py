"""An executor on the threads of an OpenMP runtime that another library has loaded."""

from bnorm.backends.cpu.vector import INT, INT32, Module, Pointer, load_forever
from bnorm.backends.cpu.vector.target import Target
from bnorm.utilities import system

_WORK, _CONTEXT, _THREADS = range(3)
_SYMBOLS = ("GOMP_parallel", "omp_get_thread_num")


def build(target: Target) -> Module:
    module = Module(target)
    with module.function("member", 1) as b:
        job = Pointer.at(b.arguments[0], INT)
        thread = b.call("omp_get_thread_num", returns=INT32).to(INT)
        with b.when(thread < job[_THREADS]):
            b.call(job[_WORK], job[_CONTEXT], thread)
    with module.function("execute", 3) as b:
        job = b.stack(3)
        job[_WORK], job[_CONTEXT], job[_THREADS] = b.arguments
        # The team keeps its usual size even if some have no work: a smaller one would end threads
        # that the next operation has to start again.
        b.call("GOMP_parallel", b.symbol("member"), job.address, 0, 0)
    return module


def executor(library: str) -> int | None:
    """The address of an executor on the OpenMP runtime that the shared `library` links to, or None
    if it links to none."""
    found = {name: system.symbol(library, name) or 0 for name in _SYMBOLS}
    return load_forever("openmp", build, found)["execute"] if all(found.values()) else None
