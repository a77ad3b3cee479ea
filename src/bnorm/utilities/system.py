"""All that differs between operating systems. What one lacks has a fallback that is only slower."""

import ctypes
import functools
import math
import mmap
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

CACHE_LINE = 64
# The smallest page of any system, and the period at which a core confuses addresses.
PAGE = 4096

# With this environment variable set, the frameworks' front ends run on their own operators alone.
DISABLING_VARIABLE = "BNORM_DISABLE"
IS_DISABLED = os.environ.get(DISABLING_VARIABLE, "").lower() not in ("", "0", "false", "no", "off")

# Windows has no JITLink in llvmlite, and takes its older linker.
HAS_JIT_LINK = sys.platform != "win32"
CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
LOOPBACK_INTERFACE = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
# On Windows, a file that is made in a private folder stays private wherever it moves.
DRAFT_FOLDER_MODE = 0o777 if sys.platform == "win32" else 0o700


def error(code: int) -> OSError:
    """The exception for one of the operating system's own error codes."""
    if sys.platform == "win32":
        return ctypes.WinError(code)
    return OSError(code, os.strerror(code))


def at_fork(**hooks: Callable[[], object]) -> None:
    """Calls `os.register_at_fork`, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def is_own_file(status: os.stat_result) -> bool:
    """Whether this user owns the file. It is always true where files have no owners."""
    return not hasattr(os, "geteuid") or status.st_uid == os.geteuid()


def offer_core() -> None:
    """Lets another thread run on this core."""
    if hasattr(os, "sched_yield"):
        os.sched_yield()
    else:
        time.sleep(0)


def _text(file: Path) -> str:
    """A file of the kernel's, which is empty on a system that lacks it."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def processor() -> str:
    lines = _text(Path("/proc/cpuinfo")).splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quota of this process's control group and of each above it, rounded up to cores.

    A container may see its own group at the top, and none of the folders that lead to it.
    """
    top = root / "sys/fs/cgroup"
    for entry in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = entry.partition(":")[2].partition(":/")
        for group in (Path(path), *Path(path).parents):
            if "cpu" in controllers.split(","):  # Version 1 has a tree for each controller.
                folder = top / "cpu" / group
                limit = _text(folder / "cpu.cfs_quota_us") + _text(folder / "cpu.cfs_period_us")
            else:
                limit = "" if controllers else _text(top / group / "cpu.max")
            match limit.split():
                case [quota, period] if quota.isdecimal():  # No quota is "max" or -1.
                    yield math.ceil(int(quota) / int(period))


def usable_cpus() -> int:
    """The least of Python's count of CPUs, the affinity mask's, and the quotas."""
    affinity = [len(os.sched_getaffinity(0))] if hasattr(os, "sched_getaffinity") else []
    return min([os.cpu_count() or 1, *affinity, *cpu_quotas()])


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def python_api(name: str) -> int:
    """The address of a function or object of CPython's C API."""
    return _address(ctypes.pythonapi[name])


def yield_function() -> int:
    """The address of the system's function that does `offer_core`, for compiled code to call."""
    if sys.platform == "win32":
        return _address(ctypes.windll.kernel32.SwitchToThread)
    return _address(ctypes.CDLL(None).sched_yield)


def library_name(stem: str) -> str:
    return {"win32": f"{stem}.dll", "darwin": f"lib{stem}.dylib"}.get(sys.platform, f"lib{stem}.so")


def symbol(library: str | None, name: str) -> int:
    """The address of a function in a shared library that is already loaded, or else 0.

    All systems but Windows also search the libraries that it links to, and take None for the
    process's global symbols.
    """
    try:
        return _address(ctypes.CDLL(library, getattr(os, "RTLD_NOLOAD", 0))[name])
    except (OSError, AttributeError):
        return 0


@functools.cache
def openmp_spins() -> bool:
    """Whether OpenMP's idle threads spin for a while, rather than sleep at once.

    Intel's and LLVM's runtimes are asked if they can be found. Otherwise the defaults decide: the
    threads sleep on macOS, and those of GNU's runtime spin unless they are told not to.
    """
    runtime = "libiomp5md.dll" if sys.platform == "win32" else None
    if spin_time := symbol(runtime, "kmp_get_blocktime"):
        return bool(ctypes.CFUNCTYPE(ctypes.c_int)(spin_time)())
    return sys.platform != "darwin" and os.environ.get("OMP_WAIT_POLICY", "").lower() != "passive"


def is_loaded(library: str) -> bool:
    try:
        ctypes.CDLL(library, os.RTLD_NOLOAD)
    except (OSError, AttributeError):
        return False
    return True


@functools.cache
def c_function(name: str, arguments: int) -> Any:
    """A function of the C library that takes and returns words. It keeps the interpreter's lock."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_size_t, *[ctypes.c_ssize_t] * arguments)
    return signature((name, ctypes.CDLL(None)))


def advise_huge_pages(address: int, size: int) -> None:
    """Asks for huge pages, so that fresh memory faults once in 2 MB rather than once in 4 KB.

    The system is free to ignore the advice.
    """
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        whole = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        c_function("madvise", 3)(address + skipped, whole, mmap.MADV_HUGEPAGE)
