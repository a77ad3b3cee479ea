"""The CPU back end: vector code generated with llvmlite, run as tiles on several threads."""

from bnorm.backends.cpu.program import CpuProgram as prepare
from bnorm.backends.cpu.settings import get_num_threads, set_num_threads

__all__ = ["get_num_threads", "prepare", "set_num_threads"]
