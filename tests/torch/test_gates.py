"""A frozen norm's ReLU keeps a bit for each element, which the kernels write and read."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import bnorm.torch as bt
from support import engines, gpu

# Rows that start anywhere in a byte, and tiles that end there.
SHAPES = [(3, 5, 7, 9), (2, 3, 16, 16), (9, 19, 3, 3), (2, 2, 35, 35), (40, 33, 1, 1)]


def check(shape, memory, dtype, device="cpu", **options):
    torch.manual_seed(0)
    x, residual, dy = (torch.randn(shape).to(device, dtype, memory_format=memory) for _ in range(3))
    vectors = [*torch.rand(4, shape[1], device=device) + 0.5]
    mask = torch.rand(shape[0], 1, *shape[2:], device=device) < 0.8
    for extras in ({}, {"residual": residual.requires_grad_(), "mask": mask}):
        leaves = [x.requires_grad_(), residual][: 1 + bool(extras)]
        y = bt.batch_norm(x, *vectors, activation="relu", **extras, **options)
        (kept,) = (t for t in y.grad_fn.saved_tensors if t is not None)
        assert kept.dtype == torch.uint8
        assert kept.numel() <= x.numel() / 4 + 16
        unfused = F.batch_norm(x.float(), *vectors) + extras.get("residual", 0)
        expected = torch.autograd.grad(unfused, leaves, (dy * (y > 0)).float())
        assert_close(torch.autograd.grad(y, leaves, dy), expected)


@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("cpu", engines.CPU, ids=str)
def test_on_the_cpu(cpu, memory):
    with engines.forced(cpu):
        for shape in SHAPES:
            check(shape, memory, torch.bfloat16 if cpu.shrunk else torch.float32)


@pytest.mark.triton
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.in_turns
def test_on_triton(memory, dtype):
    for shape in SHAPES:
        check(shape, memory, dtype, gpu.DEVICE, backend="triton")
