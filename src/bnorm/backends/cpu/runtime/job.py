"""A job, and the loop in which each thread takes its share of one.

A job is a few stages over the same slabs of channels. A stage is a compiled function
`(geometry, operands, shared, local, slab, part)`, to be called for every slab and part. It runs
either slab by slab, each through all the stages while it is in cache, or stage by stage. Both ways
make the same calls, so they give the same bits. A closing stage may follow, once all are done.

A list of jobs runs as one job does. Its jobs share its scratch, and each of their operands names
its origin: the scratch, one of the list's own operands, or a fixed word.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bnorm.backends.vector import CACHE_LINE, INT, WORD, Builder, Module, Pointer, Value
from bnorm.core import sizes
from bnorm.core.term import where
from bnorm.utilities import system

MAX_STAGES = 4
# No job and no list of jobs has more operands.
MAX_OPERANDS = 128

# This many `pause`s take some 100 us on current x86. That is longer than the Python between two
# calls, so that workers are awake for the next one, and too short to matter once they are idle.
SPINS = 3000

# The outside addresses that `wait_while` needs. Code that uses it must be loaded with these.
SYMBOLS = {"offer_core": system.yield_function()}


class JobHeader(NamedTuple):
    """The start of a job's table. A `Stage` for each of `MAX_STAGES` follows, then the geometry."""

    threads: int
    by_slab: int
    slabs: int
    stages: int
    shared_bytes: int
    local_bytes: int
    closing_slabs: int = 0
    """How many slabs the closing stage has. It is not counted among the `stages`."""
    reversed_stage: int = -1
    """The stage that takes its tasks in reverse, to start with what is still in cache."""
    divides_slabs: int = 0
    """Whether each thread starts on some of the slabs, and not on some of the parts. That should be
    as in the jobs around it, since a core reads another's cache no faster than memory."""


class Stage(NamedTuple):
    function: int
    parts: int


_STAGES_AT = len(JobHeader._fields)
_GEOMETRY_AT = _STAGES_AT + MAX_STAGES * len(Stage._fields)


def table(header: JobHeader, stages: list[Stage], geometry: list[int]) -> list[int]:
    padded = stages + [Stage(0, 0)] * (MAX_STAGES - len(stages))
    return [*header, *(field for stage in padded for field in stage), *geometry]


def scratch_bytes(header: JobHeader) -> int:
    """The size of a job's scratch.

    It has a cache line for alignment, a line of counters for the job and one for each thread, and
    then the stages' shared memory and each thread's local memory.
    """
    threads = header.threads
    return (2 + threads) * CACHE_LINE + header.shared_bytes + threads * header.local_bytes


class Origin(NamedTuple):
    """Where a job of a list finds an operand: `offset` bytes after the start of `base`."""

    base: int
    """`FIXED`, `SCRATCH`, or `FIRST_OPERAND` plus the position of an operand of the list."""
    offset: int = 0


FIXED, SCRATCH, FIRST_OPERAND = range(3)
# In the place of a job's number of threads, this word says that the table is a list's.
_IS_A_LIST = 0


