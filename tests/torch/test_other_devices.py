"""Devices without kernels or without float64, and a host that must not wait for its device.

CPU tensors stand in for the devices' own.
"""

import copy
import functools
import sys
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import bnorm.torch as bt
from bnorm import backends
from bnorm.torch.dispatch import devices, eager, facts
from bnorm.torch.tools import folding_weights
from support import blocks, engines, gpu

pytestmark = pytest.mark.usefixtures("_one_thread")

MPS = torch.device("mps", 0)


@pytest.fixture(autouse=True)
def _untried(monkeypatch):
    for name in ("_triton_obstacles", "_later_failures", "_warned_of", "unserved"):
        monkeypatch.setattr(devices, name, type(getattr(devices, name))())


@pytest.fixture
def _without_triton(monkeypatch):
    monkeypatch.setattr(devices, "_is_gpu", lambda device: True)
    monkeypatch.setattr(devices, "_HAS_TRITON", False)
    engines.forget_plans()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "bnorm runs PyTorch's own")
        yield


def on_mps(t):
    if t.dtype == torch.float64:
        raise TypeError("the MPS framework doesn't support float64")
    return t.as_subclass(OnMps)


class OnMps(Tensor):
    """It reports Apple's device, and refuses float64 and vectors from the CPU as that does."""

    device = MPS

    def __deepcopy__(self, memo):
        copied = self.detach().clone()
        return nn.Parameter(copied) if isinstance(self, nn.Parameter) else copied

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
        if function is Tensor.cpu:
            return result.as_subclass(Tensor)
        if function in torch.overrides.get_default_nowrap_functions():
            return result
        given = [t for t in tree_leaves((args, kwargs)) if type(t) is Tensor and t.dim()]
        assert not given or function is Tensor.copy_, f"{function} mixes two devices"
        return tree_map(lambda t: on_mps(t) if type(t) is Tensor else t, result)


@pytest.fixture
def _mps(monkeypatch):
    """Let the functions that take a device make tensors of the stand-in."""

    def taking_mps(function):
        def wrapper(*args, **kwargs):
            named = [v for v in (*args, *kwargs.values()) if isinstance(v, torch.device)]
            args, kwargs = tree_map(
                lambda v: torch.device("cpu") if v is MPS else v, (args, kwargs)
            )
            result = function(*args, **kwargs)
            if not named:
                return result
            return on_mps(result) if named[0] is MPS else result.as_subclass(Tensor)

        return wrapper

    for owner, name in ((torch, "zeros"), (torch, "arange"), (Tensor, "to")):
        monkeypatch.setattr(owner, name, taking_mps(getattr(owner, name)))


def to_mps(model):
    """As `model.to("mps")`, which would keep the class of each parameter."""
    for module in model.modules():
        for name, parameter in [*module.named_parameters(recurse=False)]:
            setattr(module, name, nn.Parameter(on_mps(parameter.detach())))
    return model._apply(lambda t: t if isinstance(t, OnMps) else on_mps(t))


def stack(momentum=0.1):
    torch.manual_seed(0)
    layers = nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4, momentum=momentum), nn.ReLU()
    return blocks.randomized(nn.Sequential(*layers)).float()


def steps(model, batches, around=lambda model: nullcontext()):
    results = []
    for x in batches:
        with around(model):
            y = model(x)
        results += [y, *torch.autograd.grad(y.square().sum(), model[0].weight)]
    return results


def pooled(model, batches):
    with bt.pool_updates(model):
        return steps(model, batches)


def averaged(model, batches):
    update_bn(batches, model)
    return []


def recalibrated(model, batches):
    bt.recalibrate(model, batches)
    return []


