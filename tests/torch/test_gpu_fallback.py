"""Where Triton cannot build its kernels, standard operators serve, and the user learns why.

CPU tensors stand for a GPU's here, and the executor for the GPU.
"""

import re
import warnings

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import bnorm.torch as bt
from bnorm import backends
from bnorm.backends.triton import kernel, trial
from bnorm.torch.dispatch import devices
from bnorm.utilities.cache import CodeCache
from executor import ptx
from support import blocks, engines, gpu, recipes, regions, warm

pytestmark = pytest.mark.triton
in_the_executor = pytest.mark.on_triton("executor")


@pytest.fixture
def _cpu_is_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "_is_gpu", lambda device: True)
    monkeypatch.setattr(devices, "_triton_obstacles", {})
    monkeypatch.setattr(devices, "_later_failures", {})
    monkeypatch.setattr(devices, "_warned_of", set())
    monkeypatch.setattr(devices, "unserved", set())
    engines.forget_plans()
    yield
    engines.forget_plans()


def models():
    return blocks.pair(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()))


def assert_falls_back(cause):
    original, converted = models()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (6, 7):
            blocks.assert_same(original, converted, blocks.images(size=size))
    assert [cause in str(warning.message) for warning in caught] == [True], caught
    (entry,) = bt.report(converted)
    assert entry.status == "skipped"
    assert cause in entry.detail


def assert_raises_by_name(cause):
    layer = bt.BatchNorm1d(3, backend="triton")
    with pytest.raises(ValueError, match=f"backend is 'triton', but .*{cause}"):
        layer(torch.randn(5, 3, requires_grad=True)).sum().backward()
    return layer


@in_the_executor
@pytest.mark.parametrize(
    ("removal", "cause"),
    [
        ("os.environ['PATH'] = ''", "needs a C compiler"),
        ("sysconfig.get_paths = lambda *a, **k: {'include': '/nowhere'}", "Python's headers"),
    ],
    ids=["compiler", "headers"],
)
def test_a_slim_container(removal, cause, tmp_path):
    """Triton builds its own driver on first use, so that has to be left to bnorm's first call."""
    code = f"""
        import os, runpy, sys, sysconfig
        os.environ.pop("CC", None)
        from executor import device
        install, device.install = device.install, lambda capability: None
        tests = runpy.run_path({__file__!r})
        sys.modules["triton.runtime.driver"]._create_driver = lambda: install(90)
        tests["devices"]._is_gpu = lambda device: True
        {removal}
        tests["assert_falls_back"]({cause!r})
        print(tests["assert_raises_by_name"]({cause!r}).running_var.tolist())
    """
    assert warm.run("-c", code, TRITON_CACHE_DIR=str(tmp_path)) == "[1.0, 1.0, 1.0]"


@in_the_executor
@pytest.mark.usefixtures("_cpu_is_a_gpu")
class TestOnAGpu:
    def test_the_default_back_end_is_triton(self, recwarn):
        before, (original, converted) = gpu.EXECUTOR.launches, models()
        blocks.assert_same(original, converted, blocks.images())
        assert gpu.EXECUTOR.launches - before == 4
        assert [entry.detail for entry in bt.report(converted)] == ["relu; on triton"]
        assert not recwarn

    def test_an_old_one(self, monkeypatch):
        monkeypatch.setattr(gpu.EXECUTOR, "get_device_capability", lambda device: (7, 5))
        assert_falls_back("capability 8.0")
        assert_raises_by_name("capability 8.0")

    @pytest.mark.parametrize("direction", ["forward", "backward"])
    def test_one_kernel_that_does_not_build(self, direction, monkeypatch):
        def load(code, original=kernel.Code.load):
            if f"bnorm_{direction}" in code.text:
                raise OSError("No space left on device")
            return original(code)

        monkeypatch.setattr(kernel.Code, "load", load)
        assert_raises_by_name("No space left")
        assert_falls_back("OSError: No space left")

    def test_a_synchronized_norm_never_leaves_the_other_ranks(self):
        device, error = torch.device("cpu"), backends.Unavailable("No space left")
        with pytest.warns(UserWarning, match="No space left"):
            devices.give_up(device, "auto", 1, error)
        assert devices.backend_for(device, "auto") is None
        assert devices.backend_for(device, "auto", ranks=2) == "triton"
        with pytest.raises(backends.Unavailable):
            devices.give_up(device, "auto", 2, error)

    def test_running_out_of_memory_is_not_for_good(self, monkeypatch):
        def load(code):
            raise RuntimeError("Triton Error [CUDA]: out of memory")

        layer = bt.BatchNorm1d(3)
        with monkeypatch.context() as patch:
            patch.setattr(kernel.Code, "load", load)
            with pytest.raises(torch.OutOfMemoryError):
                layer(torch.randn(5, 3))
        assert bt.report(layer)[0].detail.endswith("; on triton")


