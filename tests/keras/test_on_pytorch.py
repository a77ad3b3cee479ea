"""The other tests of this folder run on JAX's back end, and here again on PyTorch's."""

from support import turns
from support.keras_runs import assert_tests_pass, run


def test_the_layer_and_the_conversion():
    assert_tests_pass("torch", *turns.amount([], ["--every-case"]))


def test_two_ranks_on_loopback(tmp_path):
    run("torch", "support.keras_replicas", tmp_path / "store")
