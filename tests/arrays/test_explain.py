import numpy as np
import pytest

import bnorm
from support import engines
from support.tensors import channels_last, padded


def explained(x, **options):
    with engines.forced(engines.SHIPPED):
        lines = (line.split(":", 1) for line in bnorm.explain(x, **options).splitlines())
        return {heading: text.strip() for heading, text in lines}


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("x", "family", "detail"),
    [
        (zeros(32, 8, 56, 56), "planar", "3136 elements"),
        (channels_last(zeros(32, 128, 14, 14)), "interleaved", "128 columns"),
        (zeros(32, 512, 7, 7), "interleaved", "49 to a channel"),
        (channels_last(zeros(8, 3, 224, 224)), "interleaved", "rows joined"),
        (padded(zeros(9000, 100)), "interleaved", "100 columns"),
    ],
)
def test_large_tensors_run_tuned_on_all_threads_without_copies(x, family, detail):
    lines = explained(x, activation="relu")
    assert lines["kernel"].startswith(f"{family} on {engines.WIDEST}")
    assert detail in lines["kernel"]
    assert (lines["threads"], lines["copied"], lines["fused"]) == (
        "2 of 2 allowed",
        "nothing",
        "relu",
    )


def test_small_jobs_stay_on_the_caller():
    assert explained(zeros(8, 64))["threads"] == "1 of 2 allowed"


def test_copies_are_named():
    x = zeros(4, 3, 10)
    lines = explained(
        x[..., ::2], mean=0.0, var=np.ones(3), mask=[1], residual=np.ones((4, 3, 5), int)
    )
    assert lines["call"].startswith("inference")
    for expected in (
        "x (its strides",
        "residual (int64 becomes",
        "mean (it is broadcast",
        "mask (it",
    ):
        assert expected in lines["copied"]
    assert "var" not in lines["copied"]


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({"training": False}, "inference"),
        ({"inv_std": 1}, "inference"),
        ({"online": True}, "online"),
    ],
)
def test_statistics_may_be_left_out(options, call):
    assert explained(zeros(4, 3), **options)["call"].startswith(call)


def test_it_writes_nothing_and_refuses_what_a_call_would():
    mean, var = zeros(3) + 5, zeros(3) + 5
    assert (
        "reference"
        in explained(zeros(4, 3), running_mean=mean, running_var=var, backend="reference")["kernel"]
    )
    assert np.all(mean == 5)
    with pytest.raises(ValueError, match="weight has shape"):
        explained(zeros(4, 3), weight=[1])
    with pytest.raises(TypeError, match="colour"):
        explained(zeros(4, 3), colour="red")


def test_scalar_parameters_make_one_channel():
    lines = explained(zeros(100_000), mean=0.0, var=1.0, axis=0)
    assert (lines["layout"], lines["copied"]) == ("1 outer x 1 channels x 100000 inner", "nothing")
