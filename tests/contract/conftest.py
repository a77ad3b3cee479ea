"""The engines on which the convolutions are tested."""

import pytest

from support import engines


@pytest.fixture(params=engines.CPU, ids=str)
def engine(request):
    with engines.forced(request.param):
        yield


@pytest.fixture
def shrunk():
    with engines.forced(engines.SHRUNK):
        yield
