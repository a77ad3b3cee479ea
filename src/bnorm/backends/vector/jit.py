"""From LLVM IR to machine code. This is the only file that uses `llvmlite.binding`."""

import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeVar

import llvmlite
import llvmlite.binding as llvm

from bnorm.backends.vector.target import TARGETS, Target
from bnorm.utilities import system

T = TypeVar("T")

SYMBOL_TABLE = "symbols"

# Every call into LLVM holds this lock, and so does `fork`: a child never inherits one half done.
_lock = threading.RLock()
system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

# Code can lose its last reference in any thread at any time, so it is freed by the next compile.
_unreferenced: list[Any] = []
_libraries = itertools.count()


def _uninterrupted(work: Callable[[], T]) -> T:
    """Runs `work`, which calls LLVM, on a thread of its own, where no signal handler runs.

    An exception such as Ctrl-C's between two of llvmlite's calls leaves its objects to be freed in
    the wrong order, or twice. This way only the caller is interrupted, and the work finishes.
    """
    results: list[T] = []
    errors: list[BaseException] = []
    finished = threading.Lock()

    def run() -> None:
        try:
            with _lock:
                results.append(work())
        except BaseException as error:
            errors.append(error)
        finally:
            finished.release()

    finished.acquire()
    thread = threading.Thread(target=run, name="bnorm compiler", daemon=False)
    try:
        thread.start()
    except RuntimeError:  # The interpreter is shutting down, or the system has no thread left.
        run()
    else:
        finished.acquire()
        thread.join()
    if errors:
        raise errors.pop()
    return results[0]


class Binary(NamedTuple):
    functions: list[str]
    symbols: list[str]
    """The names of the outside addresses that the code reads from its `SYMBOL_TABLE`, in order."""
    object_file: bytes


class Code:
    """Machine code that stays mapped for as long as this object lives."""

    def __init__(self, library: Any, functions: list[str]) -> None:
        self._library = library
        self.addresses: dict[str, int] = {name: library[name] for name in functions}
        weakref.finalize(self, _unreferenced.append, library).atexit = False

    def keep_forever(self) -> None:
        """Never unmaps the code, because threads may be inside it while the interpreter exits."""
        self._library.detach()


@functools.cache
def host_features() -> frozenset[str]:
    """The extensions of an x86 processor, by LLVM's names."""
    return frozenset(
        name for name, has in _uninterrupted(llvm.get_host_cpu_features).items() if has
    )


@functools.cache
def host_targets() -> dict[str, Target]:
    """The targets that this machine can run, widest first."""
    triple = _uninterrupted(llvm.get_process_triple)
    is_x86 = triple.startswith("x86_64")
    features = host_features() if is_x86 else frozenset()
    if not is_x86 and not triple.startswith(("aarch64", "arm64")):
        raise RuntimeError(f"bnorm has no kernels for {triple}; backend='reference' runs anywhere")
    return {
        name: replace(target, triple=triple)
        for name, target in TARGETS.items()
        if target.is_x86 == is_x86 and target.features.issubset(features)
    }


def widest_target() -> Target:
    return next(iter(host_targets().values()))


def describe(target: Target) -> str:
    """A cache key with everything beside the IR that decides what machine code is made."""
    compiler = llvmlite.__version__, llvm.llvm_version_info, system.HAS_JIT_LINK
    return repr((target.triple, target.cpu, sorted(target.features), *compiler))


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The older linker may put code and its constants any distance apart. For "jitdefault",
    # llvmlite also gives it ELF on Windows, whose own format has only short relocations.
    reloc, model = ("pic", "small") if system.HAS_JIT_LINK else ("default", "jitdefault")
    # Level 2 takes a third longer to compile, and its code is no faster.
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, opt=1, reloc=reloc, codemodel=model
    )


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    linker = llvm.create_lljit_compiler(use_jit_link=system.HAS_JIT_LINK)
    # Freeing it at exit would unmap code that workers are still in.
    linker.close = lambda: None
    return linker


def _optimized(ir: str, target: Target, context: Any) -> Any:
    machine = _machine(target)
    module = llvm.parse_assembly(ir, context)
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # The code is already vectors and loops as they should run. It only needs its variables put in
    # registers and its repeated and unused expressions dropped.
    with (
        llvm.create_pipeline_tuning_options(speed_level=1) as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_aggressive_dce_pass()
        passes.run(module, builder)
    return module


def translate(ir: str, target: Target, form: Literal["assembly", "object"]) -> Any:
    """Compiles IR to assembly or an object file, even for a target that this machine can't run."""

    def work() -> Any:
        with llvm.create_context() as context, _optimized(ir, target, context) as module:
            return getattr(_machine(target), f"emit_{form}")(module)

    return _uninterrupted(work)


def load(binary: Binary, symbols: Mapping[str, int]) -> Code:
    """Maps a binary into this process, and fills its table from `symbols` or CPython's API.

    Nothing else is linked in, so code that calls a library function fails here.
    """

    def work() -> Code:
        while _unreferenced:
            _unreferenced.pop().close()
        builder = llvm.JITLibraryBuilder().add_object_img(binary.object_file)
        exported = binary.functions + [SYMBOL_TABLE] * bool(binary.symbols)
        for name in exported:
            builder.export_symbol(name)
        return Code(builder.link(_linker(), f"bnorm{next(_libraries)}"), exported)

    code = _uninterrupted(work)
    if binary.symbols:
        table = (ctypes.c_uint64 * len(binary.symbols)).from_address(code.addresses[SYMBOL_TABLE])
        table[:] = [symbols.get(name) or system.python_api(name) for name in binary.symbols]
    return code
