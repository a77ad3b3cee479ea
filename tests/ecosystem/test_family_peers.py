"""`ghost` and `renorm` beside the layers in use today, and where their definitions differ."""

import pytest
import torch
from monai.networks.nets import DynUNet
from pytorch_tabnet.tab_network import GBN, TabNet
from torch.testing import assert_close
from torchrl.modules import BatchRenorm1d

import bnorm.torch as bt


def step(layer, x):
    y = layer(x)
    return y, torch.autograd.grad(y.sin().sum(), (x, *layer.parameters()))


def batch(*shape):
    return torch.randn(shape, dtype=torch.float64).mul_(4).add_(3).requires_grad_()


def test_torchrl_agrees_on_matrices():
    theirs = BatchRenorm1d(5, momentum=0.3, max_r=2, max_d=1, warmup_steps=0).double()
    ours = bt.BatchNorm1d(5, momentum=0.3, renorm=(2, 1), dtype=torch.float64)
    for _ in range(6):
        x = batch(16, 5)
        assert_close(step(ours, x), step(theirs, x))
        assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))


def test_torchrl_corrects_the_variance_by_samples_and_not_by_values():
    theirs = BatchRenorm1d(5, momentum=1, warmup_steps=0).double()
    ours = bt.BatchNorm1d(5, momentum=1.0, renorm=(3, 5), dtype=torch.float64)
    x = batch(4, 5, 10)
    assert_close(step(ours, x), step(theirs, x))
    assert_close(ours.running_var * 39 / 40, theirs.running_var * 3 / 4)


def test_tabnet_agrees_on_whole_runs_but_updates_for_each():
    theirs = GBN(5, virtual_batch_size=8, momentum=1).double()
    ours, x = bt.BatchNorm1d(5, momentum=1.0, ghost=8, dtype=torch.float64), batch(32, 5)
    assert_close(step(ours, x), step(theirs, x))
    assert_close((ours.running_mean, theirs.bn.running_mean), (x.mean(0), x[-8:].mean(0)))


def test_a_whole_tabnet_without_its_loops():
    def build():
        torch.manual_seed(0)
        return TabNet(6, 2, virtual_batch_size=8, group_attention_matrix=torch.eye(6))

    theirs, ours, x = build(), build(), torch.randn(32, 6)
    for module in ours.modules():
        if isinstance(module, GBN):
            module.forward = bt.convert(module.bn, ghost=module.virtual_batch_size).forward
    assert_close(bt.convert(ours)(x), theirs(x), atol=1e-4, rtol=1e-4)
    assert max(n for name, n in ours.named_buffers() if name.endswith("tracked")) == 1


def test_tabnet_shortens_every_run_of_a_batch_that_does_not_divide():
    x, theirs = batch(20, 5), GBN(5, virtual_batch_size=8).double()
    parts = [bt.batch_norm(run, None, None, training=True) for run in x.split([7, 7, 6])]
    assert_close(theirs(x), torch.cat(parts))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)
def test_a_u_net_with_instance_norms(layout):
    def build():
        torch.manual_seed(0)
        model = DynUNet(3, 1, 2, [3] * 3, (1, 2, 2), (2, 2), (4, 8, 8), res_block=True)
        return model.double().to(memory_format=layout)

    theirs, ours, x = build(), bt.convert(build(), instance=True), batch(2, 1, 8, 8, 8)
    assert "skipped" not in bt.report(ours).counts
    assert bt.report(ours).counts["fused"] >= 10
    outputs = ours(x), theirs(x)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in outputs))
