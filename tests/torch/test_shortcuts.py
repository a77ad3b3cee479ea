"""A block repeats its call without a walk through its modules, until anything about it changes."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bnorm.torch as bt
from bnorm.torch.fusion import run, shortcuts
from support.regions import check, check_inference, pair, sample, unit

FLAG = True


class Block(nn.Module):
    adds = True

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(unit(12, 16), unit(16, 16, 3, groups=16), unit(16, 12))
        self.drop = nn.Dropout(0)

    def forward(self, x):
        y = self.drop(self.body(x))
        return y + x if self.adds else y


def walks(model, x=None):
    """How many modules a call of the model walks through."""
    seen, call = [], run.Run.call
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run.Run, "call", lambda *given: seen.append(1) or call(*given))
        copy_of_state = copy.deepcopy(model.state_dict())
        model(sample() if x is None else x)
        model.load_state_dict(copy_of_state)
    return len(seen)


def doubled(module, inputs, output):
    return output * 2


def halving(module, x):
    return x / 2


def with_assigned_state(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)


CHANGES = {
    "a hook": lambda m: m.body[1][1].register_forward_hook(doubled),
    "a hook on a sequence": lambda m: m.body[1].register_forward_hook(doubled),
    "an own forward": lambda m: setattr(m.body[0][2], "forward", torch.tanh),
    "another class": lambda m: setattr(m.body[0][2], "__class__", nn.Tanh),
    "a limit": lambda m: setattr(m.body[0][2], "max_val", 0.5),
    "a child": lambda m: m.body[1].__setitem__(2, nn.SiLU()),
    "one more child": lambda m: m.body.append(nn.Tanh()),
    "one child less": lambda m: m.body.__delitem__(1),
    "a flag": lambda m: setattr(m, "adds", False),
    "a rate": lambda m: setattr(m.drop, "p", 0.5),
    "a mode": lambda m: m.body[2][1].eval(),
    "eps": lambda m: setattr(m.body[2][1], "eps", 0.5),
    "momentum": lambda m: setattr(m.body[2][1], "momentum", None),
    "padding": lambda m: setattr(m.body[1][0], "padding_mode", "reflect"),
    "a weight": lambda m: setattr(m.body[0][0], "weight", nn.Parameter(m.body[0][0].weight * 2)),
    "no bias": lambda m: setattr(m.body[0][0], "bias", None),
    "frozen weights": lambda m: m.body[0].requires_grad_(False),
    "equal tensors": with_assigned_state,
    "another order": lambda m: setattr(
        m.body[0], "_modules", {n: m.body[0]._modules[n] for n in "021"}
    ),
    "an array": lambda m: setattr(m.body, "notes", torch.ones(3)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_of_a_module_shows(change):
    models = pair(Block())
    for model in models:
        model.body.notes = torch.zeros(3)
    check(*models)
    assert walks(models[1]) == 0
    for model in models:
        change(model)
    check(*models)


PATCHES = {
    "a class's flag": (Block, "adds", False),
    "a class's forward": (nn.Hardtanh, "forward", halving),
    "a class's code": (Block.forward, "__code__", halving.__code__),
    "a property": (nn.ReLU6, "max_val", property(lambda module: 0.25)),
    "a function": (F, "hardtanh", lambda x, *limits: x.tanh()),
    "the add": (torch.Tensor, "__add__", lambda a, b: a - b),
}


@pytest.mark.parametrize("patched", PATCHES.values(), ids=PATCHES)
def test_a_patch_shows(patched, monkeypatch):
    models = pair(Block())
    check(*models)
    with monkeypatch.context() as patch:
        patch.setattr(*patched, raising=False)
        check(*models)
    check(*models)


class ByAGlobal(Block):
    def forward(self, x):
        return self.body(x) + x if FLAG else self.body(x)


class ByAList(Block):
    def __init__(self):
        super().__init__()
        self.adds = []

    forward = Block.forward


class ByAProperty(Block):
    adds = property(lambda self: FLAG)


class ByItsInput(Block):
    def forward(self, x):
        return self.body(x) + x if x.shape[0] == 3 else self.body(x)


@pytest.mark.parametrize("block", [ByAGlobal, ByAList, ByAProperty, ByItsInput])
def test_code_that_sees_more_than_attributes_is_walked_each_time(block, monkeypatch):
    models = pair(block())
    check(*models)
    assert walks(models[1]) > 0
    monkeypatch.setitem(globals(), "FLAG", False)
    for model in models * (block is ByAList):
        model.adds.append(1)
    check(*models, sample(2, 12, 4, 4))


def test_a_shortcut_serves_other_shapes_and_both_modes():
    models = pair(nn.Sequential(Block(), Block()))
    for shape in (3, 12, 7, 6), (2, 12, 3, 9), (5, 12, 1, 2):
        check(*(model.train() for model in models), sample(*shape))
        check_inference(*models, sample(*shape))
    assert walks(models[1].train()) == 2
    with pytest.raises(RuntimeError, match="channels"):
        models[1](sample(3, 11, 4, 4))


def test_an_add_in_place_is_repeated():
    class Adding(Block):
        def forward(self, x):
            x += x
            return self.body(x)

    models, x = pair(Adding()), sample()
    for _ in range(3):
        torch.testing.assert_close(*(model(x.clone()) for model in models))


def test_a_replaced_weight_is_freed():
    _, model = models = pair(Block())
    check(*models)
    weight = weakref.ref(model.body[0][0].weight)
    with_assigned_state(model)
    assert weight() is None


def test_a_block_that_keeps_changing_rarely_tries(monkeypatch):
    tries, model = [], pair(Block())[1]
    monkeypatch.setattr(shortcuts.Shortcut, "contents_for", lambda *given: tries.append(1))
    for _ in range(64):
        model(sample(2, 12, 2, 2))
    assert 0 < len(tries) < 32


def test_no_copy_has_the_shortcuts_and_none_keeps_a_model_alive():
    original, converted = pair(Block())
    check(original, converted)
    for copied in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert vars(copied)[shortcuts.SHORTCUTS] is None
        check(copy.deepcopy(original), copied)
    assert not any(shortcuts.SHORTCUTS in vars(m) for m in bt.revert(copied).modules())
    gc.disable()
    try:
        model = copy.deepcopy(converted)
        model(sample()), model(sample())
        weight = weakref.ref(model.body[0][0].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_rate_that_changes_in_place():
    models = pair(nn.Sequential(Block()))
    results = []
    for model in models:
        model[0].drop.p = rate = torch.tensor(0.0)
        for _ in range(3):
            model(sample())
        rate += 0.5
        torch.manual_seed(0)
        results.append(model(sample()))
    torch.testing.assert_close(*results)
