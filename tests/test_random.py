"""A quick sample of each of the long seeded checks, which docs/architecture.md lists."""

from unittest.mock import Mock

import pytest

from support import random_calls, random_models


@pytest.mark.parametrize(("what", "count"), [("norm", 60), ("chain", 40), ("jax", 4)])
def test_calls(monkeypatch, what, count):
    monkeypatch.setattr("bnorm.backends.cpu.settings.threads", 1)  # The check changes it.
    monkeypatch.setitem(random_calls._CALLS, what, call := Mock(wraps=random_calls._CALLS[what]))
    random_calls.check(count, 0, what, count // 4)
    assert call.call_count == count


def test_models():
    counts = random_models.check(range(20))
    assert min(counts["fused"], counts["folded"]) > 5
