"""What the CPU back end asks of the operating system."""

import ctypes
import os
import sys
from typing import Any


def usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def python_api(name: str) -> int:
    """The address of a function of CPython's C API."""
    return _address(ctypes.pythonapi[name])


def yield_function() -> int:
    """The address of a function that offers the core to another thread."""
    if sys.platform == "win32":
        return _address(ctypes.windll.kernel32.SwitchToThread)
    return _address(ctypes.CDLL(None).sched_yield)
