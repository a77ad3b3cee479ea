"""torchvision's feature extractor, which traces a model and returns values from inside it."""

import pytest
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

import bnorm.torch as bt
from ecosystem.test_comparison import assert_agree, batches, network
from support import blocks

X = batches()[0][0]
# The first is a norm's own output, which fusing it with its ReLU would lose.
NODES = ["layers.0.bn1", "layers.0.add", "layers.1.relu_2"]


def test_nodes_keep_their_names():
    names = assert_agree(lambda model: str(get_graph_node_names(model)), on_kernels=False)
    assert all(node in names for node in NODES)


@pytest.mark.parametrize("training", [True, False])
def test_extracting_from_a_converted_model(training):
    def extract(model):
        extractor = create_feature_extractor(model, NODES).train(training)
        return extractor(X), extractor.state_dict()

    assert_agree(extract)


def test_converting_an_extractor():
    """It has one graph for each mode, and generates its `forward` anew when the mode changes."""
    original = create_feature_extractor(network(), NODES)
    converted = bt.convert(create_feature_extractor(network(), NODES))
    for training in (True, False, True):
        expected = original.train(training)(X), original.state_dict()
        assert_close((converted.train(training)(X), converted.state_dict()), expected)
        assert bt.report(converted).counts["fused"] >= 5
        ours, theirs = blocks.operators(lambda: converted(X)), blocks.operators(lambda: original(X))
        assert theirs["relu"] - ours["relu"] >= 5
