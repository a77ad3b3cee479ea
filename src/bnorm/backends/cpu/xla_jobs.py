"""The jobs that XLA's compiled programs can run, through the handler of `runtime.xla`.

Nothing says when XLA has dropped a program, and its threads may be in one while the interpreter
exits. So a job's entry and its code stay for as long as the process does.
"""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bnorm.backends import thread_limit
from bnorm.backends.cpu import prepare
from bnorm.backends.cpu.kernels import key_text
from bnorm.backends.cpu.program import Job
from bnorm.backends.cpu.runtime import job, xla
from bnorm.backends.cpu.runtime.xla import JobEntry, Operand, OperandOrigin
from bnorm.backends.vector import load_forever
from bnorm.core.dtypes import FLOAT64, Array
from bnorm.core.plan import Plan
from bnorm.core.region import Region

# The oldest and the newest version of the FFI that the handler knows.
VERSIONS = xla.OLDEST_VERSION, xla.NEWEST_VERSION
_UNSCALED = Operand(OperandOrigin.WORD, int(np.float64(1).view(np.int64)))

_registering = threading.Lock()
# The newest job of each key.
_jobs: dict[int, Job] = {}


def _permanent_copy(content: Any) -> Array:
    """A copy of a buffer, in memory that is never freed."""
    copy = np.frombuffer(content, np.uint8).copy()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(copy))
    return copy


_buckets = _permanent_copy(np.zeros(xla.BUCKETS, np.int64)).view(np.int64)


@functools.cache
def handler(version: tuple[int, ...]) -> int:
    """The address of the handler that XLA calls, which claims that version of the FFI."""
    messages = {
        name: _permanent_copy(text + b"\0").ctypes.data for name, text in xla.MESSAGES.items()
    }
    symbols = {"buckets": _buckets.ctypes.data, **messages, **job.SYMBOLS}
    symbols["version"] = version[0] | version[1] << 32
    return load_forever("xla", xla.build, symbols)["handle"]


def _key(plan: Plan | Region, *others: object) -> int:
    """A 63-bit hash that is the same in every process, whatever its threads and instruction set."""
    text = key_text((*vars(plan).values(), *others))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1


def _located(source: OperandOrigin, types: Mapping[str, Any]) -> dict[str, Operand]:
    """Each array's position among the call's arguments or results, and how many bytes lie between
    two repeats of the job."""
    return {
        name: Operand(source, position, stride=array.size * array.dtype.itemsize)
        for position, (name, array) in enumerate(types.items())
    }


def locate(
    arguments: Mapping[str, Any], results: Mapping[str, Any], numbers: Sequence[str]
) -> dict[str, Operand]:
    """Where the handler finds each operand, given the shapes and dtypes of a call's arrays.

    An argument "numbers" has a row of two floats for each of the scalars in `numbers`. In a region,
    the number of a link follows those names.
    """
    located = _located(OperandOrigin.ARGUMENT, arguments) | _located(OperandOrigin.RESULT, results)
    for own in (name for name in arguments if name.startswith("numbers")):
        rows, link = located.pop(own), own.removeprefix("numbers")
        is_wide = arguments[own].dtype == FLOAT64
        source = OperandOrigin.FLOAT64_PAIR if is_wide else OperandOrigin.FLOAT32_PAIR
        for row, name in enumerate(numbers):
            offset = row * rows.stride // len(numbers)
            located[name + link] = rows._replace(source=source, offset=offset)
    return located | {"scale": _UNSCALED, "kept": located["statistics"]}


def register(
    plan: Plan | Region,
    operands: Mapping[str, Operand],
    constants: Mapping[str, Array],
    repeats: int,
) -> int:
    """Compiles the plan as a job, and returns the key by which the handler finds it.

    `constants` are the activations', by their operands' names. The handler runs the job `repeats`
    times, as `vmap` needs.
    """
    names, new = plan.operands, prepare(plan).as_job(thread_limit.threads)
    values = {name: array.tobytes() for name, array in constants.items()}
    key = _key(plan, operands, values, repeats)
    with _registering:
        if _jobs.get(key) == new:
            return key
        for code in new.code:
            code.keep_forever()
        operands = dict(operands)
        for name, content in values.items():
            operands[name] = Operand(OperandOrigin.WORD, _permanent_copy(content).ctypes.data)
        listed = [operands.get(name, Operand(OperandOrigin.WORD)) for name in names]
        bucket, table = key % xla.BUCKETS, _permanent_copy(new.table).ctypes.data
        entry = JobEntry(_buckets[bucket], key, table, new.scratch_bytes, repeats, len(listed))
        words = np.array([*entry, *(field for operand in listed for field in operand)], np.int64)
        _buckets[bucket] = _permanent_copy(words).ctypes.data
        _jobs[key] = new
    return key
