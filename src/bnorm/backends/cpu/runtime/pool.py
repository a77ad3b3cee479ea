"""The standalone executor: native threads that spin briefly between jobs and then sleep.

Threads and locks come from CPython's C API, which has them on every system. A worker never enters
the interpreter, so it neither delays its exit nor minds it.

Each worker has a mailbox, whose state only these steps change:

    caller:  IDLE or ASLEEP -> OFFERED (and wakes it),  OFFERED -> IDLE (too late to help)
    worker:  OFFERED -> WORKING -> IDLE,                IDLE -> ASLEEP
"""

import ctypes
import functools
import threading

from bnorm.backends.cpu.runtime.job import SPINS, wait_while
from bnorm.backends.cpu.settings import MAX_THREADS
from bnorm.backends.cpu.vector import CACHE_LINE, INT, WORD, Builder, Module, Pointer, Value
from bnorm.backends.cpu.vector.jit import widest_target
from bnorm.backends.cpu.vector.target import Target
from bnorm.core.system import at_fork, python_api

_IDLE, _ASLEEP, _OFFERED, _WORKING = range(4)

# The pool's memory is one cache line for itself, then a mailbox for each worker from 1 on.
_LINE = CACHE_LINE // WORD
_BUSY, _WORKERS = range(2)
_STATE, _LOCK, _THREAD, _WORK, _CONTEXT = range(5)


def _serve(b: Builder) -> None:
    mailbox = Pointer.at(b.arguments[0], INT)
    state = mailbox + _STATE
    spins = b.variable(0)
    with b.loop_while(lambda: spins.value >= 0):
        with b.when(state.atomic_load() == _OFFERED), b.when(state.replace(_OFFERED, _WORKING)):
            b.call(mailbox[_WORK], mailbox[_CONTEXT], mailbox[_THREAD])
            state.exchange(_IDLE)
            spins.value = b.value(0)
        b.pause()
        spins.value += 1
        with b.when(spins.value > SPINS), b.when(state.replace(_IDLE, _ASLEEP)):
            b.call(python_api("PyThread_acquire_lock"), mailbox[_LOCK], 1)
            spins.value = b.value(0)


def _execute(b: Builder, pool: Pointer) -> None:
    work, context, threads = b.arguments
    # While one caller has the workers, any other does its whole job itself.
    with b.when(~(pool + _BUSY).replace(0, 1)):
        b.call(work, context, 0)
        b.leave()
    stop = threads.min((pool + _WORKERS).atomic_load() + 1)

    def mailbox(thread: Value) -> Pointer:
        return pool + thread * _LINE

    with b.loop(1, stop) as thread:
        mailbox(thread)[_WORK] = work
        mailbox(thread)[_CONTEXT] = context
        with b.when((mailbox(thread) + _STATE).exchange(_OFFERED) == _ASLEEP):
            b.call(python_api("PyThread_release_lock"), mailbox(thread)[_LOCK])
    b.call(work, context, 0)
    with b.loop(1, stop) as thread:
        state = mailbox(thread) + _STATE
        state.replace(_OFFERED, _IDLE)
        wait_while(b, lambda: state.atomic_load() == _WORKING)
    (pool + _BUSY).exchange(0)


def build(target: Target, memory: int) -> Module:
    module = Module(target)
    with module.function("serve", 1) as b:
        _serve(b)
    with module.function("execute", 3) as b:
        _execute(b, Pointer.at(b.value(memory), INT))
    return module


def _api(name: str, *arguments: int) -> int:
    signature = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * len(arguments))
    return int(signature(python_api(name))(*arguments))


class _Pool:
    """Its memory and code are never freed, since workers outlive the interpreter."""

    def __init__(self) -> None:
        memory = _api("PyMem_RawCalloc", MAX_THREADS + 1, CACHE_LINE)
        if not memory:
            raise MemoryError("no memory for bnorm's worker pool")
        memory += -memory % CACHE_LINE
        self.lines = (ctypes.c_int64 * _LINE * MAX_THREADS).from_address(memory)
        addresses = build(widest_target(), memory).compile_forever()
        self.serve, self.execute = addresses["serve"], addresses["execute"]

    def grow(self, threads: int) -> None:
        while (thread := self.lines[0][_WORKERS] + 1) < threads:
            mailbox = self.lines[thread]
            mailbox[_STATE], mailbox[_THREAD] = _IDLE, thread
            mailbox[_LOCK] = lock = _api("PyThread_allocate_lock")
            if lock:
                _api("PyThread_acquire_lock", lock, 1)
            start = "PyThread_start_new_thread", self.serve, ctypes.addressof(mailbox)
            if not lock or ctypes.c_long(_api(*start)).value == -1:
                raise RuntimeError(
                    f"the system refused thread {thread + 1} of {threads}; "
                    "ask for fewer with bnorm.set_num_threads"
                )
            self.lines[0][_WORKERS] = thread


_pool: _Pool | None = None
_growing = threading.Lock()


@functools.cache
def executor(threads: int) -> int:
    """The address of the executor, once it has the workers for a job on `threads` threads."""
    global _pool
    with _growing:
        _pool = _pool or _Pool()
        _pool.grow(threads)
        return _pool.execute


def _forget_workers() -> None:
    """A forked child has none of its parent's threads, and starts its own on demand."""
    global _growing
    _growing = threading.Lock()
    executor.cache_clear()
    if _pool is not None:
        _pool.lines[0][_BUSY] = _pool.lines[0][_WORKERS] = 0


at_fork(after_in_child=_forget_workers)
