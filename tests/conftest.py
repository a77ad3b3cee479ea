import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from support import engines

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[*engines.CPU, *engines.TRITON], ids=str)
def cpu(request):
    """Each instruction set of this machine, under several thread counts and tile sizes."""
    with engines.forced(request.param):
        yield request.param


@pytest.fixture(params=[*engines.CPU, *engines.TRITON, engines.REFERENCE], ids=str)
def backend(request):
    """The name to pass as `backend=`, for the reference and for each of `cpu`."""
    with engines.forced(request.param):
        yield request.param.argument
