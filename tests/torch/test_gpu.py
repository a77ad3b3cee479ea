"""`bnorm.torch` on the Triton back end: wherever `support.gpu` runs it."""

import contextlib
import copy
import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_images
from torch import nn
from torch.testing import assert_close

import bnorm
import bnorm.torch as bt
from bnorm import ops
from support import blocks
from support.engines import run_python
from support.gpu import DEVICE

pytestmark = pytest.mark.triton
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def inputs(shape, dtype=torch.float32, memory=torch.contiguous_format):
    """x, residual, dy, and the four vectors."""
    tensors = [(torch.randn(shape) + mean).to(dtype, memory_format=memory) for mean in (50, 0, 0)]
    wide = torch.promote_types(dtype, torch.float32)
    return [*tensors, *(torch.rand(shape[1], dtype=wide) + 0.5 for _ in range(4))]


def step(tensors, function=bt.batch_norm, training=True, **options):
    x, residual, dy, mean, var, weight, bias = (t.detach() for t in tensors)
    leaves = [t.requires_grad_() for t in (x, residual, weight, bias)]
    mean, var = mean.clone(), var.clone()
    y = function(x, mean, var, weight, bias, training, residual=residual, **options)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy), mean, var]


def on_device(tensors):
    return [t.to(DEVICE) for t in tensors]


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last], ids=str)
def test_ghost_and_renorm_also_paused_and_pooled(memory):
    x, _, dy, *_ = inputs((7, 5, 4, 6), memory=memory)
    results = []
    for backend, device in (("reference", "cpu"), ("triton", DEVICE)):
        norm = bt.BatchNorm2d(5, ghost=2, renorm=(2, 60), backend=backend, device=device)
        leaves = x.to(device).requires_grad_(), *norm.parameters()
        gradients = torch.autograd.grad(norm(leaves[0]), leaves, dy.to(device))
        with bt.pause_updates(norm):
            paused = norm(leaves[0])
        with bt.pool_updates(norm):
            norm(leaves[0]), norm(leaves[0][:5] * 2)
        results.append((gradients, paused, norm.state_dict()))
    assert_close(*results, rtol=1e-4, atol=1e-4, check_device=False)


@pytest.mark.parametrize(
    ("dtype", "memory", "training", "activation"),
    [
        (torch.bfloat16, torch.channels_last, True, "relu"),
        (torch.float16, torch.contiguous_format, True, "silu"),
        (torch.float32, torch.channels_last, False, "hardswish"),
        (torch.float64, torch.contiguous_format, True, lambda v: v * ops.tanh(0.3 * v)),
    ],
)
def test_the_function(dtype, memory, training, activation):
    tensors, mask = inputs((4, 8, 6, 4), dtype, memory), torch.rand(4, 1, 6, 4) < 0.8
    options = {"training": training, "activation": activation}
    expected = step(tensors, mask=mask, backend="reference", **options)
    actual = step(on_device(tensors), mask=mask.to(DEVICE), backend="triton", **options)
    for ours, exact in zip(actual, expected, strict=True):
        tol = max(torch.finfo(ours.dtype).eps, 1e-12 if dtype == torch.float64 else 1e-5)
        atol = tol * float(exact.abs().max())
        assert_close(ours, exact, rtol=0, atol=atol, check_device=False, check_stride=True)


def test_misaligned_tensors_give_the_same_bits():
    def shifted(t):
        return torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)

    tensors = on_device(inputs((3, 4, 64)))
    expected = step(tensors, activation="relu", backend="triton")
    assert_equal(step(map(shifted, tensors), activation="relu", backend="triton"), expected)


