"""Converted modules keep their classes, and every way to copy one gives a converted copy."""

import copy
import gc
import io
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bnorm.torch as bt
from support import blocks, torchscript


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replica(module):
    """As `nn.DataParallel` makes one, but with parameters of its own."""
    twin = module._replicate_for_data_parallel()
    twin._modules = {name: child and replica(child) for name, child in module._modules.items()}
    del twin._is_replica
    twin._parameters, twin._buffers = copy.deepcopy((module._parameters, module._buffers))
    return twin


COPIES = [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded, replica]
COPIES += [blocks.cloned, lambda m: copy.deepcopy(blocks.cloned(m))]


@pytest.mark.parametrize("copied", COPIES)
def test_a_copy_runs_fused_on_its_own_tensors(copied):
    original, converted = blocks.pair(blocks.small_resnet())
    twin = copied(converted)
    for tensor in converted.state_dict().values():
        tensor.zero_()
    assert [*map(type, twin.modules())] == [*map(type, original.modules())]
    blocks.assert_same(original, twin, blocks.images())
    assert not blocks.operators(lambda: twin(blocks.images()))


def test_a_shallow_copy_has_its_own_attributes():
    norm, x = bt.convert(nn.BatchNorm1d(3)).eval(), torch.ones(2, 3)
    twin = copy.copy(norm)
    twin.eps = 3.0
    assert_close((norm(x), twin(x)), (x, x / 2))
    assert not blocks.operators(lambda: twin(x))


def test_a_model_is_freed_without_the_collector():
    model = bt.convert(blocks.small_resnet().double())
    model(blocks.images()).sum().backward()
    gc.collect()
    alive = weakref.WeakSet([*model.modules()])
    gc.disable()
    try:
        del model
        assert not alive
    finally:
        gc.enable()


def test_a_method_outlives_its_module():
    original, converted = blocks.pair(blocks.small_resnet())
    forward, x = converted.layers[0].forward, blocks.images(channels=2)
    del converted
    assert_close(forward(x), original.layers[0](x))


def test_isinstance_with_the_public_classes():
    norm = nn.BatchNorm2d(3)
    assert not isinstance(norm, bt.BatchNorm2d)
    assert isinstance(bt.convert(norm), bt.BatchNorm2d)
    assert not isinstance(norm, bt.BatchNorm1d | bt.SyncBatchNorm)
    assert type(norm) is nn.BatchNorm2d
    assert not isinstance(bt.revert(norm), bt.BatchNorm2d)


@pytest.mark.parametrize("tool", [torchscript.script, torch.fx.symbolic_trace])
def test_tools_that_read_the_class(tool):
    original, converted = (m.eval() for m in blocks.pair(blocks.small_resnet()))
    x = blocks.images()
    assert_close(tool(converted)(x), original(x))
    assert not blocks.operators(lambda: converted(x))


def test_pickles_of_modules_that_keep_their_classes_still_open():
    path = Path(__file__).parents[1] / "fixtures" / "pickles-3.pt"
    model, x, y = torch.load(path, weights_only=False)
    assert_close(model(x), y)
    assert type(model[0]) is nn.BatchNorm1d
    assert bt.report(model).counts == {"fused": 3}
    assert [model[0].unbiased, model.train()[2].training] == [False, False]


def test_pickles_of_chains_graph_modules_and_delegating_norms_still_open():
    path = Path(__file__).parents[1] / "fixtures" / "pickles-4.pt"
    model, x, y = torch.load(path, weights_only=False)
    assert_close(model(x), y)
    assert not any(m.skip_nonfinite for m in model.modules() if isinstance(m, bt.BatchNorm2d))
    details = [entry.detail.partition(";")[0] for entry in bt.report(model)]
    assert details[0] == "relu + depthwise convolution 2"
    assert details[1:] == ["its class's own forward runs around it", "tanh"]


class CopiesItself(blocks.Bottleneck):
    def __deepcopy__(self, memo):
        twin = memo[id(self)] = type(self).__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def test_modules_with_their_own_deepcopy():
    original, converted = blocks.pair(CopiesItself(4, 1))
    for model in (original, converted):
        nn.utils.parametrize.register_parametrization(model.bn1, "weight", nn.Softplus())
    twin = copy.deepcopy(converted)
    for tensor in converted.state_dict().values():
        tensor.zero_()
    blocks.assert_same(original, twin, blocks.images())


@pytest.mark.parametrize("copied", [*COPIES[:3], lambda m: copy.deepcopy(bt.revert(m))])
def test_a_method_that_a_tool_keeps_is_copied_too(copied):
    original, converted = blocks.pair(blocks.small_resnet())
    converted.predict = converted.forward
    twin = copied(converted)
    for tensor in converted.state_dict().values():
        tensor.zero_()
    blocks.assert_same(original, twin, blocks.images(), twin.predict)


class Doubles(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("cls", [nn.BatchNorm2d, Doubles])
@pytest.mark.parametrize("keeps_the_old", [False, True])
def test_a_norm_that_is_swapped_through_its_dict(cls, keeps_the_old):
    models, old = blocks.pair(blocks.small_resnet()), []
    for model in models:
        old += [model.bn1] * keeps_the_old
        vars(new := cls(2)).update(vars(model.bn1))
        model.bn1, new.eps = new, 0.5
    blocks.assert_same(*models, blocks.images())


def test_a_patch_gets_the_dtypes_that_it_expects(monkeypatch):
    original = nn.BatchNorm1d(2).bfloat16()
    converted, x = bt.convert(copy.deepcopy(original)), torch.randn(5, 2).bfloat16()
    batch_norm = nn.functional.batch_norm
    monkeypatch.setattr(nn.functional, "batch_norm", lambda *given: 2 * batch_norm(*given))
    assert_close(converted(x), original(x))
    assert_close(converted.running_var, original.running_var.float())


class ReadsAProperty(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(4)

    @property
    def batches(self):
        return int(self.norm.num_batches_tracked)

    def forward(self, x):
        y = self.norm(x)
        if self.batches == 1:
            return nn.functional.leaky_relu(self.norm(y), self.batches)
        return y


def test_a_property_sees_the_update():
    blocks.assert_same(*blocks.pair(ReadsAProperty()), blocks.images())


def test_the_oldest_pickles_get_the_default_back_end():
    path = Path(__file__).parents[1] / "fixtures" / "pickles-2.pt"
    assert b"cpu" in path.read_bytes()
    model, *_ = torch.load(path, weights_only=False)
    assert {m.backend for m in model.modules() if hasattr(m, "backend")} == {"auto"}
