"""A handler for XLA's foreign function interface, which runs jobs on XLA's own threads.

A compiled XLA program names its job by a key and holds no address, so it can be cached on disk.
The handler looks the key up in a hash table of this process, which `bnorm.backends.cpu.xla_jobs`
fills. The positions below are those of 64-bit words in the structures of `xla/ffi/api/c_api.h`.
"""

from enum import IntEnum
from typing import NamedTuple

from bnorm.backends.cpu.runtime import job
from bnorm.backends.vector import INT, WORD, Builder, Module, Pointer, Value
from bnorm.backends.vector.target import Target
from bnorm.core.dtypes import FLOAT32, FLOAT64

# The oldest and the newest header that the positions below have been checked against. A new minor
# version only adds fields. The handler claims the installed version, but none beyond the newest, so
# that XLA refuses it once it has stopped supporting that one.
OLDEST_VERSION, NEWEST_VERSION = (0, 3), (0, 6)
BUCKETS = 4096

_FRAME_EXTENSION, _FRAME_API, _FRAME_CONTEXT = 1, 2, 3
_FRAME_ARGUMENTS, _FRAME_RESULTS, _FRAME_ATTRIBUTES = 9, 14, 20
_API_CREATE_ERROR, _API_DESTROY_ERROR, _API_SCHEDULE = 6, 8, 17
_EXTENSION_TYPE, _EXTENSION_METADATA, _IS_METADATA = 1, 3, 1
_METADATA_VERSION, _METADATA_TRAITS = 1, 4
_BUFFER_DATA, _SCALAR_VALUE = 3, 1
_NOT_FOUND, _RESOURCE_EXHAUSTED = 5, 8

MESSAGES = {
    "unknown_job": b"bnorm has no kernels for this executable, which was lowered in another "
    b"process; lower the function in this one too, or store it with jax.export",
    "no_memory": b"bnorm has no memory for its kernels' scratch",
}


class OperandOrigin(IntEnum):
    """Where the handler finds an operand."""

    WORD = 0
    ARGUMENT = 1
    RESULT = 2
    # A number comes as two floats in an argument, and is their sum. Two float32 values hold all
    # the digits that can matter, and so JAX needs no 64-bit mode.
    FLOAT32_PAIR = 3
    FLOAT64_PAIR = 4


class Operand(NamedTuple):
    source: OperandOrigin
    value: int = 0
    """The word itself, or the position among XLA's arguments or results."""
    offset: int = 0
    """In bytes, from the start of that buffer."""
    stride: int = 0
    """In bytes, from one repeat of the job to the next."""


class JobEntry(NamedTuple):
    """The start of an entry of the hash table. Its `Operand`s follow."""

    next: int
    key: int
    table: int
    scratch_bytes: int
    repeats: int
    operands: int


# A team is the words that a job's threads share. A helper may start after the handler has returned,
# so the team lives on the heap until its last user has released it.
_USERS, _ACTIVE, _CLOSED, _ARRIVED, _WORK, _CONTEXT = range(6)
_TEAM_WORDS = 6


def _words(address: Value) -> Pointer:
    return Pointer.at(address, INT)


def _call_xla(b: Builder, frame: Pointer, function: int, *fields: Value | int) -> Value:
    """Calls a function of XLA's API. Each takes one structure, which holds its own size, a list of
    extensions, and then `fields`."""
    given = b.stack(2 + len(fields))
    for position, word in enumerate(((2 + len(fields)) * WORD, 0, *fields)):
        given[position] = word
    return b.call(_words(frame[_FRAME_API])[function], given.address)


def _release_team(b: Builder, team: Pointer) -> None:
    with b.when((team + _USERS).fetch_add(-1) == 1):
        b.call("PyMem_RawFree", team.address)


def _help(b: Builder) -> None:
    """The task of one of XLA's threads. It joins the job, unless that is already closed."""
    team = _words(b.arguments[0])
    (team + _ACTIVE).fetch_add(1)
    with b.when((team + _CLOSED).fetch_add(0) == 0):
        b.call(team[_WORK], team[_CONTEXT], (team + _ARRIVED).fetch_add(1) + 1)
    (team + _ACTIVE).fetch_add(-1)
    _release_team(b, team)


