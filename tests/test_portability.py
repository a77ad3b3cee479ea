"""The package runs without what only Linux has."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bnorm
from bnorm.backends.cpu import runtime
from bnorm.backends.cpu.runtime import parallel_for, pool, xla
from bnorm.backends.vector.target import TARGETS
from bnorm.torch.dispatch import facts
from support import warm
from support.engines import kernels_of
from support.primitives import every_primitive

NOT_EVERYWHERE = {
    "os": ["sched_getaffinity", "sched_yield", "register_at_fork", "RTLD_NOLOAD"],
    "mmap": ["MADV_HUGEPAGE"],
}


def test_every_fallback_at_once():
    code = f"""
    import mmap, os, numpy as np, torch, torch._dynamo
    for module, names in {NOT_EVERYWHERE}.items():
        for name in names:
            delattr(globals()[module], name)
    import bnorm, bnorm.torch as bt
    from bnorm.utilities import system
    from bnorm.torch.dispatch import threads
    system.HAS_JIT_LINK = False
    system.symbol = lambda library, name, find=system.symbol: find(library, "absent_" + name)
    system.c_function = None
    system.offer_core()
    torch.set_num_threads(3)
    x = torch.randn(8, 16, 100, 100)
    expected = torch.nn.BatchNorm2d(16)(x)
    torch.testing.assert_close(bt.BatchNorm2d(16)(x), expected)
    torch.testing.assert_close(torch.from_numpy(bnorm.BatchNorm(16)(x.numpy())), expected)
    print(threads.uses_pytorchs(), system.is_loaded("libc.so.6"), system.usable_cpus() > 0)
    """
    assert warm.run("-c", code) == "False False True"


def test_only_one_module_asks_the_system():
    names = [name for names in NOT_EVERYWHERE.values() for name in names]
    pattern = re.compile(
        "|".join(
            [*names, "CDLL", "/proc/", "libc_ver", r"sys\.platform", "import (fcntl|resource)$"]
        ),
        re.M,
    )
    package = Path(bnorm.__file__).parent
    found = [path for path in package.rglob("*.py") if pattern.search(path.read_text("utf-8"))]
    assert found == [package / "utilities" / "system.py"]


@pytest.mark.parametrize(
    ("name", "triple"),
    [
        ("avx512", "x86_64-pc-windows-msvc"),
        ("sse2", "x86_64-pc-windows-msvc"),
        ("neon", "arm64-apple-darwin"),
    ],
)
def test_code_for_other_systems_calls_no_library(name, triple):
    """Such as a stack probe, which Windows wants for a frame of a page or more."""

    def calls():
        x = np.ones((50, 3), np.float32)
        options = {"activation": every_primitive, "residual": x, "mask": x[:, :1] > 0}
        bnorm.backward(x, bnorm.forward(x, training=True, **options)[1])
        planes, before = np.ones((2, 32, 3, 3), np.float32), bnorm.BatchNorm(32, activation="gelu")
        bnorm.depthwise_backward(*bnorm.depthwise(planes, planes[0], before=before))

    target = replace(TARGETS[name], triple=triple)
    kernels = (kernel.build(target) for kernel in kernels_of(calls))
    others = (module.build(target) for module in (runtime, pool, parallel_for, xla, facts))
    for module in (*kernels, *others):
        assembly = module.assembly()
        defined = set(re.findall(r'^"?([\w.$]+)"?:', assembly, re.M))
        assert set(re.findall(r"^\s(?:callq?|bl)\s+([\w.$]+)", assembly, re.M)) <= defined
        assert "chkstk" not in assembly