def _joined(*parts: bytes) -> bytes:
    return sizes.pack(_IS_A_LIST, len(parts) // 2) + b"".join(
        sizes.pack(len(part) // WORD) + part for part in parts
    )


def table_of_list(jobs: Sequence[tuple[bytes, Origin, Sequence[Origin]]]) -> bytes:
    """The table of a list, from each job's table, scratch and operands.

    After its first word it has the number of jobs. For each follow its origins and its table, both
    after their number of words.
    """
    parts = []
    for own_table, scratch, operands in jobs:
        parts += [
            sizes.packed(word for origin in (scratch, *operands) for word in origin),
            own_table,
        ]
    return sizes.later(_joined, *parts)


class _Job:
    """A job as generated code sees it. `context` points to a row of words: the table's address, the
    scratch's address, and then the operands."""

    def __init__(self, context: Value) -> None:
        words = Pointer.at(context, INT)
        self.table = Pointer.at(words[0], INT)
        self.operands = words + 2
        self.header = {name: self.table[i] for i, name in enumerate(JobHeader._fields)}
        self.threads = self.header["threads"]
        self.finished = Pointer.at((words[1] + (CACHE_LINE - 1)) & -CACHE_LINE, INT)
        self.shared = self.tickets(self.threads).address

    def tickets(self, thread: Value) -> Pointer:
        """The counters of the tasks taken from a thread's share, one for each phase."""
        return self.finished + (thread + 1) * (CACHE_LINE // WORD)

    def stage(self, index: Value) -> tuple[Value, Value]:
        fields = self.table + (index * len(Stage._fields) + _STAGES_AT)
        return fields[0], fields[1]


def wait_while(b: Builder, condition: Callable[[], Value]) -> None:
    """Spins while `condition` holds. A long wait gives the core away, in case the thread that is
    being waited for needs it."""
    spins = b.variable(0)
    with b.loop_while(condition):
        b.pause()
        spins.value += 1
        with b.when(spins.value > SPINS):
            b.call("offer_core")


class _Phase(NamedTuple):
    """The work between two points at which all threads meet."""

    stage: Value
    slabs: Value
    by_slab: Value


def _run_task(b: Builder, job: _Job, thread: Value, phase: _Phase, task: Value) -> None:
    header, (first, slabs, by_slab) = job.header, phase
    parts = job.stage(first)[1].max(1)
    divides_slabs = (header["divides_slabs"] != 0) & ~by_slab
    slab = where(divides_slabs, task // parts, task % slabs)
    own_part = where(divides_slabs, task % parts, task // slabs)
    local = job.shared + header["shared_bytes"] + thread * header["local_bytes"]
    geometry = (job.table + _GEOMETRY_AT).address
    with b.loop(first, where(by_slab, header["stages"], first + 1)) as stage:
        function, parts = job.stage(stage)
        with b.loop(own_part, where(by_slab, parts, own_part + 1)) as part:
            b.call(function, geometry, job.operands.address, job.shared, local, slab, part)


def _work(b: Builder) -> None:
    context, thread = b.arguments
    job = _Job(context)
    header, by_slab = job.header, job.header["by_slab"] != 0
    closing = where(by_slab, 1, header["stages"])
    with b.default_float_mode(), b.loop(0, closing + header["closing_slabs"].min(1)) as phase:
        closes = phase == closing
        this = _Phase(
            where(closes, header["stages"], phase),
            where(closes, header["closing_slabs"], header["slabs"]),
            by_slab & ~closes,
        )
        tasks = this.slabs * where(this.by_slab, 1, job.stage(this.stage)[1])
        done = b.variable(0)
        # Each thread starts on a range of its own, which finds the cache as the previous stage or
        # operation left it, and then helps the others. A thread that never comes is not missed.
        with b.loop(thread, thread + job.threads) as turn:
            owner = turn % job.threads
            first, stop = (tasks * n // job.threads for n in (owner, owner + 1))
            tickets = job.tickets(owner) + phase
            task = b.variable(0)

            def take() -> Value:
                ticket = tickets.fetch_add(1)
                goes_back = phase == header["reversed_stage"]
                task.value = where(goes_back, stop - 1 - ticket, first + ticket)
                return first + ticket < stop

            with b.loop_while(take):
                _run_task(b, job, thread, this, task.value)
                done.value += 1
        b.finish_streaming()
        (job.finished + phase).fetch_add(done.value)
        wait_while(b, lambda: (job.finished + phase).atomic_load() < tasks)


def _run_one(b: Builder, work: Value) -> None:
    context, executor = b.arguments
    job = _Job(context)
    with b.loop(job.finished.address, job.shared, WORD) as counter:
        Pointer.at(counter, INT)[0] = 0
    for alone in b.either(job.threads == 1):
        if alone:
            b.call(work, context, 0)
        else:
            b.call(executor, work, context, job.threads)


def _run(b: Builder) -> None:
    context, executor = b.arguments
    words = Pointer.at(context, INT)
    own_table = Pointer.at(words[0], INT)
    with b.when(own_table[0] != _IS_A_LIST):
        b.leave(b.call("run_one", context, executor))
    scratch, at = (words[1] + (CACHE_LINE - 1)) & -CACHE_LINE, b.variable(2)
    inner = b.stack(3 + MAX_OPERANDS) + 1
    inner[-1] = words[-1]
    with b.loop(0, own_table[1]):
        origins = own_table + (at.value + 1)
        count = origins[-1]
        with b.loop(0, count // len(Origin._fields)) as i:
            base, offset = (origins[i * len(Origin._fields) + field] for field in range(2))
            start = where(base == SCRATCH, scratch, where(base == FIXED, 0, words[base]))
            inner[i + 1] = start + offset
        inner[0] = (origins + (count + 1)).address
        b.call("run_one", inner.address, executor)
        at.value += count + origins[count] + 2


def define(module: Module) -> None:
    """Defines `run(context, executor)`, for a job or a list of them. The word before the context
    is the executor's own.

    An executor is a function `(work, context, threads)` that calls `work(context, thread)` on one
    or more threads, with distinct numbers below `threads`, and returns when they all have. The
    calls may also come one after another, since they wait only for tasks that have been taken.
    """
    with module.function("work", 2) as b:
        _work(b)
    with module.function("run_one", 2) as b:
        _run_one(b, b.symbol("work"))
    with module.function("run", 2) as b:
        _run(b)