def _execute(b: Builder) -> None:
    """An executor, as `job.define` describes it. XLA's call frame lies before the context."""
    work, context, threads = b.arguments
    frame = _words(_words(context)[-1])
    team = _words(b.call("PyMem_RawCalloc", _TEAM_WORDS, WORD))
    with b.when(team.address == 0):
        b.call(work, context, 0)
        b.leave()
    team[_USERS], team[_WORK], team[_CONTEXT] = threads, work, context
    with b.loop(1, threads):
        task = frame[_FRAME_CONTEXT], b.symbol("help"), team.address
        error = _call_xla(b, frame, _API_SCHEDULE, *task)
        with b.when(error != 0):  # XLA has no pool, and this thread does that share too.
            _call_xla(b, frame, _API_DESTROY_ERROR, error)
            _release_team(b, team)
    b.call(work, context, 0)
    (team + _CLOSED).exchange(1)
    job.wait_while(b, lambda: (team + _ACTIVE).fetch_add(0) != 0)
    _release_team(b, team)


def _answer_a_query(b: Builder, frame: Pointer) -> None:
    """Returns from the handler with its version if XLA asks for it, as it does once at first."""
    extension = _words(frame[_FRAME_EXTENSION])
    with (
        b.when(extension.address != 0),
        b.when(extension[_EXTENSION_TYPE] & 0xFFFF_FFFF == _IS_METADATA),
    ):
        metadata = _words(extension[_EXTENSION_METADATA])
        version = metadata + _METADATA_VERSION
        version[0], version[1], version[2] = 3 * WORD, 0, b.symbol("version")
        metadata[_METADATA_TRAITS] = 0
        b.leave()


def _find_entry(b: Builder, frame: Pointer) -> Pointer:
    attribute = _words(_words(frame[_FRAME_ATTRIBUTES])[0])
    key = _words(attribute[_SCALAR_VALUE])[0]
    entry = b.variable((_words(b.symbol("buckets")) + key % BUCKETS).atomic_load())

    def is_another() -> Value:
        with b.when(entry.value == 0):
            b.leave(_call_xla(b, frame, _API_CREATE_ERROR, b.symbol("unknown_job"), _NOT_FOUND))
        return _words(entry.value)[JobEntry._fields.index("key")] != key

    with b.loop_while(is_another):
        entry.value = _words(entry.value)[JobEntry._fields.index("next")]
    return _words(entry.value)


def _operand(b: Builder, frame: Pointer, fields: Pointer, repeat: Value) -> Value:
    """The word that the kernels get for the `Operand` at `fields`, in that repeat of the job."""
    source, value, offset, stride = (fields[i] for i in range(len(Operand._fields)))
    word = b.variable(value)
    with b.when(source != OperandOrigin.WORD):
        buffers = b.variable(frame[_FRAME_ARGUMENTS])
        with b.when(source == OperandOrigin.RESULT):
            buffers.value = frame[_FRAME_RESULTS]
        data = _words(_words(buffers.value)[value])[_BUFFER_DATA]
        word.value = data + offset + repeat * stride
    for kind, dtype in (
        (OperandOrigin.FLOAT32_PAIR, FLOAT32),
        (OperandOrigin.FLOAT64_PAIR, FLOAT64),
    ):
        with b.when(source == kind):
            pair = Pointer.at(word.value, dtype)
            word.value = (pair[0].to(FLOAT64) + pair[1].to(FLOAT64)).view(INT)
    return word.value


def _handle(b: Builder) -> None:
    frame = _words(b.arguments[0])
    _answer_a_query(b, frame)
    entry = _find_entry(b, frame)
    header = {name: entry[i] for i, name in enumerate(JobEntry._fields)}
    scratch = b.call("PyMem_RawMalloc", header["scratch_bytes"])
    with b.when(scratch == 0):
        b.leave(_call_xla(b, frame, _API_CREATE_ERROR, b.symbol("no_memory"), _RESOURCE_EXHAUSTED))
    context = b.stack(3 + job.MAX_OPERANDS) + 1
    context[-1], context[0], context[1] = frame.address, header["table"], scratch
    with b.loop(0, header["repeats"]) as repeat:
        with b.default_float_mode(), b.loop(0, header["operands"]) as i:
            fields = entry + (i * len(Operand._fields) + len(JobEntry._fields))
            context[i + 2] = _operand(b, frame, fields, repeat)
        b.call("run", context.address, b.symbol("execute"))
    b.call("PyMem_RawFree", scratch)


def build(target: Target) -> Module:
    module = Module(target)
    job.define(module)
    with module.function("help", 1) as b:
        _help(b)
    with module.function("execute", 3) as b:
        _execute(b)
    with module.function("handle", 1) as b:
        _handle(b)
    return module
