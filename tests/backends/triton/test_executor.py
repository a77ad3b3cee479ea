"""A sample of the tests runs on compiled PTX, and the executor notices what it is there for."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import bnorm.torch as bt
from bnorm.backends.triton import driver, kernel, source, trial
from bnorm.utilities.cache import CodeCache
from executor import instructions, ptx
from support import engines, gpu, promise
from support.tensors import BFLOAT16, channels_last

in_the_executor = pytest.mark.on_triton("executor")

SAMPLE = [
    "tests/backends/triton",
    "tests/torch/test_gpu_fallback.py",
    "tests/torch/test_gpu.py::test_a_new_thread_has_no_context_yet",
    "tests/torch/test_gpu.py::test_a_resnet_trains_on_photographs",
]


@pytest.mark.on_triton("interpreter")
def test_a_sample_in_the_executor(pytestconfig):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "triton"]
    if not pytestconfig.getoption("--every-case"):
        # The network trains with its channels last, and most other tests here are planar.
        command += ["-k", "not (resnet and contiguous_format)"]
    done = subprocess.run(
        [*command, *SAMPLE],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"BNORM_TESTS_EXECUTOR": "90"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^\d\d passed(, \d+ deselected)? in", done.stdout, re.M), done.stdout


@pytest.fixture
def _fresh_kernels(monkeypatch):
    monkeypatch.setattr(kernel, "_loaded", CodeCache())
    with engines.forced(engines.TRITON[0]):
        yield


def step(rng, shape, arrange=np.asarray, dtype=np.float32, **options):
    x = arrange((100 + rng.normal(size=shape)).astype(dtype))
    promise.check(x, *promise.operands(rng, x), training=True, **options)


@in_the_executor
@pytest.mark.triton
@pytest.mark.usefixtures("_fresh_kernels")
@pytest.mark.parametrize(
    ("shape", "arrange", "dtype", "activation", "launches"),
    [
        ((32, 3, 35, 35), np.asarray, np.float32, None, 6),
        ((16, 24, 15, 15), channels_last, BFLOAT16, "relu", 6),
        ((5, 3, 7, 7), np.asarray, np.float16, "silu", 2),
        ((100, 20), np.asarray, np.float64, "gelu", 2),
    ],
)
def test_each_way_to_run_a_pass(rng, shape, arrange, dtype, activation, launches):
    before = gpu.EXECUTOR.launches
    step(rng, shape, arrange, dtype, activation=activation)
    assert gpu.EXECUTOR.launches - before == launches


@in_the_executor
@pytest.mark.triton
@pytest.mark.usefixtures("_fresh_kernels")
@pytest.mark.parametrize("shape", [(32, 3, 35, 35), (5, 3, 7, 7)])
def test_a_second_attempt_keeps_its_own_pivot(rng, shape):
    """The first sample holds the outlier. Only the compiler, not the interpreter, can lose it."""
    x = rng.normal(size=shape).astype(np.float32)
    x[0, :, 0, :4] = 1e6
    x[1:, 0] += 1e4
    promise.check(x, *promise.operands(rng, x), training=True)


@in_the_executor
@pytest.mark.triton
@pytest.mark.usefixtures("_fresh_kernels")
class TestPlantedFaults:
    @pytest.fixture(autouse=True)
    def _untried(self, monkeypatch):
        monkeypatch.setattr(trial, "run", lambda plan, layout, launch, operands: launch(*operands))

    def test_without_the_compilers_barriers(self, rng, monkeypatch):
        parse = ptx.parse
        monkeypatch.setattr(ptx, "parse", lambda text: parse(re.sub(r"bar\.sync.*;", "", text)))
        with pytest.raises(AssertionError, match="times its bound"):
            step(rng, (8, 2, 32, 32))

    def test_without_the_barrier_before_the_running_statistics_change(self, rng, monkeypatch):
        monkeypatch.setattr(source.Source, "barrier", lambda self: None)
        with pytest.raises(AssertionError, match="times its bound"):
            step(rng, (8, 2, 32, 32), online=True)

    def test_a_wrong_alignment_hint(self, monkeypatch):
        use = driver.Use
        monkeypatch.setattr(driver, "Use", lambda slot, kind, alignment: use(slot, kind, 0))
        x = torch.randn(1 + 8 * 2 * 64)[1:].view(8, 2, 64)
        with pytest.raises(RuntimeError, match=r"misaligned \d+-byte access.*ld\.global\.v"):
            bt.batch_norm(x, None, None, training=True, backend="triton")

    def test_a_load_without_its_mask(self, rng, monkeypatch):
        load = source.Pointer.load
        monkeypatch.setattr(source.Pointer, "load", lambda p, at, mask: load(p, at, mask | ~mask))
        with pytest.raises(RuntimeError, match="outside the kernel's tensors"):
            step(rng, (3, 2, 20))


@pytest.mark.parametrize(
    "opcode", ["atom.global.add.f32", "add.rz.f32", "ld.local.b32", "call.uni"]
)
def test_an_unknown_instruction_or_modifier_is_refused(opcode):
    with pytest.raises(ptx.UnknownInstruction, match=opcode):
        instructions.translate(opcode, (1, 1, 1))


def test_an_unknown_register_is_refused():
    with pytest.raises(ptx.UnknownInstruction, match="%clock"):
        ptx.parse(".entry k() .reqntid 32 { mov.u32 %r1, %clock; ret; $L__func_end0: }")
