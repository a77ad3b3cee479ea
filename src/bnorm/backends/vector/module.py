"""Functions that are compiled together, and how their code is found again on disk."""

import gc
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from llvmlite import ir

from bnorm.backends.vector import disk_cache, jit
from bnorm.backends.vector.builder import Builder
from bnorm.backends.vector.memory import Pointer
from bnorm.backends.vector.target import Target
from bnorm.backends.vector.types import INT, llvm_type
from bnorm.backends.vector.value import Value

_MAX_SYMBOLS = 64


class Module:
    """A set of generated functions that are compiled together.

    The code holds no address, so that it serves any process. It reads outside addresses from a
    table of symbols, which is filled in when the code is loaded.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._ir = ir.Module()
        self._names: list[str] = []
        self._symbols: list[str] = []

    @contextmanager
    def function(self, name: str, arguments: int) -> Iterator[Builder]:
        """Define a C function whose arguments and result are all 64-bit integers or pointers."""
        word = llvm_type(INT)
        function = ir.Function(self._ir, ir.FunctionType(word, [word] * arguments), name)
        function.attributes.add("nounwind")
        self._names.append(name)
        b = Builder(function, self._target, self._address)
        yield b
        if not b.ir.block.is_terminated:
            b.leave()

    def _address(self, b: Builder, name: str) -> Value:
        word = llvm_type(INT)
        if name in self._names:
            return Value(b, b.ir.ptrtoint(self._ir.globals[name], word), INT)
        if not self._symbols:
            table = ir.GlobalVariable(self._ir, ir.ArrayType(word, _MAX_SYMBOLS), jit.SYMBOL_TABLE)
            table.initializer = ir.Constant(table.value_type, None)
        if name not in self._symbols:
            self._symbols.append(name)
        assert len(self._symbols) <= _MAX_SYMBOLS
        start = Value(b, b.ir.ptrtoint(self._ir.globals[jit.SYMBOL_TABLE], word), INT)
        return Pointer.at(start, INT)[self._symbols.index(name)]

    def assembly(self) -> str:
        return str(jit.translate(str(self._ir), self._target, "assembly"))

    def object_file(self) -> bytes:
        return bytes(jit.translate(str(self._ir), self._target, "object"))

    def binary(self) -> jit.Binary:
        return jit.Binary(self._names, self._symbols, self.object_file())

    def compile(self) -> jit.Code:
        return jit.load(self.binary(), {})


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pauses the garbage collector, which the IR's many short-lived objects would set off.

    In a process that has imported a framework, a full collection takes longer than a compile.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def load(
    description: str,
    target: Target,
    build: Callable[[Target], Module],
    symbols: Mapping[str, int] = {},
) -> jit.Code:
    """The code of `build(target)`, from the disk if an earlier process has left it there.

    `description` names all that `build` depends on, beyond the package's source. `symbols` has the
    addresses that the code needs, beyond those of CPython's API.
    """
    key = f"{description}\n{jit.describe(target)}"
    if (stored := disk_cache.read(key)) is None:
        with _without_collections():
            binary = build(target).binary()
        header = json.dumps([binary.functions, binary.symbols]).encode()
        disk_cache.write(key, header + b"\n" + binary.object_file)
    else:
        header, _, object_file = stored.partition(b"\n")
        functions, needed = json.loads(header)
        binary = jit.Binary(functions, needed, object_file)
    return jit.load(binary, symbols)


def load_forever(
    description: str, build: Callable[[Target], Module], symbols: Mapping[str, int] = {}
) -> dict[str, int]:
    """Loads code for the widest target, and returns its functions' addresses by name.

    The code is never freed, since threads may be in it even at exit.
    """
    code = load(description, jit.widest_target(), build, symbols)
    code.keep_forever()
    return code.addresses
