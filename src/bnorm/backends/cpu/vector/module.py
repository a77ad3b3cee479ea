"""Functions that are compiled together."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from bnorm.backends.cpu.vector import jit
from bnorm.backends.cpu.vector.builder import Builder
from bnorm.backends.cpu.vector.target import Target
from bnorm.backends.cpu.vector.types import INT, llvm_type
from bnorm.backends.cpu.vector.value import Value


class Module:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._ir = ir.Module()
        self._names: list[str] = []

    @contextmanager
    def function(self, name: str, arguments: int) -> Iterator[Builder]:
        """Define a C function whose arguments and result are all 64-bit integers or pointers."""
        word = llvm_type(INT)
        function = ir.Function(self._ir, ir.FunctionType(word, [word] * arguments), name)
        function.attributes.add("nounwind")
        self._names.append(name)
        b = Builder(function, self._target)
        yield b
        if not b.ir.block.is_terminated:
            b.leave()

    def address(self, b: Builder, name: str) -> Value:
        """Of a function defined earlier, for use in `b`."""
        return Value(b, b.ir.ptrtoint(self._ir.globals[name], llvm_type(INT)), INT)

    def compile(self) -> jit.Code:
        return jit.load(self.object_file(), self._names)

    def compile_forever(self) -> dict[str, int]:
        """The addresses of code that is never freed, since threads may be in it even at exit."""
        code = self.compile()
        code.keep_forever()
        return code.addresses

    def assembly(self) -> str:
        return str(jit.translate(str(self._ir), self._target, "assembly"))

    def object_file(self) -> bytes:
        return bytes(jit.translate(str(self._ir), self._target, "object"))
