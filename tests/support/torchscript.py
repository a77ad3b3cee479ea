"""TorchScript for the tests that use it, which skip where PyTorch no longer offers it."""

import pytest
import torch


def _absent(*_, **__):
    pytest.skip("this PyTorch has no TorchScript")


script = getattr(torch.jit, "script", _absent)
trace = getattr(torch.jit, "trace", _absent)
