"""From LLVM IR to machine code. This is the only file that uses `llvmlite.binding`."""

import functools
import itertools
import threading
import weakref
from dataclasses import replace
from typing import Any, Literal

import llvmlite.binding as llvm

from bnorm.backends.cpu.vector.target import TARGETS, Target
from bnorm.core import system

# Every call into LLVM holds this lock, and so does `fork`: a child never inherits one half done.
_lock = threading.RLock()
system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

# Code can lose its last reference in any thread at any time, so it is freed by the next compile.
_unreferenced: list[Any] = []
_libraries = itertools.count()


class Code:
    """Machine code that stays mapped for as long as this object lives."""

    def __init__(self, library: Any, functions: list[str]) -> None:
        self._library = library
        self.addresses: dict[str, int] = {name: library[name] for name in functions}
        weakref.finalize(self, _unreferenced.append, library).atexit = False

    def keep_forever(self) -> None:
        """For code that threads may still be inside while the interpreter shuts down."""
        self._library.detach()


@functools.cache
def host_targets() -> dict[str, Target]:
    """The targets that this machine can run, widest first."""
    with _lock:
        triple = llvm.get_process_triple()
        is_x86 = triple.startswith("x86_64")
        features = {f for f, has in llvm.get_host_cpu_features().items() if has} if is_x86 else ()
    if not is_x86 and not triple.startswith(("aarch64", "arm64")):
        raise RuntimeError(f"bnorm has no kernels for {triple}; backend='reference' runs anywhere")
    return {
        name: replace(target, triple=triple)
        for name, target in TARGETS.items()
        if target.is_x86 == is_x86 and target.features.issubset(features)
    }


def widest_target() -> Target:
    return next(iter(host_targets().values()))


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The older linker may put code and its constants any distance apart. For "jitdefault",
    # llvmlite also gives it ELF on Windows, whose own format has only short relocations.
    reloc, model = ("pic", "small") if system.HAS_JIT_LINK else ("default", "jitdefault")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, opt=2, reloc=reloc, codemodel=model
    )


@functools.cache
def _linker() -> Any:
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
    """For any target, whether or not this machine can run it."""
    with _lock, llvm.create_context() as context, _optimized(ir, target, context) as module:
        return getattr(_machine(target), f"emit_{form}")(module)


def load(object_file: bytes, functions: list[str]) -> Code:
    """Nothing else is linked in, so code that calls a library function fails here."""
    with _lock:
        while _unreferenced:
            _unreferenced.pop().close()
        builder = llvm.JITLibraryBuilder().add_object_img(object_file)
        for name in functions:
            builder.export_symbol(name)
        return Code(builder.link(_linker(), f"bnorm{next(_libraries)}"), functions)
