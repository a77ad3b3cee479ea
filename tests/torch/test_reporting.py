"""`report`, against what the profiler sees."""

import copy
import inspect
import pickle
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bnorm.torch as bt
from bnorm.torch import context
from bnorm.torch.tools.profiling import norms_in

C = 16


def images():
    return torch.randn(4, C, 8, 8)


def inverted():
    convolutions = nn.Conv2d(C, C, 1), nn.Conv2d(C, C, 3, padding=1, groups=C)
    steps = (step for conv in convolutions for step in (conv, nn.BatchNorm2d(C), nn.ReLU()))
    return bt.convert(nn.Sequential(*steps))


def checked_report(model, run=None):
    """The report after a step, whose regions must be those that the profiler has seen."""
    run = model if run is None else run
    run(images())
    with torch.profiler.profile() as profile:
        run(images())
    events = [e.name for e in profile.events() if e.name.startswith("bnorm::")]
    seen = Counter((norms_in(name), name.count("wise")) for name in events if "wise" in name)
    report = bt.report(model)
    norms = {entry.name for entry in report}
    assert seen == Counter((len({*r} & norms), len({*r} - norms)) for r in report.regions)
    return report


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.other = nn.BatchNorm2d(C), nn.BatchNorm2d(C)
        self.conv, self.prelu = nn.Conv2d(C, C, 1), nn.PReLU()


class Gated(Block):
    def forward(self, x):
        x = self.norm(x)
        gate = x.mean((2, 3), keepdim=True)
        return self.other(gate).relu() * x


class ReadTwice(Block):
    def forward(self, x):
        x = self.norm(x)
        y = self.conv(x)
        return y - x


class Joined(Block):
    def forward(self, x):
        y = self.norm(x)
        y = torch.cat([y, x], 1)
        return y.relu()


class Interrupted(Block):
    def forward(self, x):
        y = self.norm(x)
        print(end="")
        return y.relu()


def second_line_of(cls):
    return f"`{cls.__name__}.forward`, line {inspect.getsourcelines(cls)[1] + 3}"


@pytest.mark.parametrize(
    ("cls", "words"),
    [
        (Gated, "its result is read by `mean` in {}"),
        (ReadTwice, "its result is read by `conv` in {}, and elsewhere too; pointwise convolution"),
        (Joined, "its result is read by `cat` in {}"),
        (Interrupted, "`print` runs in {}, before its result is used"),
    ],
)
def test_a_reason_names_the_operation_the_method_and_the_line(cls, words):
    assert bt.report(bt.convert(cls()))[0].detail.startswith(words.format(second_line_of(cls)))


def test_a_run_weighs_by_bytes():
    model = bt.convert(Gated())
    assert bt.report(model).fused_share is None
    report = checked_report(model)
    assert report.fused_share == pytest.approx(1 / 65)
    assert str(report).startswith(" 98.5% of the bytes: plain (norm), since its result is read by")
    for twin in (copy.deepcopy(report), pickle.loads(pickle.dumps(report))):
        assert str(twin) == str(report)


def test_a_region_is_listed():
    report = checked_report(inverted())
    assert (report.regions, report.causes, report.fused_share) == ((("0", "1", "3", "4"),), (), 1)
    assert "region 1: 0, 1, 3, 4" in str(report)


class Excited(Block):
    def __init__(self):
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.reduce, self.expand = nn.Conv2d(C, 8, 1), nn.Conv2d(8, C, 1)

    def forward(self, x):
        x = self.norm(x)
        gate = self.expand(F.relu(self.reduce(self.pool(x)))).sigmoid()
        return self.other(self.conv(x * gate))


def test_the_layers_of_a_gate_are_listed_while_they_run_as_a_region():
    model, both = bt.convert(Excited()), (("reduce", "expand"), ("conv", "other"))
    assert checked_report(model).regions == both
    with model.expand.register_forward_hook(lambda *_: None):
        assert checked_report(model).regions == both[1:]
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert checked_report(model, compiled).regions == both[1:]
    assert checked_report(model).regions == both
    model.pool = nn.Identity()
    assert checked_report(model).regions == both[1:]


def test_a_hooked_convolution_is_named_at_both_norms():
    model = inverted()
    with model[3].register_forward_hook(lambda *_: None):
        report = checked_report(model)
    assert all("depthwise convolution 3 is left, since it has hooks" in e.detail for e in report)
    assert report.causes == ((1, "depthwise convolution left", ("3",), "it has hooks"),)
    assert not checked_report(model).causes


def test_a_frozen_prefix():
    model = inverted()
    model[0].requires_grad_(False)
    report = checked_report(model)
    assert "pointwise convolution 0 is left, since" in report[0].detail
    assert "nothing before it needs a gradient" in report[0].detail
    model[1].requires_grad_(False)
    assert checked_report(model).regions == (("0", "1"), ("3", "4"))
    assert checked_report(model.requires_grad_()).regions == (("0", "1", "3", "4"),)


def test_recompute_leaves_the_last_norm_out():
    model = inverted()
    with bt.recompute():
        model(images())
    assert bt.report(model).regions == (("0", "1", "3"),)
    assert bt.report(model)[1].detail == "relu; in no region, since it comes last inside recompute"
    assert checked_report(model)[1].detail == "depthwise convolution 3 + norm + relu"