def test_a_cumulative_mean_keeps_its_momentum_on_the_device():
    ours = bt.BatchNorm1d(3, momentum=None, backend="triton", device=DEVICE)
    theirs = nn.BatchNorm1d(3, momentum=None, device=DEVICE)
    for x in torch.randn(3, 5, 3, device=DEVICE):
        assert_close(ours(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())


def on_triton(converted):
    for module in converted.modules():
        if DEVICE == "cpu" and isinstance(module, nn.BatchNorm2d):
            module.backend = "triton"
    assert all("; on triton" in entry.detail for entry in bt.report(converted))
    return converted


def test_a_converted_model():
    original, converted = blocks.pair(blocks.ResNet((1,), 1).to(DEVICE))
    on_triton(converted)
    results = []
    for model in (original, converted):
        torch.manual_seed(0)
        y = model(blocks.images().to(DEVICE))
        results.append([y, *torch.autograd.grad(y.square().sum(), model.parameters())])
    assert_close(*results)
    assert_close(converted.state_dict(), original.state_dict())


def photograph_crops(count, side):
    """Crops of scikit-learn's two photographs, and which of them each is from."""
    photographs = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
    labels, corners = torch.arange(count) % 2, torch.randint(380, (count, 2)).tolist()
    places = zip(labels, corners, strict=True)
    crops = [photographs[i, :, top : top + side, left : left + side] for i, (top, left) in places]
    return torch.stack(crops).contiguous(), labels


@pytest.fixture
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.on_triton("compiled")
@pytest.mark.usefixtures("_exact_convolutions")
@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_resnet_trains_on_photographs(memory):
    images, labels = (t.to(DEVICE) for t in photograph_crops(16 * 13, 35))
    *batches, (unseen, answers) = zip(images.split(16), labels.split(16), strict=True)
    original = blocks.ResNet((1, 1), 4)
    original.conv1 = nn.Conv2d(3, 4, 3, 1, 1, bias=False)
    original.to(DEVICE, memory_format=memory)
    converted = on_triton(bt.convert(copy.deepcopy(original)))
    exact, losses = original.double(), []
    optimizer = torch.optim.SGD(converted.parameters(), lr=0.03, momentum=0.9)

    def loss_and_gradient(model, x, wanted):
        model.zero_grad()
        loss = F.cross_entropy(model(x.contiguous(memory_format=memory)), wanted)
        loss.backward()
        return loss.item(), torch.cat([p.grad.flatten() for p in model.parameters()])

    for x, wanted in batches * 2:
        # Two separate runs would drift apart, so the original checks each step from the same state.
        exact.load_state_dict(converted.state_dict())
        loss, gradient = loss_and_gradient(converted, x, wanted)
        exact_loss, exact_gradient = loss_and_gradient(exact, x.double(), wanted)
        assert loss == pytest.approx(exact_loss, rel=1e-4)
        # Rounding moves a few values across a ReLU's kink.
        assert (gradient - exact_gradient).norm() < 0.02 * exact_gradient.norm()
        assert_close(
            converted.state_dict(), exact.state_dict(), check_dtype=False, rtol=1e-4, atol=1e-6
        )
        optimizer.step()
        losses.append(loss)
    assert np.mean(losses[-4:]) < losses[0] / 3
    with torch.no_grad():
        assert (converted.eval()(unseen).argmax(1) == answers).float().mean() > 0.8


def test_compiled():
    tensors = on_device(inputs((4, 2, 8)))
    backend = "aot_eager" if DEVICE == "cpu" else "inductor"
    compiled = torch.compile(bt.batch_norm, fullgraph=True, backend=backend)
    options = {"activation": "relu", "backend": "triton"}
    assert_equal(step(tensors, compiled, **options), step(tensors, **options))


def test_second_derivatives():
    def penalty(backend, device):
        torch.manual_seed(0)
        x = torch.randn(6, 2, dtype=torch.float64).to(device).requires_grad_()
        y = bt.batch_norm(x, None, None, training=True, activation="gelu", backend=backend)
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)

    assert_close(penalty("triton", DEVICE), penalty("reference", "cpu"), check_device=False)


def test_cpu_tensors_need_the_interpreter():
    code = """
        import torch, bnorm.torch as bt
        try:
            bt.batch_norm(torch.ones(4, 2), None, None, training=True, backend="triton")
        except ValueError as error:
            print(error)
    """
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    assert "TRITON_INTERPRET=1" in run_python(code, env=environment)
    with pytest.raises(ValueError, match=r"it runs through bnorm\.torch"):
        bnorm.moments([[1.0]], backend="triton")


