"""glibc's heap keeps its size from one step to the next, for as long as a model uses it."""

import platform
import subprocess
import sys

import pytest

STEPS = """
import ctypes, gc, mmap, torch, bnorm.torch as bt
from bnorm.utilities import heap

libc = ctypes.CDLL(None)
libc.sbrk.restype = ctypes.c_size_t
x = torch.randn(8, 16, 64, 64)


def trained():
    model = bt.convert(torch.nn.Sequential(*(torch.nn.BatchNorm2d(16) for _ in range(32))))
    for _ in range(4):
        loss = model(x).sum()
        peak = libc.sbrk(0)
        loss.backward()
    assert peak - libc.sbrk(0) < 8 * x.nbytes  # What lies above the last stop may go.
    return model


def resident():
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE


def is_held():
    gc.collect()
    return bool(heap._stops)


model = trained()
assert is_held()
held = resident()
bt.release_memory()
assert not is_held()
assert held - resident() > 24 * x.nbytes
model = trained()
assert is_held()
del model
assert not is_held()
bt.batch_norm(x, None, None, training=True)
assert not is_held()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_heap_does_not_shrink_until_it_is_released():
    subprocess.run([sys.executable, "-c", STEPS], check=True)
