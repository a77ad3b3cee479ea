"""From LLVM IR to machine code. This is the only file that uses `llvmlite.binding`."""

import functools
import os
import threading
from dataclasses import replace
from typing import Any, Literal

import llvmlite.binding as llvm

from bnorm.backends.cpu.vector.target import TARGETS, Target

# Every call into LLVM holds this lock, and so does `fork`: a child never inherits one half done.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )

# Code can lose its last reference in any thread at any time, so it is freed by the next compile.
_unreferenced: list[tuple[Any, Any]] = []


class Code:
    """Machine code that stays mapped for as long as this object lives."""

    def __init__(self, engine: Any, context: Any, addresses: dict[str, int]) -> None:
        self._engine = engine
        self._context = context
        self.addresses = addresses

    def keep_forever(self) -> None:
        """For code that threads may still be inside while the interpreter shuts down."""
        self._engine.detach()
        self._context.detach()

    def __del__(self, unreferenced: list[tuple[Any, Any]] = _unreferenced) -> None:
        unreferenced.append((self._engine, self._context))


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


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _optimized(ir: str, target: Target, context: Any) -> tuple[Any, Any]:
    _initialize()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, opt=2, jit=True
    )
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
    return module, machine


def compile_ir(ir: str, target: Target, functions: list[str]) -> Code:
    with _lock:
        while _unreferenced:
            for resource in _unreferenced.pop():
                resource.close()
        context = llvm.create_context()
        engine = llvm.create_mcjit_compiler(*_optimized(ir, target, context))
        engine.finalize_object()
        return Code(engine, context, {f: engine.get_function_address(f) for f in functions})


def cross_compile(ir: str, target: Target, form: Literal["assembly", "object"]) -> Any:
    """For any target, whether or not this machine can run it."""
    with _lock, llvm.create_context() as context:
        module, machine = _optimized(ir, target, context)
        with module, machine:
            return getattr(machine, f"emit_{form}")(module)