def sabotage(monkeypatch, stage):
    """The stage's kernels add where they should multiply, as by a faulty compiler."""
    parse = ptx.parse

    def spoiled(text):
        if f".entry bnorm_{stage}" in text:
            text, changes = re.subn(r"\bmul(?=(\.rn)?\.f)", "add", text)
            assert changes
        return parse(text)

    monkeypatch.setattr(kernel, "_loaded", CodeCache())
    monkeypatch.setattr(ptx, "parse", spoiled)


@in_the_executor
@pytest.mark.usefixtures("_cpu_is_a_gpu")
class TestASabotagedKernel:
    @pytest.mark.parametrize(
        ("stage", "size", "result"),
        [
            ("forward_whole", 6, "y"),
            ("backward_whole", 6, "dx"),
            ("moments_reduce", 120, "y"),
            ("forward_finish", 120, "y"),
            ("backward_reduce", 120, "dx"),
        ],
    )
    def test_is_caught_and_leaves_no_trace(self, stage, size, result, monkeypatch):
        sabotage(monkeypatch, stage)
        original, converted = models()
        with pytest.warns(UserWarning, match=f"gave a wrong {result} in its first") as caught:
            blocks.assert_same(original, converted, blocks.images(size=size))
        assert len(caught) == 1
        before = gpu.EXECUTOR.launches
        blocks.assert_same(original, converted, blocks.images(size=size))
        assert gpu.EXECUTOR.launches == before
        assert "gave a wrong" in bt.report(converted)[0].detail

    def test_raises_each_time_if_triton_was_named(self, monkeypatch):
        sabotage(monkeypatch, "forward_whole")
        for _ in range(2):
            layer = assert_raises_by_name("gave a wrong y")
            torch.testing.assert_close(layer.state_dict(), nn.BatchNorm1d(3).state_dict())

    def test_is_caught_after_a_result_that_shows_nothing(self, monkeypatch):
        sabotage(monkeypatch, "backward_whole")
        layer, x = bt.BatchNorm1d(3), torch.randn(5, 3, requires_grad=True)
        layer(x).backward(torch.full_like(x, torch.inf))
        with pytest.warns(UserWarning, match="gave a wrong dx"):
            layer(x).backward(torch.randn_like(x))

    @pytest.mark.parametrize("stage", ["forward_whole", "backward_whole"])
    def test_is_caught_inside_the_operator(self, stage, monkeypatch):
        sabotage(monkeypatch, stage)
        original, converted = models()
        with pytest.warns(UserWarning, match="gave a wrong"), FlopCounterMode(display=False):
            blocks.assert_same(original, converted, blocks.images())

    def test_raises_in_a_compiled_graph_until_that_is_compiled_again(self, monkeypatch):
        sabotage(monkeypatch, "forward_whole")
        layer, x = bt.BatchNorm1d(3), torch.randn(5, 3)
        compiled = torch.compile(layer, backend="eager")
        with pytest.warns(UserWarning, match="wrong"), pytest.raises(ValueError, match="wrong y"):
            compiled(x)
        torch.compiler.reset()
        torch.testing.assert_close(compiled(x), nn.BatchNorm1d(3)(x))
        assert layer.num_batches_tracked == 1

    def test_only_the_first_result_is_checked(self, monkeypatch):
        monkeypatch.setattr(kernel, "_loaded", CodeCache())
        steps, run = [], trial.run
        monkeypatch.setattr(trial, "run", lambda p, *rest: steps.append(p.step) or run(p, *rest))
        layer = bt.BatchNorm1d(3)
        for rows in (5, 5, 7):
            layer(torch.randn(rows, 3)).sum().backward()
        assert steps == ["forward", "backward"]


@pytest.mark.on_triton("interpreter")
@pytest.mark.usefixtures("_cpu_is_a_gpu")
def test_the_interpreter_serves_only_those_who_name_triton():
    assert_falls_back("TRITON_INTERPRET=1")
    assert devices.backend_for(torch.device("cpu"), "triton") == "triton"


@pytest.mark.usefixtures("_cpu_is_a_gpu")
def test_without_triton(monkeypatch):
    monkeypatch.setattr(devices, "_HAS_TRITON", False)
    assert_falls_back("Triton is not installed")


@in_the_executor
@pytest.mark.usefixtures("_cpu_is_a_gpu")
@pytest.mark.in_turns
@pytest.mark.parametrize("memory_format", regions.FORMATS)
@recipes.each_tail
def test_a_recipe_runs_on_a_gpu_without_its_convolution(tail, memory_format, recwarn):
    models = [model.to(memory_format=memory_format) for model in regions.pair(tail(1))]
    x = regions.sample(6, recipes.WIDTH, 3, 4).contiguous(memory_format=memory_format)
    before = gpu.EXECUTOR.launches
    assert regions.check(*models, x) == [recipes.TAILS[tail]]
    assert gpu.EXECUTOR.launches > before
    assert not recwarn
