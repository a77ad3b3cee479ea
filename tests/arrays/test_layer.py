import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import bnorm


@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"eps": 0.1}],
    ids=str,
)
def test_it_follows_pytorchs_layer(rng, options):
    ours = bnorm.BatchNorm(3, dtype=np.float64, **options)
    theirs = torch.nn.BatchNorm1d(3, dtype=torch.float64, **options)
    for training in (True, True, False, True):
        x = rng.normal(size=(4, 3, 5))
        expected = theirs.train(training)(torch.tensor(x)).detach()
        assert_allclose(ours.train(training)(x), expected, atol=1e-12)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    for name, value in ours.state_dict().items():
        assert_allclose(value, theirs.state_dict()[name], atol=1e-12)


def test_it_learns(rng):
    layer, x = bnorm.BatchNorm(2, axis=-1, activation="leaky_relu"), rng.normal(size=(200, 2))
    target, _ = bnorm.forward(
        x, None, None, [2, 3], [1, 0.5], training=True, activation="leaky_relu"
    )
    for _ in range(300):
        y, saved = layer.forward(x)
        grads = layer.backward(y - target, saved, param_grad_scale=1 / len(x))
        layer.weight -= grads.weight
        layer.bias -= grads.bias
    assert_allclose((layer.weight, layer.bias), ([2, 3], [1, 0.5]), atol=1e-3)


def test_state_travels(rng):
    options = {"axis": (1, 2), "online": True, "activation": lambda v: v * v}
    layer, x = bnorm.BatchNorm((3, 2), **options), rng.normal(size=(5, 3, 2))
    layer(x)
    loaded = bnorm.BatchNorm((3, 2), **options)
    loaded.load_state_dict(layer.state_dict())
    twins = [loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    expected = layer(x + 1)
    for twin in twins:
        assert_array_equal(twin(x + 1), expected)
        assert twin.num_batches_tracked == 2


@pytest.mark.parametrize(
    "fault", [{"running_var": np.ones(4)}, {"extra": 1}, {"num_batches_tracked": -1}]
)
def test_a_bad_state_changes_nothing(fault):
    layer = bnorm.BatchNorm(3)
    with pytest.raises(ValueError, match=next(iter(fault))):
        layer.load_state_dict(layer.state_dict() | {"weight": np.zeros(3)} | fault)
    assert_array_equal(layer.weight, 1)


def test_batches_without_values_are_not_counted():
    layer = bnorm.BatchNorm(1, momentum=None)
    layer(np.ones((0, 1)))
    layer(np.ones((2, 1)), mask=[[0], [0]])
    with pytest.raises(ValueError, match="channels"):
        layer(np.ones((2, 2)))
    layer([[4.0], [6.0]])
    assert (layer.num_batches_tracked, layer.running_mean[0]) == (1, 5)


def test_a_layer_without_arrays_still_checks_its_channels():
    with pytest.raises(ValueError, match="x has 2 channels"):
        bnorm.BatchNorm(3, affine=False, track_running_stats=False)(np.ones((4, 2)))


def test_the_cumulative_mean_leaves_out_skipped_batches(backend):
    layer = bnorm.BatchNorm(2, momentum=None, skip_nonfinite=True, backend=backend)
    layer(np.float32([[np.inf, 1], [1, 3]]))
    layer(np.float32([[9, 9], [11, 11]]))
    assert_array_equal((layer.running_mean, layer.running_var), ([10, 6], [2, 2]))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_by_default_a_channel_skips_a_batch_that_is_not_finite(momentum):
    layer, spared = (bnorm.BatchNorm(2, momentum=momentum) for _ in range(2))
    batches = 100 + np.random.default_rng(0).standard_normal((3, 4, 2), np.float32)
    batches[0, 0, 0] = np.inf
    assert not np.isfinite(layer(batches[0])[:, 0]).any()
    for x in batches[1:]:
        layer(x), spared(x)
    assert layer.running_mean[0] == spared.running_mean[0]
    assert layer.running_var[0] == spared.running_var[0]
    assert layer.running_mean[1] != spared.running_mean[1]
    assert "running_count" not in layer.state_dict()
