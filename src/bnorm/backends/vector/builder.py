"""The body of one function: constants, variables, control flow and calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

from bnorm.backends.vector.memory import Lanes, Pointer
from bnorm.backends.vector.target import Target
from bnorm.backends.vector.types import INT, INT32, POINTER, llvm_type
from bnorm.backends.vector.value import Value
from bnorm.core.dtypes import DType

# These control words for x86 and Arm round to nearest, keep subnormals and trap on nothing.
_DEFAULT_MXCSR = 0x1F80
_DEFAULT_FPCR = 0


def _tail_start(start: Value, stop: Value, lanes: int) -> Value:
    return start + (stop - start & -lanes)


class Variable:
    """A value that changes across iterations or branches. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self._like = initial
        with initial.b.at_entry():
            self._slot = initial.b.ir.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        like = self._like
        return Value(like.b, like.b.ir.load(self._slot, typ=like.ir.type), like.dtype, like.lanes)

    @value.setter
    def value(self, value: Value) -> None:
        like = self._like
        like.b.ir.store(like.b.value(value, like.dtype, like.lanes).ir, self._slot)


class Builder:
    def __init__(
        self, function: Any, target: Target, find: Callable[["Builder", str], Value]
    ) -> None:
        self.target, self._find = target, find
        self._entry = function.append_basic_block()
        self.ir = ir.IRBuilder(self._entry)
        body = function.append_basic_block()
        self.ir.branch(body)
        self.ir.position_at_end(body)
        self.arguments = [Value(self, argument, INT) for argument in function.args]

    def value(self, value: Value | float, dtype: DType = INT, lanes: int = 1) -> Value:
        """A number as a constant, or a value as it is, in `lanes` lanes."""
        if isinstance(value, Value):
            assert value.dtype == dtype, f"{value.dtype} where {dtype} was expected"
            return value.repeated(lanes)
        number = float(value) if dtype.kind == "f" else int(value)
        return Value(self, llvm_type(dtype)(number), dtype).repeated(lanes)

    def variable(self, initial: Value | int) -> Variable:
        return Variable(initial if isinstance(initial, Value) else self.value(initial))

    def stack(self, words: int) -> Pointer:
        with self.at_entry():
            slot = self.ir.alloca(llvm_type(INT), words)
            return Pointer.at(Value(self, self.ir.ptrtoint(slot, llvm_type(INT)), INT), INT)

    def static(self, words: int) -> Pointer:
        """Memory that starts as zeros, and that every call of the function shares."""
        module, kind = self.ir.module, ir.ArrayType(llvm_type(INT), words)
        memory = ir.GlobalVariable(module, kind, module.get_unique_name("static"))
        memory.initializer, memory.linkage = ir.Constant(kind, None), "internal"
        return Pointer.at(Value(self, self.ir.ptrtoint(memory, llvm_type(INT)), INT), INT)

    def at_entry(self) -> AbstractContextManager[None]:
        """Code in this block runs once, before everything else."""
        return self.ir.goto_block(self._entry)  # type: ignore[no-any-return]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.ir.if_then(condition.ir):
            yield

    def either(self, condition: Value) -> Iterator[bool]:
        """Yields True for the code of one side, then False for the other's."""
        with self.ir.if_else(condition.ir) as (then, otherwise):
            with then:
                yield True
            with otherwise:
                yield False

    def cases(self, value: Value, choices: Sequence[int]) -> Iterator[int]:
        """Yields each choice for the code that runs if `value` equals it. The last is the else."""
        first, *others = choices
        for is_first in self.either(value == first) if others else [True]:
            yield from [first] if is_first else self.cases(value, others)

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition().ir, body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(after)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.loop_while(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def positions(self, lanes: int) -> Value:
        """The vector 0, 1, 2, ..., in which each lane holds its own index."""
        return Value(self, llvm_type(INT32, lanes)([*range(lanes)]), INT32, lanes)

    def partial(self, start: Value, stop: Value, lanes: int) -> Lanes:
        """The vector at `start`, with the lanes from `stop` on masked. Needs `start <= stop`."""
        present = (stop - start).min(lanes)
        valid = self.positions(lanes) < present.to(INT32)
        return Lanes(start, lanes, valid, present, start + lanes <= stop)

    @contextmanager
    def whole_vectors(self, start: Value, stop: Value, lanes: int) -> Iterator[Lanes]:
        with self.loop(start, _tail_start(start, stop, lanes), lanes) as first:
            yield Lanes(first, lanes)

    @contextmanager
    def tail(self, start: Value, stop: Value, lanes: int) -> Iterator[Lanes]:
        """The masked vector that `whole_vectors` leaves, if it leaves one."""
        first = _tail_start(start, stop, lanes)
        with self.when(first < stop):
            yield self.partial(first, stop, lanes)._replace(is_full=False)

    @contextmanager
    def masked_vectors(self, count: Value, lanes: int) -> Iterator[Lanes]:
        """Loops over `count` elements, with a mask on every vector. That takes half the code of
        `whole_vectors` and `tail`, and suits loops that are not hot."""
        with self.loop(0, count, lanes) as start:
            yield self.partial(start, count, lanes)

    def symbol(self, name: str) -> Value:
        """The address of an earlier function of the module, or of something outside it."""
        return self._find(self, name)

    def call(self, callee: Value | str, *arguments: Value | int, returns: DType = INT) -> Value:
        """Call a C function, by its address or its symbol. Pointers are passed as integers."""
        address = self.symbol(callee) if isinstance(callee, str) else callee
        values = [(a if isinstance(a, Value) else self.value(a)).ir for a in arguments]
        signature = ir.FunctionType(llvm_type(returns), [value.type for value in values])
        function = self.ir.inttoptr(address.ir, signature.as_pointer())
        return Value(self, self.ir.call(function, values), returns)

    def intrinsic(self, name: str, returns: Any, *arguments: Any) -> Any:
        module = self.ir.module
        kinds = [POINTER if isinstance(a.type, ir.PointerType) else a.type for a in arguments]
        declared = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(returns, kinds), name
        )
        return self.ir.call(declared, arguments)

    def leave(self, result: Value | int = 0) -> None:
        self.ir.ret(self.value(result).ir)

    def pause(self) -> None:
        """Tells the processor that this is one turn of a spin loop."""
        if self.target.is_x86:
            self.intrinsic("llvm.x86.sse2.pause", ir.VoidType())
        else:
            self.intrinsic("llvm.aarch64.isb", ir.VoidType(), llvm_type(INT32)(15))

    def finish_streaming(self) -> None:
        """Order streamed stores before all later ones, which x86 otherwise does not."""
        if self.target.is_x86:
            self.intrinsic("llvm.x86.sse.sfence", ir.VoidType())

    @contextmanager
    def default_float_mode(self) -> Iterator[None]:
        """Compute as IEEE 754 says, then give the thread its own mode and flags back."""
        if self.target.is_x86:
            theirs, ours = self.stack(1), self.stack(1)
            ours[0] = _DEFAULT_MXCSR
            self.intrinsic("llvm.x86.sse.stmxcsr", ir.VoidType(), theirs.ir)
            self.intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), ours.ir)
            yield
            self.intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), theirs.ir)
        else:
            mode = self.intrinsic("llvm.aarch64.get.fpcr", llvm_type(INT))
            self.intrinsic("llvm.aarch64.set.fpcr", ir.VoidType(), llvm_type(INT)(_DEFAULT_FPCR))
            yield
            self.intrinsic("llvm.aarch64.set.fpcr", ir.VoidType(), mode)
