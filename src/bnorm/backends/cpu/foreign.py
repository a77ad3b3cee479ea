"""The jobs that XLA's compiled programs can run, through the handler of `runtime.xla`.

Nothing says when XLA has dropped a program, and its threads may be in one while the interpreter
exits. So a job's entry and its code stay for as long as the process does.
"""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from bnorm.backends.cpu import settings
from bnorm.backends.cpu.program import CpuProgram
from bnorm.backends.cpu.runtime import job, xla
from bnorm.backends.cpu.runtime.xla import Entry, Operand, Source
from bnorm.backends.cpu.vector import load_forever
from bnorm.core.dtypes import Array
from bnorm.core.plan import OPERANDS, Plan

_registering = threading.Lock()
# The newest job of each key, as its table, its constants and its program.
_jobs: dict[int, tuple[bytes, bytes, CpuProgram]] = {}


def _lasting(content: Any) -> Array:
    """A copy of a buffer, in memory that is never freed."""
    copy = np.frombuffer(content, np.uint8).copy()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(copy))
    return copy


_buckets = _lasting(np.zeros(xla.BUCKETS, np.int64)).view(np.int64)


@functools.cache
def handler() -> int:
    """Its address."""
    messages = {name: _lasting(text + b"\0").ctypes.data for name, text in xla.MESSAGES.items()}
    symbols = {"buckets": _buckets.ctypes.data, **messages, **job.SYMBOLS}
    return load_forever("xla", xla.build, symbols)["handle"]


def _key(plan: Plan, *others: object) -> int:
    """The same in every process, whatever its threads and its instruction set."""
    graph = plan.activation and plan.activation.graph
    described = plan.step, plan.mode, plan.layout, plan.dtypes, plan.options, graph, others
    return int.from_bytes(hashlib.sha256(repr(described).encode()).digest()[:8]) >> 1


def register(
    plan: Plan, operands: Mapping[str, Operand], constants: Array | None, repeats: int
) -> int:
    """Returns the key by which the handler finds the job. `constants` are the activation's."""
    values = b"" if constants is None else constants.tobytes()
    key, program = _key(plan, operands, values, repeats), CpuProgram(plan)
    _, table, scratch_bytes, _ = program.schedule(settings.threads)
    with _registering:
        if _jobs.get(key, ())[:2] == (table, values):
            return key
        for code in program.code:
            code.keep_forever()
        operands = {**operands, "constants": Operand(Source.WORD, _lasting(values).ctypes.data)}
        listed = [operands.get(name, Operand(Source.WORD)) for name in OPERANDS[plan.step]]
        bucket, address = key % xla.BUCKETS, _lasting(table).ctypes.data
        entry = Entry(_buckets[bucket], key, address, scratch_bytes, repeats, len(listed))
        words = np.array([*entry, *(field for operand in listed for field in operand)], np.int64)
        _buckets[bucket] = _lasting(words).ctypes.data
        _jobs[key] = table, values, program
    return key
