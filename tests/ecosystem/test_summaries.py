"""Model summaries and FLOP counters must list the same layers and count the same work."""

import pytest
import thop
import torchinfo
from fvcore.nn import FlopCountAnalysis, flop_count_table
from torch.utils.flop_counter import FlopCounterMode

from ecosystem.test_comparison import assert_agree, batches, network

X = batches()[0][0]


def test_printing():
    assert "BatchNorm2d" in assert_agree(str, on_kernels=False)


def test_torchinfo():
    def summarize(model):
        columns = "input_size", "output_size", "num_params", "mult_adds"
        return str(torchinfo.summary(model, input_data=X, col_names=columns, depth=5, verbose=0))

    assert assert_agree(summarize).count("BatchNorm2d") == 8


@pytest.mark.parametrize("training", [False, True])
def test_fvcore(training):
    def count(model):
        analysis = FlopCountAnalysis(model, X)
        assert analysis.by_operator()["batch_norm"]
        return flop_count_table(analysis, max_depth=5) + str(analysis.unsupported_ops())

    assert_agree(count, network().train(training), on_kernels=False)


def test_pytorchs_flop_counter():
    def count(model):
        with FlopCounterMode(display=False, depth=None) as counter:
            model(X).sum().backward()
        assert counter.get_total_flops()
        return counter.get_flop_counts(), [p.grad for p in model.parameters()]

    assert_agree(count, on_kernels=False)


def test_thop():
    """Ultralytics counts with it, under a `TorchFunctionMode`, where standard operators run."""
    counts = assert_agree(lambda model: thop.profile(model, (X,), verbose=False), on_kernels=False)
    assert min(counts) > 0
