"""A thin typed layer over LLVM: vectors with operators, loops as `with` blocks, masked tails."""

from bnorm.backends.vector.builder import Builder, Variable
from bnorm.backends.vector.memory import Bits, Lanes, Pointer
from bnorm.backends.vector.module import Module, load, load_forever
from bnorm.backends.vector.types import INT, INT32, WORD
from bnorm.backends.vector.value import Value
from bnorm.utilities.system import CACHE_LINE

__all__ = [
    "CACHE_LINE",
    "INT",
    "INT32",
    "WORD",
    "Bits",
    "Builder",
    "Lanes",
    "Module",
    "Pointer",
    "Value",
    "Variable",
    "load",
    "load_forever",
]
