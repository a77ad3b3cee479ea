"""Kernels compile for every target, into vector code that needs nothing from outside."""

import io
import re
from dataclasses import replace

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import bnorm
from bnorm.backends.cpu import kernels, runtime
from bnorm.backends.cpu.runtime import pool
from bnorm.backends.vector import Module, jit
from bnorm.backends.vector.target import TARGETS
from bnorm.backends.vector.types import llvm_type
from bnorm.core.dtypes import FLOAT32
from support import engines
from support.engines import kernels_of
from support.primitives import every_primitive
from support.tensors import DTYPES

VECTOR_MULTIPLY = {
    "avx512": r"vmulp[sd]\t.*%zmm",
    "avx2": r"vmulp[sd]\t.*%ymm",
    "sse4": r"\tmulp[sd]\t",
    "sse2": r"\tmulp[sd]\t",
    "neon": r"fmul\tv\d+\.(4s|2d)",
}
every_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def external_symbols(module):
    """The JIT links nothing in, so code that needs any cannot be loaded."""
    table = ELFFile(io.BytesIO(module.object_file())).get_section_by_name(".symtab")
    return {s.name for s in table.iter_symbols() if s.name and s["st_shndx"] == "SHN_UNDEF"}


@every_target
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.in_turns(4)
def test_kernels(target, dtype):
    def calls():
        for shape, activation in (((2, 3, 300), every_primitive), ((50, 3), "relu")):
            x, mask = np.ones(shape, dtype), np.ones((shape[0], 1, *shape[2:]), bool)
            parameters = np.ones((4, 3), dtype)
            options = {
                "activation": activation,
                "mask": mask,
                "residual": x,
                "skip_nonfinite": True,
            }
            bnorm.backward(x, bnorm.forward(x, *parameters, training=True, **options)[1])

    used = kernels_of(calls)
    assert len(used) == 10
    for kernel in used:
        module = kernel.build(target)
        assert external_symbols(module) == set()
        if kernel.stage is kernels.forward.apply:
            assert re.search(VECTOR_MULTIPLY[target.name], module.assembly())


@every_target
def test_runtime(target):
    assert external_symbols(runtime.build(target)) == set()
    assert external_symbols(pool.build(target)) == set()


@every_target
def test_the_check_sees_a_library_call(target):
    module = Module(target)
    with module.function("calls_exp", 1) as b:
        value = b.arguments[0].to(FLOAT32)
        value.ir = b.intrinsic("llvm.exp.f32", llvm_type(FLOAT32), value.ir)
        b.leave((value > 1).to(b.arguments[0].dtype))
    assert external_symbols(module) == {"expf"}


def test_sizes_and_constants_never_enter_the_code():
    def calls(sizes):
        for n in sizes:
            x = np.ones((n, n + 3), np.float32)
            _, saved = bnorm.forward(x, training=True, eps=1 / n, activation=lambda v, n=n: v * n)
            bnorm.backward(x, saved)

    assert kernels_of(lambda: calls([2])) == kernels_of(lambda: calls(range(3, 400, 7)))


def test_targets_of_one_name_share_no_code():
    kernel, *_ = kernels_of(lambda: bnorm.normalize(np.ones((2, 2)), [0, 0], [1, 1]))
    target = jit.widest_target()
    assert kernel.compile(target) is kernel.compile(replace(target))
    assert kernel.compile(target) is not kernel.compile(replace(target, features=frozenset()))


def test_an_instruction_set_that_the_machine_lacks_is_refused():
    with (
        engines.forced(engines.Engine("mmx")),
        pytest.raises(ValueError, match="BNORM_ISA is 'mmx'"),
    ):
        bnorm.moments(np.ones((2, 2)))