USES = {
    "steps": steps,
    "masked": lambda *given: steps(*given, lambda model: bt.mask(model, [5, 2, 3, 1])),
    "paused": lambda *given: steps(*given, bt.pause_updates),
    "pooled": pooled,
    "update_bn": averaged,
    "recalibrate": recalibrated,
    "eval": lambda model, batches: steps(model.eval(), batches),
}
OPTIONS = [
    {},
    {"skip_nonfinite": False},
    {"skip_nonfinite": True},
    {"online": True},
    {"renorm": (2, 1)},
    {"ghost": 2},
    {"unbiased": False},
]


@pytest.mark.usefixtures("_mps")
class TestWithoutFloat64:
    @pytest.mark.parametrize("use", USES)
    @pytest.mark.parametrize("options", OPTIONS, ids=str)
    @pytest.mark.parametrize("momentum", [0.1, None])
    @pytest.mark.in_turns
    def test_all_is_as_on_the_cpu(self, momentum, options, use):
        if use == "pooled" and "online" in options:
            options = {"on_single": "running"}
        batches = [*torch.randn(3, 4, 3, 5) + 1]
        here = bt.convert(stack(momentum), **options)
        moved = to_mps(bt.convert(stack(momentum), **options))
        converted_there = bt.convert(to_mps(stack(momentum)), **options)
        with bt.disabled():
            expected = USES[use](here, batches), here.state_dict()
        for model in (moved, converted_there):
            actual = USES[use](model, [*map(on_mps, batches)]), model.state_dict()
            assert all(isinstance(t, OnMps) for t in tree_leaves(actual))
            actual = tree_map(Tensor.cpu, actual)
            assert_close(actual, expected, check_dtype=False, rtol=1e-3, atol=1e-4)

    def test_statistics_are_wide_again_on_the_cpu(self):
        norm = to_mps(bt.BatchNorm1d(2, online=True, affine=False))._apply(Tensor.cpu)
        assert {norm.running_mean.dtype, norm.running_count.dtype} == {torch.float64}

    def test_counts_of_skipped_batches_move_with_the_layer(self):
        norm = bt.BatchNorm1d(2, momentum=None)
        norm(torch.tensor([[torch.inf, 0], [0, 0]]))
        assert norm.bnorm_skipped.dtype == torch.float32  # A pickle may be mapped to any device.
        assert isinstance(skipped := to_mps(norm).bnorm_skipped, OnMps)
        assert skipped.tolist() == [1, 0]

    def test_the_function_takes_a_narrow_count(self):
        x, mean, var, count = map(on_mps, (torch.randn(4, 2), *torch.zeros(3, 2)))
        bt.batch_norm(x, mean, var, training=True, online=True, running_count=count)
        assert count.tolist() == [4, 4]

    def test_folding(self):
        """`fold` itself would take the stand-in's parameters for sharded ones."""
        model = blocks.randomized(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))).float().eval()
        expected, (layer, norm) = model(x := torch.randn(5, 4, 3)), to_mps(model)
        weight, bias, stand_in = folding_weights.absorbed(norm, layer, "0")
        assert_close(stand_in(F.linear(on_mps(x), weight, bias)).cpu(), expected)

    def test_compare(self):
        found = bt.compare(to_mps(stack(None)), on_mps(torch.randn(4, 3, 5)), seconds=0)
        assert found.output_difference < 1e-5