@needs_gpu
@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(64, 3, 224, 224), (64, 256, 28, 28), (128, 1024, 7, 7)])
def test_full_sizes_are_right_and_reproducible(shape, memory):
    tensors = inputs(shape, memory=memory)
    exact = step([t.double().cuda() for t in tensors], activation="silu", backend="reference")
    tensors = on_device(tensors)
    first = step(tensors, activation="silu")
    for actual, expected in zip(first, exact, strict=True):
        assert (actual - expected).abs().max() <= 1e-5 * expected.abs().max()
    for _ in range(20):
        assert_equal(step(tensors, activation="silu"), first)


@needs_gpu
def test_more_than_two_billion_elements():
    for shape in ((2**29 + 4, 4), (4, 2, 2**28 + 8)):
        x = torch.full(shape, 3, dtype=torch.float16, device=DEVICE)
        x[shape[0] // 2 :] = 5
        y = bt.batch_norm(x.requires_grad_(), None, None, training=True)
        assert torch.equal(y, x.detach() - 4)
        assert not torch.autograd.grad(y, x, torch.ones_like(y))[0].any()
        del x, y
        torch.cuda.empty_cache()


@needs_gpu
def test_the_host_never_waits_and_a_graph_captures_the_step():
    layer = bt.Fused(bt.BatchNorm2d(16, momentum=None), "relu").cuda()
    twin = copy.deepcopy(layer)
    x = torch.randn(32, 16, 56, 56, device=DEVICE, requires_grad=True)
    mask = torch.ones(32, 1, 56, 56, dtype=torch.int32, device=DEVICE)

    def run(module):
        y = module(x, mask=mask)
        return [y.detach(), *torch.autograd.grad(y, x, y.detach())]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(layer)
        torch.cuda.set_sync_debug_mode("error")
        try:
            run(layer)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        captured = run(layer)
    run(twin), run(twin)
    x.detach().normal_()
    graph.replay()
    assert_equal(captured, run(twin))
    assert_equal(layer.state_dict(), twin.state_dict())


@needs_gpu
@pytest.mark.parametrize("recomputes", [False, True])
def test_a_graph_captures_a_converted_models_step(recomputes):
    pad = nn.ZeroPad2d(1), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU6()
    original = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), *pad)
    original, converted = blocks.pair(original.cuda())
    x = blocks.images().detach().cuda()

    def run(model):
        with bt.recompute() if recomputes else contextlib.nullcontext():
            y = model(x)
        return [y.detach(), *torch.autograd.grad(y.square().sum(), model.parameters())]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(converted), run(original)
    with torch.cuda.graph(graph, stream=stream):
        captured = run(converted)
    x.normal_()
    graph.replay()
    assert_close(captured, run(original))
    assert_close(converted.state_dict(), original.state_dict())


@pytest.mark.on_triton("compiled")
def test_a_new_thread_has_no_context_yet():
    """It decides a call of its own, on kernels that another thread has loaded."""
    x, _, _, mean, var, *_ = on_device(inputs((4, 8, 16)))
    call = functools.partial(bt.batch_norm, x, mean, var, backend="triton")
    expected = call()
    with ThreadPoolExecutor(1) as thread:
        assert_equal(thread.submit(torch.no_grad()(call)).result(), expected)
    assert_equal(torch.no_grad()(call)(), expected)


@needs_gpu
def test_compare():
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.BatchNorm2d(64), nn.ReLU()).cuda()
    found = bt.compare(bt.convert(model), torch.randn(8, 3, 64, 64, device=DEVICE), seconds=0.2)
    assert found.speedup > 0
    assert bt.report(model)[0].detail == "relu; on triton"


@needs_gpu
def test_tensors_on_two_devices_are_refused():
    x, mean, var = torch.ones(4, 2, device=DEVICE), torch.zeros(2), torch.ones(2)
    with pytest.raises(RuntimeError, match="device"):
        bt.batch_norm(x, mean, var)
