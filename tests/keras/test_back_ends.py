"""A process has one back end, so the other tests of this folder run again in one with PyTorch's."""

from support.keras_runs import run_tests


def test_on_pytorch():
    assert " passed" in run_tests("torch")
