"""Ten times the norms cost every reader about ten times the work."""

import sys

import pytest

from support.loading import quietly
from support.many_norms import WRITERS


def steps_to_load(path, count):
    """The number of Python's lines that run."""
    steps, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal steps
        steps += 1
        return trace

    sys.settrace(trace)
    try:
        found = quietly(path)
    finally:
        sys.settrace(before)
    assert len(found) == count
    return steps


@pytest.mark.parametrize("kind", WRITERS)
def test_work_grows_as_the_norms_do(tmp_path, kind):
    for count in (10, 100):
        WRITERS[kind](tmp_path / str(count), count)
    quietly(tmp_path / "10")  # The first load imports the format's library.
    few, many = (steps_to_load(tmp_path / str(count), count) for count in (10, 100))
    assert many < 11 * few
