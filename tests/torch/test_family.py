"""`ghost`, `renorm` and `on_single` in PyTorch, against a layer that follows their definitions."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import bnorm.torch as bt

pytestmark = pytest.mark.usefixtures("_one_thread")

LIMITS = 1.3, 0.4
EACH = [{"ghost": 3}, {"ghost": 1}, {"renorm": LIMITS}, {"ghost": 3, "renorm": LIMITS}]
each = pytest.mark.parametrize("options", EACH, ids=str)


class ByDefinition(nn.BatchNorm2d):
    ghost = renorm = None

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        k = self.ghost or len(x)
        runs = x.tensor_split([*range(k, len(x) - k + 1, k)])
        old_mean = self.running_mean[:, None, None]
        s = (self.running_var[:, None, None] + self.eps).sqrt()
        parts = []
        for run in runs:
            var, mean = torch.var_mean(run, (0, 2, 3), correction=0, keepdim=True)
            own = (var + self.eps).sqrt()
            r_max, d_max = self.renorm or (1, 0)
            r, d = (own / s).clamp(1 / r_max, r_max), ((mean - old_mean) / s).clamp(-d_max, d_max)
            parts.append((run - mean) / own * r.detach() + d.detach())
        with torch.no_grad():
            for buffer, of in ((self.running_mean, torch.mean), (self.running_var, torch.var)):
                buffer.lerp_(torch.stack([of(run, (0, 2, 3)) for run in runs]).mean(0), 0.1)
            self.num_batches_tracked += 1
        return torch.cat(parts) * self.weight[:, None, None] + self.bias[:, None, None]


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.act, self.second = norm(8), nn.SiLU(), norm(8)
        self.conv = nn.Conv2d(8, 8, 3, padding=1, groups=8)

    def forward(self, x):
        return torch.relu(self.second(self.conv(self.act(self.first(x)))) + x)


def pair(options, dtype=torch.float64):
    torch.manual_seed(0)
    plain, ours = Block(ByDefinition).to(dtype), Block(nn.BatchNorm2d).to(dtype)
    for norm in (plain.first, plain.second):
        vars(norm).update(options)
        for t in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(t, 0.2, 1.5)
    ours.load_state_dict(plain.state_dict())
    return plain, bt.convert(ours, **options)


def batch(samples=11, dtype=torch.float64):
    return torch.randn(samples, 8, 5, 4, dtype=dtype).add_(0.7).requires_grad_()


def step(model, x, call=None, penalty=False):
    y = (model if call is None else call)(x)
    inputs = x, *model.parameters()
    gradients = torch.autograd.grad(y.sin().sum(), inputs, create_graph=penalty)
    if penalty:
        loss = sum(gradient.square().sum() for gradient in gradients)
        gradients = torch.autograd.grad(loss, inputs)
    return y, gradients, model.state_dict()


def kernel_calls(run):
    with torch.profiler.profile() as profile:
        run()
    return sum(event.name == "bnorm::forward" for event in profile.events())


@each
@pytest.mark.parametrize("road", [nullcontext, bt.disabled, bt.recompute])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_steps_on_changing_batches(options, road, layout):
    plain, ours = pair(options)
    for samples in (11, 6, 2, 13, 11):
        x = batch(samples).contiguous(memory_format=layout)
        with road():
            found = step(ours, x)
        assert_close(found, step(plain, x))
    assert_close(ours.eval()(x), plain.eval()(x))


@each
def test_report_says_what_runs(options):
    _, ours = pair(options)
    assert bt.report(ours)[0].detail == "; ".join(
        ["silu", *(f"{n}={v}" for n, v in options.items())]
    )
    assert kernel_calls(lambda: ours(batch())) == 2


@each
def test_a_gradient_penalty(options):
    plain, ours = pair(options)
    x = batch()
    assert_close(step(ours, x, penalty=True), step(plain, x, penalty=True))


@each
def test_a_mask_on_both_roads(options):
    _, ours = pair(options)
    other, x, lengths = copy.deepcopy(ours), batch(), [0, 0, 0, 4, 1, 2, 3, 4, 4, 1, 2]
    with bt.mask(other, lengths), bt.disabled():
        expected = step(other, x)
    with bt.mask(ours, lengths):
        assert_close(step(ours, x), expected)


@each
def test_autocast(options):
    plain, ours = pair(options, torch.float32)
    x = batch(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        y = ours(x)
    assert_close(y, plain(x), atol=0.1, rtol=0.05)
    assert_close(ours.state_dict(), plain.state_dict(), atol=2e-3, rtol=0.01)


def _whole(model, **how):
    return lambda x: checkpoint(lambda x: model(model(x)), x, **how)


def _nested(model, **how):
    return lambda x: checkpoint(lambda x: model(checkpoint(model, x, **how)), x, **how)


@pytest.mark.parametrize("options", [EACH[0], EACH[-1]], ids=str)
@pytest.mark.parametrize("wrap", [_whole, _nested])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_checkpointed_call_repeats_its_first_run(options, wrap, reentrant):
    """Each norm is called four times, and has other limits, before the first is run again."""
    plain, ours = pair(options)
    xs = batch(), batch(7)
    for model, call in (
        (plain, lambda x: plain(plain(x))),
        (ours, wrap(ours, use_reentrant=reentrant)),
    ):
        loss = sum(call(x).sin().sum() for x in xs)
        model.first.renorm = model.first.renorm and (9, 9)
        loss.backward(retain_graph=True)
        loss.backward()
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in plain.parameters()])
    assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize("options", [{}, EACH[-1]], ids=str)
def test_selective_checkpointing(options):
    (plain, ours), x = pair(options), batch()

    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.convolution.default])

    found = step(ours, x, lambda x: checkpoint(ours, x, use_reentrant=False, context_fn=contexts))
    assert_close(found, step(plain, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_batch_of_one_before_another_batch(reentrant):
    x, later, gradients = torch.randn(1, 4, requires_grad=True), torch.randn(6, 4) + 3, []
    for call in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        norm = bt.BatchNorm1d(4, on_single="running")
        y = call(nn.Sequential(norm, nn.Tanh()), x)
        norm(later)
        y.sum().backward()
        gradients.append(norm.weight.grad)
    assert_close(*gradients)


def test_pooling_with_renorm_in_one_graph():
    (plain, ours), x = pair({"renorm": LIMITS}), batch()
    torch.compiler.reset()
    with bt.pool_updates(ours):
        y = torch.compile(ours, fullgraph=True, backend="aot_eager")(x)
    assert_close((y, ours.state_dict()), (plain(x), plain.state_dict()))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_steps_with_new_limits_and_sizes(checkpointed):
    plain, ours = pair(EACH[-1])
    torch.compiler.reset()
    call = (lambda x: checkpoint(ours, x, use_reentrant=False)) if checkpointed else ours
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for number in range(5):
        for norm in (plain.first, plain.second, ours.first, ours.second):
            norm.renorm = [1.1 + number / 7, 0.2 + number / 9]
        x = batch(11 + number)
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            assert_close(step(ours, x, compiled), step(plain, x))


def test_an_online_norm_in_a_compiled_checkpoint():
    ours, x = bt.BatchNorm2d(8, online=True, dtype=torch.float64), batch()
    other = copy.deepcopy(ours)
    torch.compiler.reset()
    compiled = torch.compile(_whole(ours, use_reentrant=False), fullgraph=True, backend="aot_eager")
    assert_close(step(ours, x, compiled), step(other, x, lambda x: other(other(x))))


@each
def test_export_gives_standard_operators(options):
    plain, ours = pair(options)
    sizes = [{0: torch.export.Dim("samples", min=2)}]
    exported = torch.export.export(ours, (batch().detach(),), dynamic_shapes=sizes)
    assert "bnorm" not in str(exported.graph)
    x, module = batch(8), exported.module()
    assert_close((module(x), module.state_dict()), (plain(x), plain.state_dict()))


@each
def test_paused_and_transformed(options):
    plain, ours = pair(options)
    before, xs = copy.deepcopy(ours.state_dict()), torch.stack([batch(), batch()]).detach()
    expected = [step(copy.deepcopy(plain), x.clone().requires_grad_())[:2] for x in xs]
    with bt.pause_updates(ours):
        for x, results in zip(xs, expected, strict=True):
            assert_close(step(ours, x.clone().requires_grad_())[:2], results)
        found = torch.vmap(torch.func.grad(lambda x: ours(x).sin().sum()))(xs)
    assert_close(found, torch.stack([gradients[0] for _, gradients in expected]))
    assert_close(ours.state_dict(), before, rtol=0, atol=0)


@each
@pytest.mark.parametrize("road", [nullcontext, bt.disabled])
def test_pooled_batches_make_one_update(options, road):
    plain, ours = pair(options)
    plain, ours, xs = plain.first, ours.first, [batch(), batch(7) * 3]
    with bt.pool_updates(ours), road():
        for x in xs:
            assert_close(ours(x), copy.deepcopy(plain)(x))
    plain.ghost = None
    plain(torch.cat(xs))
    assert_close(ours.state_dict(), plain.state_dict())


def test_copies_keep_the_options_and_recalibrate_takes_them():
    plain, ours = pair(EACH[-1])
    again, x = pickle.loads(pickle.dumps(ours)), batch()
    assert_close(step(again, x), step(plain, x))
    bt.recalibrate(ours, [x])
    assert_close(ours.first.running_var, x.var((0, 2, 3)))


@pytest.mark.parametrize("block", [lambda _: nullcontext(), bt.pause_updates, bt.pool_updates])
@pytest.mark.parametrize("mask", [None, torch.ones(1, 1, dtype=torch.bool)], ids=["", "masked"])
def test_a_last_batch_of_one(block, mask):
    norm = bt.BatchNorm1d(4, momentum=None, on_single="running")
    for _ in range(2):
        norm(torch.randn(6, 4) + 3, mask)
        before, x = copy.deepcopy(norm).eval(), torch.randn(1, 4, requires_grad=True)
        with block(norm):
            assert_close(step(norm, x, lambda x: norm(x, mask)), step(before, x))
        assert_close(norm.state_dict(), before.state_dict())
    assert norm.num_batches_tracked == 2


def test_one_value_in_the_function_and_the_error_that_names_the_option():
    x, mean, var = torch.randn(1, 3), torch.ones(3), torch.full([3], 4.0)
    y = bt.batch_norm(x, mean, var, training=True, eps=1e-12, on_single="running")
    assert_close((y, mean), ((x - 1) / 2, torch.ones(3)))
    for norm in (bt.BatchNorm1d(3), bt.convert(nn.BatchNorm1d(3)), bt.BatchNorm1d(3, ghost=2)):
        with pytest.raises(ValueError, match="on_single='running'"):
            norm(x)


@pytest.mark.parametrize(
    ("tracks", "options", "message"),
    [
        (True, {"ghost": 4, "sync": True}, "ghost .* sync"),
        (False, {"renorm": LIMITS}, "track_running_stats is False, but renorm"),
        (False, {"on_single": "running"}, "track_running_stats is False, but on_single"),
    ],
)
def test_convert_refuses_by_name_and_changes_nothing(tracks, options, message):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3, track_running_stats=tracks))
    with pytest.raises(ValueError, match=message):
        bt.convert(model, **options)
    assert bt.report(model).counts == {"skipped": 2}


@pytest.mark.parametrize(("name", "value"), [("renorm", (0.5, 1)), ("ghost", 0), ("on_single", "")])
def test_an_attribute_that_is_set_later_is_checked(name, value):
    norm, x = bt.BatchNorm1d(3, renorm=LIMITS), torch.randn(4, 3)
    norm(x)
    setattr(norm, name, value)
    with pytest.raises(ValueError, match=name):
        norm(x)
    assert norm.num_batches_tracked == 1


@pytest.mark.parametrize(
    "export",
    [
        lambda m, x: torch.export.export(
            m, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}]
        ).module(),
        lambda m, x: torch.jit.trace(m, x[:1], check_trace=False),
    ],
    ids=["export", "trace"],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_an_exported_graph_tells_a_single_sample_from_a_batch(export):
    norm = bt.convert(nn.Sequential(nn.BatchNorm1d(3), nn.Tanh()), on_single="running")
    x = 2 + torch.randn(5, 3)
    graph = export(copy.deepcopy(norm), x)
    for given in (x[:1], x, x[:1]):
        assert_close(graph(given), norm(given))
    assert_close(graph.state_dict(), norm.state_dict())
