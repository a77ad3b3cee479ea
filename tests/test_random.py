"""A quick sample of each of the long seeded checks, which docs/architecture.md lists."""

from unittest.mock import Mock

import pytest

from support import random_calls, random_models, turns


@pytest.mark.parametrize(("what", "run"), [("norm", 15), ("chain", 10), ("jax", 1)])
def test_calls(monkeypatch, what, run):
    monkeypatch.setattr("bnorm.backends.thread_limit.threads", 1)  # The check changes it.
    monkeypatch.setitem(random_calls._CALLS, what, call := Mock(wraps=random_calls._CALLS[what]))
    count = run * turns.amount(2, 4)
    random_calls.check(count, 0, what, run)
    assert call.call_count == count


@pytest.mark.usefixtures("_one_thread")
def test_models():
    counts = random_models.check(range(count := turns.amount(10, 20)))
    assert min(counts["fused"], counts["folded"]) > count / 4