def called(call):
    """The names of the functions that the call enters, in Python and in C."""
    names = []

    def note(frame, event, function):
        if event.endswith("call"):
            names.append(frame.f_code.co_name if event == "call" else function.__name__)

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.usefixtures("_without_triton")
class TestWithoutKernels:
    def test_a_model_has_pytorchs_bits(self):
        original, converted = blocks.pair(blocks.small_resnet())
        converted(x := blocks.images()), original(x)
        blocks.assert_same(original, converted, x, tol=0)

    @pytest.mark.parametrize(
        "make",
        [
            stack,
            lambda: stack(None),
            lambda: stack().eval(),
            lambda: bt.Fused(bt.BatchNorm1d(3, ghost=2), "relu"),
            lambda: nn.InstanceNorm1d(3),
        ],
    )
    def test_only_the_first_call_looks_for_a_kernel(self, make, monkeypatch):
        model, x = bt.convert(make(), instance=True), torch.randn(4, 3, 5)
        expected = model(x)
        for owner, name in ((eager, "run"), (facts, "read"), (devices, "obstacle")):
            monkeypatch.delattr(owner, name)
        assert_close(model(x), expected)
        bt.batch_norm(x, None, None, training=True)

    def test_a_call_takes_few_steps(self):
        plain, x = blocks.ResNet().double(), blocks.images(size=16)
        converted = bt.convert(copy.deepcopy(plain), skip_nonfinite=False)
        converted(x)
        assert len(called(lambda: converted(x))) < 2 * len(called(lambda: plain(x)))

    def test_the_guard_holds_and_errors_are_explained(self):
        norm = bt.BatchNorm1d(2)
        for first in (0.0, torch.inf):
            norm(torch.tensor([[first, 2], [2, 2]]))
        assert_close(norm.running_mean, torch.tensor([0.1, 0.38]))
        with pytest.raises(ValueError, match="on_single"):
            norm(torch.ones(1, 2))
        assert norm.num_batches_tracked == 2

    def test_16_bits_keep_wide_statistics(self):
        norm, x = bt.BatchNorm1d(2).bfloat16(), torch.randn(8, 2, dtype=torch.bfloat16)
        assert torch.equal(norm(x), norm(x))
        assert_close(norm.running_mean, 0.19 * x.float().mean(0))

    def test_the_first_call_may_be_in_a_checkpoint(self):
        original, converted = blocks.pair(blocks.Bottleneck(4, 2, stride=2))
        x = blocks.images()
        actual = blocks.outcome(
            converted, x, lambda x: checkpoint(converted, x, use_reentrant=False)
        )
        assert_close(actual, blocks.outcome(original, x))


def test_giving_up_ends_all_calls_on_the_kernels_but_those_of_a_checkpoint_under_way(monkeypatch):
    x = blocks.images(8).requires_grad_()
    original, converted = blocks.pair(blocks.Bottleneck(8, 2))
    checkpointed = functools.partial(checkpoint, converted, use_reentrant=False)
    blocks.assert_same(original, converted, x.detach(), checkpointed)
    original.train(), converted.train()
    y = checkpointed(x)
    monkeypatch.setattr(devices, "_is_gpu", lambda device: True)
    devices._triton_obstacles[x.device] = None
    with pytest.warns(UserWarning, match="wrong result"):
        devices.give_up(x.device, "auto", 1, backends.Unavailable("a wrong result"))
    assert_close(*(torch.autograd.grad(t.square().sum(), x) for t in (y, original(x))))
    monkeypatch.delattr(eager, "run")
    for run in (converted, checkpointed):
        blocks.assert_same(original, converted, x.detach(), run)


@contextmanager
def never_waiting(monkeypatch):
    def refuse(*arguments):
        raise AssertionError("the host reads a value")

    with monkeypatch.context() as patch:
        for name in ("item", "tolist", "__bool__", "__float__", "__int__", "equal", "cpu"):
            patch.setattr(Tensor, name, refuse)
        patch.setattr(torch, "equal", refuse)
        yield


@pytest.mark.usefixtures("_without_triton")
@pytest.mark.parametrize("use", ["steps", "paused", "pooled", "lengths", "mask"])
@pytest.mark.parametrize("options", [*OPTIONS[:3], *OPTIONS[4:]], ids=str)
@pytest.mark.parametrize("momentum", [0.1, None])
def test_standard_operators_read_no_value(momentum, options, use, monkeypatch):
    padding = torch.tensor([5, 2, 3, 1]) if use == "lengths" else torch.ones(4, 5)
    run = USES.get(use, lambda *given: steps(*given, lambda model: bt.mask(model, padding)))
    model, batches = bt.convert(stack(momentum), **options), [*torch.randn(2, 4, 3, 5)]
    twin = copy.deepcopy(model)
    with never_waiting(monkeypatch):
        actual = run(model, batches), model.state_dict()
    monkeypatch.undo()
    with bt.disabled():
        assert_close(actual, (run(twin, batches), twin.state_dict()))