def drop_path(x, training):
    if not training:
        return x
    return x * x.new_empty((x.shape[0], 1, 1, 1)).bernoulli_(0.5)


class Dropping(Block):
    def forward(self, x):
        return drop_path(self.norm(x), self.training) + x


class Leaking(Block):
    def forward(self, x):
        return self.prelu(self.norm(x))


class AddingLater(Block):
    def forward(self, x):
        return F.relu(self.norm(x)) + x


class Meeting(Block):
    def forward(self, x):
        return self.norm(x) + self.other(x)


@pytest.mark.parametrize(
    ("cls", "whole", "apart"),
    [
        (Dropping, "drop path + add", "drop path + add ran apart, since"),
        (Leaking, "prelu", "prelu ran apart, since"),
        (AddingLater, "relu + add", "relu; add ran apart, since"),
        (Meeting, "add to another norm", "add to another norm ran apart, since"),
    ],
)
def test_a_step_that_ran_in_pieces(cls, whole, apart):
    model, entry = bt.convert(cls()), int(cls is Meeting)
    with bt.recompute():
        model(images())
    assert bt.report(model)[entry].detail.startswith(apart)
    model(images())
    assert bt.report(model)[entry].detail == whole


def test_drop_path_that_is_off_is_not_claimed_and_draws_nothing():
    model, state = bt.convert(Dropping()), torch.get_rng_state()
    assert [bt.report(model.train(mode))[0].detail for mode in (True, False)] == [
        "drop path + add",
        "add",
    ]
    assert torch.equal(torch.get_rng_state(), state)


def test_compiled_code():
    model = inverted()
    model.insert(3, nn.ZeroPad2d(1)).extend([nn.Conv2d(C, C, 3), nn.BatchNorm2d(C), nn.ReLU()])
    bt.convert(model).eval()
    torch.compiler.reset()
    report = checked_report(model, torch.compile(model, backend="aot_eager", fullgraph=True))
    assert report.regions == (("0", "1"), ("4", "5"))
    assert [entry.status for entry in report] == ["fused", "fused", "skipped"]
    assert checked_report(model).counts == {"fused": 3}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("has_hints", sorted({False, context._TRACES_HINTS}))
def test_compiled_code_is_weighed_as_eager_code_is(dynamic, has_hints, monkeypatch):
    monkeypatch.setattr(context, "_TRACES_HINTS", has_hints)
    strided = nn.Conv2d(C, C, 3, stride=2, groups=C), nn.BatchNorm2d(C)
    model = bt.convert(nn.Sequential(nn.Conv2d(C, C, 1), nn.BatchNorm2d(C), *strided, Gated()))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    compiled(torch.randn(4, C, 9, 7))
    report = bt.report(model)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(torch.randn((5, C, 11, 13) if dynamic else (4, C, 9, 7)))
    model(torch.randn(4, C, 9, 7))
    eager = bt.report(model)
    assert eager.fused_share == pytest.approx(76 / 88)
    expected = (eager.fused_share, eager.causes) if has_hints or not dynamic else (None, ())
    assert (report.fused_share, report.causes) == expected


def test_unconverted_instance_norms():
    model = nn.Sequential(nn.Conv2d(C, C, 1), nn.InstanceNorm2d(C), nn.ReLU())
    (entry,) = bt.report(model)
    assert entry == ("1", "skipped", "it is an instance norm; convert with instance=True")
    assert "it is an instance norm" in checked_report(bt.convert(model, instance=True))[0].detail


class Optional(Block):
    def forward(self, x, joins=True):
        y = self.norm(x)
        return self.conv(F.relu(y)) if joins else y


class OptionalAndOff(Block):
    def forward(self, x, joins=False):
        y = self.norm(x)
        return self.conv(F.relu(y)) if joins else y


@pytest.mark.parametrize("joins", [True, False])
@pytest.mark.parametrize("cls", [Optional, OptionalAndOff])
def test_it_follows_the_arguments_of_the_latest_call(cls, joins):
    model = bt.convert(cls())
    model(images(), not joins)
    report = checked_report(model, lambda x: model(x, joins))
    assert (report[0].status, report.fused_share) == (("fused", 1) if joins else ("plain", 0))


def test_an_add_that_suits_again_is_fused_again():
    class Adding(Block):
        def forward(self, x, other):
            return F.relu(self.norm(x) + other)

    model, x = bt.convert(Adding()), images()
    for other, status in ((x[:1], "plain"), (x, "fused"), (x[:1], "plain")):
        model(x, other)
        assert bt.report(model)[0].status == status


def test_a_shared_norm_is_weighed_by_the_bytes_of_each_call():
    class Twice(Block):
        def forward(self, x, small):
            return self.norm(x).sum() + F.relu(self.norm(small)).sum()

    model = bt.convert(Twice())
    model(images(), images()[:1])
    report = bt.report(model)
    assert report.fused_share == 0.2
    assert "`sum`" in report.causes[0].why


def test_it_says_why_a_region_ends_at_a_norm():
    model = inverted()
    model[5].register_forward_hook(lambda *_: None)
    assert checked_report(model)[1].detail.endswith("and that module has hooks")
