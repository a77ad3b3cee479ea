import functools
import os
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from support import engines, gpu, turns

pytest_plugins = ["support.heap", "support.stack"]
# Triton has wheels only for Linux, and these import it.
if not gpu.HAS_TRITON:
    collect_ignore_glob = ["backends/triton", "executor", "torch/test_gpu*.py"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Both are read when their library is first used, here and in every child process.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("KERAS_BACKEND", "jax")

_SKIPS_NOTHING = bool(os.getenv("BNORM_TESTS_SKIP_NOTHING"))
_TRITON = [pytest.param(engine, marks=pytest.mark.triton) for engine in engines.TRITON]


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="see support/turns.py")
    parser.addoption("--first-case", action="store_true", help="run one case of each test")


def pytest_configure(config):
    """A run and all its child processes share one kernel cache, which starts empty."""
    if config.getoption("--every-case"):
        os.environ[turns.EVERY_CASE] = "1"
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="bnorm-cache-")
        config.add_cleanup(folder.cleanup)
        os.environ["BNORM_CACHE"] = folder.name


def pytest_collection_modifyitems(config, items):
    wanted = turns.wanted(items, config.getoption("--every-case"))
    if config.getoption("--first-case"):
        wanted = turns.first_cases(item for item in items if item in wanted)
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
    items[:] = [item for item in items if item in wanted]


def pytest_runtest_setup(item):
    if item.get_closest_marker("triton") and not gpu.HAS_TRITON:
        pytest.skip("needs Triton")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI, a test that skips for any reason but the lack of a GPU has failed."""
    report = yield
    is_skipped = report.skipped and not hasattr(report, "wasxfail")
    if is_skipped and _SKIPS_NOTHING and "needs a GPU" not in (why := str(call.excinfo.value)):
        report.outcome, report.longrepr = "failed", f"{item.nodeid} was skipped: {why}"
    return report


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def _quick_xla():
    """Not for checks of accuracy."""
    from support import xla

    with xla.compiling_quickly():
        yield


@pytest.fixture(scope="module")
def _one_thread():
    """For small tensors, where waking PyTorch's threads takes longer than its operators."""
    before = torch.get_num_threads()
    torch.set_num_threads(turns.amount(1, before))
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=[*engines.CPU, *_TRITON, engines.GL], ids=str)
def cpu(request):
    """Each instruction set, under several thread counts and tile sizes; Triton; GLSL."""
    with engines.forced(request.param):
        yield request.param


@pytest.fixture
def share(request, cpu):
    """Gives those of a loop's cases that this test's engine takes."""
    return functools.partial(turns.share, cpu, request.config.getoption("--every-case"))


@pytest.fixture(params=[*engines.CPU, *_TRITON, engines.GL, engines.REFERENCE], ids=str)
def backend(request):
    """The name to pass as `backend=`, for the reference and for each of `cpu`."""
    with engines.forced(request.param):
        yield request.param.argument