@pytest.mark.usefixtures("_without_triton")
def test_a_compiled_norms_mask_is_compared_on_the_device(monkeypatch):
    torch.compiler.reset()
    model, x = bt.convert(stack()), torch.randn(4, 3, 5, requires_grad=True)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with bt.mask(model, [5, 2, 3, 1]):
        checkpoint(compiled, x, use_reentrant=True).sum().backward()
        y = checkpoint(compiled, x, use_reentrant=True)
    monkeypatch.setattr(torch, "equal", lambda *tensors: pytest.fail("the host waits"))
    with bt.mask(model, [5, 2, 3, 2]), pytest.raises(RuntimeError, match="cannot find its mask"):
        y.sum().backward()


def test_a_captured_step_keeps_its_counts_of_skipped_batches_and_a_clone_has_its_own():
    norm, bad = bt.convert(nn.BatchNorm1d(1, momentum=None)), torch.tensor([[torch.inf], [0]])
    skipped, clone = norm.bnorm_skipped, blocks.cloned(norm)
    clone(bad), clone(bad)
    assert (clone.bnorm_skipped, skipped) == (2, 0)
    norm(bad)
    assert skipped == 1
    norm.reset_running_stats()
    assert norm.bnorm_skipped is skipped


@pytest.mark.triton
@pytest.mark.parametrize(
    "between",
    [lambda y: y, lambda y: F.pad(y, (1, 1)), lambda y: (y.data.mul_(2), y)[1]],
    ids=["as it is", "padded", "written to"],
)
def test_recompute_compares_nothing_on_a_gpu(between, monkeypatch):
    block = bt.Fused(bt.BatchNorm1d(4, backend="triton"), "relu").to(gpu.DEVICE)
    layer, x = nn.Conv1d(4, 4, 3).to(gpu.DEVICE), torch.randn(2, 4, 6, device=gpu.DEVICE)
    expected = torch.autograd.grad(layer(between(block(x))).sum(), layer.weight)
    with monkeypatch.context() as patch, bt.recompute():
        patch.delattr(torch, "equal")
        y = layer(between(block(x)))
    assert_close(torch.autograd.grad(y.sum(), layer.weight), expected, rtol=0, atol=0)


@pytest.mark.triton
def test_recompute_still_spares_what_no_other_code_has_had():
    layers = nn.Conv1d(4, 4, 1), bt.BatchNorm1d(4, backend="triton"), nn.ReLU(), nn.Conv1d(4, 4, 1)
    model, kept = bt.convert(nn.Sequential(*layers)).to(gpu.DEVICE), []
    for around in (nullcontext, bt.recompute):
        kept.append(saved := [])
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda t: t), around():
            model(torch.randn(2, 4, 6, device=gpu.DEVICE))
    assert len(kept[1]) == len(kept[0]) - 1


@pytest.mark.usefixtures("_without_triton")
@pytest.mark.parametrize("skips", [False, True])
def test_a_cumulative_mean_without_kernels(skips):
    plain, batches = nn.BatchNorm1d(2, momentum=None), torch.randn(4, 5, 2)
    spared = copy.deepcopy(plain)
    norm = bt.convert(copy.deepcopy(plain), **({} if skips else {"skip_nonfinite": False}))
    batches[2, 0, 0] = torch.nan
    for i, x in enumerate(batches):
        assert_close(norm(x), plain(x), equal_nan=True)
        if i != 2:
            spared(x)
    if skips:
        plain.running_mean[0], plain.running_var[0] = spared.running_mean[0], spared.running_var[0]
    assert_close(norm.state_dict(), plain.state_dict(), equal_nan=True)
