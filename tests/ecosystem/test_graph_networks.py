"""PyTorch Geometric, whose `to_hetero` traces a model and copies its layers for each node type."""

import pytest
import torch
from torch import nn
from torch_geometric import nn as geometric

from ecosystem.test_comparison import assert_agree

NODES = ["author", "paper"]
EDGES = [("author", "writes", "paper"), ("paper", "credits", "author")]


class Encoder(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.conv, self.norm = geometric.SAGEConv(4, 6), norm

    def forward(self, x, edge_index):
        return torch.relu(self.norm(self.conv(x, edge_index)))


def features(nodes=7):
    return torch.randn(nodes, 4, dtype=torch.float64)


def links(nodes=7):
    return torch.randint(nodes, (2, 12))


def outcome(model, y):
    (y * torch.randn_like(y)).sum().backward()
    return y, [p.grad for p in model.parameters()], model.state_dict()


@pytest.mark.parametrize("nodes", [7, 1])
def test_its_batch_norm(nodes):
    """For a single node it calls `F.batch_norm` on the tensors of the norm that it wraps."""
    model = Encoder(geometric.BatchNorm(6, allow_single_element=True)).double()
    assert_agree(
        lambda m: outcome(m, m(features(nodes), links(nodes))), model, on_kernels=nodes > 1
    )


def test_a_ready_made_network():
    model = geometric.GIN(4, 6, num_layers=2, norm="batch_norm").double()
    assert_agree(lambda m: outcome(m, m(features(), links())), model)


@pytest.mark.parametrize("norm", [geometric.BatchNorm, nn.BatchNorm1d], ids=["PyG's", "PyTorch's"])
def test_to_hetero(norm):
    def run(model):
        model = geometric.to_hetero(model, (NODES, EDGES))
        y = model({node: features() for node in NODES}, {edge: links() for edge in EDGES})
        return outcome(model, torch.cat([*y.values()]))

    assert_agree(run, Encoder(norm(6)).double())
