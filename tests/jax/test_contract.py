"""The contract suite through the JAX front end, on the kernels and on plain operators.

The tests that are left out are about what JAX does not have: buffers, counts, `inv_std`, `online`.
"""

import numpy as np
import pytest

from contract import test_exact, test_family, test_statistics
from support import promise, through_jax, turns

pytestmark = pytest.mark.in_turns(11)

_TESTS = {
    test_exact: """
        every_layout every_activation mask_and_residual_in_every_layout masks_that_broadcast
        hard_data the_range_of_float64 given_statistics_keep_their_float64_digits
        a_constant_channel_gives_exactly_bias_plus_residual several_channel_axes
        gradients_take_the_side_of_the_kink_that_forward_took
    """,
    test_statistics: """
        running_statistics_in_any_dtype skip_nonfinite_goes_by_the_stored_value
        a_mask_may_leave_one_value_or_none empty_batches nan_stays_in_its_channel
        the_gradient_at_nan_is_that_of_the_formula a_closed_gate_stops_an_infinite_gradient
    """,
    test_family: """
        ghost_in_every_layout with_a_mask_and_a_residual renorm_inside_and_at_its_limits
        the_definitions nan_stays_in_its_run_and_channel an_empty_batch_changes_nothing
    """,
}
# An array of JAX's has no strides, and the other layouts would only be more to compile.
_SHAPES = {"planes", "wide", *turns.amount([], ["short planes", "rank 8"])}
for module, names in _TESTS.items():
    globals().update({f"test_{n}": getattr(module, f"test_{n}") for n in names.split()})


@pytest.fixture(params=[through_jax.KERNELS, through_jax.PLAIN], ids=["kernels", "plain"])
def cpu(request, monkeypatch):
    for name in test_exact.LAYOUTS.keys() - _SHAPES:
        monkeypatch.delitem(test_exact.LAYOUTS, name)
    with through_jax.forced(request.param):
        yield request.param


@pytest.fixture
def backend(cpu):
    return None


@pytest.mark.parametrize("shapes", [[(), (), (), ()], [(5, 1), (4, 1, 1, 6), (3,), (1, 1)]])
def test_parameters_broadcast_each_on_its_own(cpu, rng, shapes):
    x, dy = rng.normal(10, size=(2, 4, 3, 5, 6)).astype(np.float32)
    vectors = (rng.uniform(0.5, 2, shape).astype(np.float32) for shape in shapes)
    promise.check(x, dy, *vectors, training=False, mask=rng.random((4, 1, 5, 6)) < 0.8)


def test_no_variance_and_no_eps(cpu):
    x = np.float32([[1, 7], [3, 7]])
    y, _, grads = promise.check(x, x, None, None, None, np.float32([0, 5]), training=True, eps=0)
    assert y.tolist() == [[-1, 5], [1, 5]]
    assert not grads.x[:, 1].any()
