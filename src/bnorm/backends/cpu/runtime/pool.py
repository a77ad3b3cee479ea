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

import numpy as np

from bnorm.backends.cpu.runtime.job import SPINS, SYMBOLS, wait_while
from bnorm.backends.thread_limit import MAX_THREADS
from bnorm.backends.vector import (
    CACHE_LINE,
    INT,
    WORD,
    Builder,
    Module,
    Pointer,
    Value,
    load_forever,
)
from bnorm.backends.vector.target import Target
from bnorm.utilities.system import at_fork, python_api

_IDLE, _ASLEEP, _OFFERED, _WORKING = range(4)
# `PyThread_start_new_thread` returns a C long, which has 32 bits on Windows.
_C_LONG = np.dtype(f"i{ctypes.sizeof(ctypes.c_long)}")

# The pool's memory is one cache line for itself, then a mailbox for each worker from 1 on.
_LINE = CACHE_LINE // WORD
_BUSY, _WORKERS = range(2)
_STATE, _LOCK, _THREAD, _WORK, _CONTEXT = range(5)


def _serve(b: Builder) -> None:
    """The endless loop of a worker, which does the work that its mailbox offers."""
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
            b.call("PyThread_acquire_lock", mailbox[_LOCK], 1)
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
            b.call("PyThread_release_lock", mailbox(thread)[_LOCK])
    b.call(work, context, 0)
    with b.loop(1, stop) as thread:
        state = mailbox(thread) + _STATE
        state.replace(_OFFERED, _IDLE)
        wait_while(b, lambda: state.atomic_load() == _WORKING)
    (pool + _BUSY).exchange(0)


def _grow(b: Builder, pool: Pointer) -> None:
    """Starts workers until the system refuses one. No signal handler can run half way through."""
    threads, serve = b.arguments
    with b.loop((pool + _WORKERS).atomic_load() + 1, threads) as thread:
        mailbox = pool + thread * _LINE
        mailbox[_STATE], mailbox[_THREAD] = _IDLE, thread
        mailbox[_LOCK] = lock = b.call("PyThread_allocate_lock")
        with b.when(lock == 0):
            b.leave()
        b.call("PyThread_acquire_lock", lock, 1)
        start = "PyThread_start_new_thread"
        with b.when(b.call(start, serve, mailbox.address, returns=_C_LONG) == -1):
            b.leave()
        (pool + _WORKERS).exchange(thread)


def build(target: Target) -> Module:
    module = Module(target)
    with module.function("serve", 1) as b:
        _serve(b)
    with module.function("execute", 3) as b:
        _execute(b, Pointer.at(b.symbol("pool"), INT))
    with module.function("grow", 2) as b:
        _grow(b, Pointer.at(b.symbol("pool"), INT))
    return module


def _call(address: int, *arguments: int) -> int:
    """Calls the C function at `address`, and holds the GIL throughout."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * len(arguments))
    return int(signature(address)(*arguments))


class _Pool:
    """The process's workers. Their memory and code are never freed, as they outlive Python."""

    def __init__(self) -> None:
        memory = _call(python_api("PyMem_RawCalloc"), MAX_THREADS + 1, CACHE_LINE)
        if not memory:
            raise MemoryError("no memory for bnorm's worker pool")
        memory += -memory % CACHE_LINE
        self.lines = (ctypes.c_int64 * _LINE * MAX_THREADS).from_address(memory)
        addresses = load_forever("pool", build, {"pool": memory, **SYMBOLS})
        self._serve, self._grow, self.execute = map(
            addresses.__getitem__, ("serve", "grow", "execute")
        )

    def grow(self, threads: int) -> None:
        _call(self._grow, threads, self._serve)
        if (running := self.lines[0][_WORKERS] + 1) < threads:
            raise RuntimeError(
                f"the system refused thread {running + 1} of {threads}; "
                "ask for fewer with bnorm.set_num_threads"
            )


# A signal handler may call bnorm while its thread holds the lock and is making the pool. It then
# makes one too, and the first that is listed here serves both.
_pools: list[_Pool] = []
_growing = threading.RLock()


@functools.cache
def executor(threads: int) -> int:
    """The address of the executor, once it has the workers for a job on `threads` threads."""
    with _growing:
        if not _pools:
            _pools.append(_Pool())
        _pools[0].grow(threads)
        return _pools[0].execute


def _forget_workers() -> None:
    """A forked child has none of its parent's threads, and starts its own on demand."""
    global _growing
    _growing = threading.RLock()
    executor.cache_clear()
    for pool in _pools:
        pool.lines[0][_BUSY] = pool.lines[0][_WORKERS] = 0


at_fork(after_in_child=_forget_workers)
