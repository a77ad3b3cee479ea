"""A checkpoint's recomputation repeats its first run, and nothing else counts as one."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import bnorm.torch as bt
from support import blocks

plain_checkpoint = functools.partial(checkpoint, use_reentrant=False)
reentrant = functools.partial(checkpoint, use_reentrant=True)
OPTIONS = [
    {},
    {"online": True},
    {"renorm": (2, 1)},
    {"ghost": 2, "unbiased": False},
    {"on_single": "running"},
]


def selective(function, x):
    saved = [torch.ops.aten.addmm.default, torch.ops.bnorm.batch_norm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    return plain_checkpoint(function, x, context_fn=contexts)


def nested(outer, inner):
    return lambda function, x: outer(functools.partial(inner, function), x)


def in_a_thread(function, x):
    results = []
    thread = threading.Thread(target=lambda: results.append(plain_checkpoint(function, x)))
    thread.start()
    thread.join()
    return results[0]


def built(options, momentum=0.1):
    """One of its norms is called twice."""
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(4, momentum=momentum)
    layers = nn.Linear(4, 4), norm, nn.SiLU(), nn.BatchNorm1d(4), nn.Linear(4, 4), norm
    return bt.convert(nn.Sequential(*layers).double(), **options)


def outcome(model, run, arounds=(nullcontext,) * 3):
    """Several calls, and then one backward pass."""
    torch.manual_seed(1)
    sizes = (6, 1, 6) if model[1].on_single == "running" else (6, 6, 6)
    inputs = [(i + i * torch.randn(n, 4).double()).requires_grad_() for i, n in enumerate(sizes, 1)]
    losses = []
    for x, around in zip(inputs, arounds, strict=True):
        with around():
            losses.append(run(x).sin().sum())
    sum(losses).backward()
    return [t.grad for t in (*inputs, *model.parameters())], model.state_dict()


def assert_repeats(options, wrap, momentum=0.1):
    expected, model = built(options, momentum), built(options, momentum)
    assert_close(outcome(model, wrap(model)), outcome(expected, expected))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(
    "way",
    [
        *(plain_checkpoint, reentrant, selective, in_a_thread),
        *(
            nested(a, b)
            for a in (plain_checkpoint, reentrant)
            for b in (plain_checkpoint, reentrant)
        ),
    ],
)
def test_every_option_in_every_kind_of_checkpoint(options, momentum, way):
    assert_repeats(options, lambda model: functools.partial(way, model), momentum)


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, dynamic=False)


@pytest.mark.parametrize(
    ("options", "way"),
    [(OPTIONS[i], (plain_checkpoint, reentrant)[i % 2]) for i in (0, 1, 2, 4)] + [({}, reentrant)],
)
@pytest.mark.in_turns
def test_compiled_code_that_is_checkpointed_from_outside(options, way):
    assert_repeats(options, lambda model: functools.partial(way, compiled(model)))


def test_compiled_code_that_checkpoints():
    def wrap(model):
        return compiled(lambda x: plain_checkpoint(model, x), "aot_eager_decomp_partition")

    assert_repeats({}, wrap)


@pytest.mark.parametrize("way", [lambda function, x: function(x), plain_checkpoint, reentrant])
def test_compiled_autograd(way):
    layers = nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8)
    (original, converted), x = blocks.pair(nn.Sequential(*layers)), blocks.images(8)
    original(x).sin().sum().backward()
    loss = way(converted, x.requires_grad_()).sin().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled(lambda: loss.backward(), "eager")()
    models = original, converted
    assert_close(*([[p.grad for p in m.parameters()], m.state_dict()] for m in models))


@pytest.mark.parametrize("way", [plain_checkpoint, reentrant, in_a_thread])
@pytest.mark.parametrize(
    "block",
    [
        bt.pause_updates,
        bt.pool_updates,
        lambda _: bt.disabled(),
        lambda model: bt.mask(model, torch.arange(6) < 4),
    ],
)
def test_a_block_that_has_ended_or_is_new(way, block):
    found = []
    for run in (way, lambda function, x: function(x)):
        model = built({"renorm": (2, 1)})
        arounds = nullcontext, functools.partial(block, model), nullcontext
        found.append(outcome(model, functools.partial(run, model), arounds))
    assert_close(*found)


@pytest.mark.parametrize("way", [plain_checkpoint, reentrant])
@pytest.mark.parametrize("training", [False, True])
def test_a_mode_and_statistics_that_have_changed_since(way, training):
    gradients, x = [], torch.randn(6, 4, dtype=torch.float64)
    for run in (way, lambda function, x: function(x)):
        model, leaf = built({}).train(training), x.clone().requires_grad_()
        loss = run(model, leaf).sin().sum()
        model.train()(5 * x)
        model.train(not training)
        loss.backward(retain_graph=True)
        loss.backward()
        gradients.append([leaf.grad, model.state_dict()])
    assert_close(*gradients)


class Trains(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, step):
        ctx.step = step
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.step(gradient)
        return gradient, None


def through_a_hook(x, step):
    if (y := x.sin()).requires_grad:
        y.register_hook(step)
    return y


@pytest.mark.parametrize("attach", [through_a_hook, Trains.apply])
@pytest.mark.parametrize("way", [lambda function, x: function(x), plain_checkpoint, reentrant])
def test_a_model_that_trains_inside_a_backward_pass(attach, way):
    critic = built({"renorm": (2, 1)})

    def step(gradient):
        with torch.enable_grad():
            critic(gradient.detach()).square().sum().backward()

    x = torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
    way(lambda x: attach(x, step).cos(), x).square().sum().backward()
    assert critic[3].num_batches_tracked == 1


class WithoutContext(torch.autograd.Function):
    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function, ctx.x = inputs

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.function(x := ctx.x.detach().requires_grad_()).backward(gradient)
        return None, x.grad


def test_a_function_whose_forward_has_no_context():
    assert_repeats({}, lambda model: functools.partial(WithoutContext.apply, model))
    with pytest.raises(RuntimeError, match="cannot find the running statistics of its first run"):
        assert_repeats(OPTIONS[2], lambda model: functools.partial(WithoutContext.apply, model))


@pytest.mark.parametrize("way", [plain_checkpoint, reentrant])
def test_the_function_finds_its_first_run_too(way):
    found, x = [], torch.randn(6, 4, requires_grad=True)
    for run in (way, lambda function, x: function(x)):
        running = torch.stack([torch.zeros(4), torch.ones(4)])

        def norm(x, running=running):
            return bt.batch_norm(x, *running, training=True, renorm=(2, 1))

        x.grad = None
        (run(norm, x).sin() + run(norm, 3 * x)).sum().backward()
        found.append(copy.deepcopy([x.grad, running]))
    assert_close(*found)


@pytest.mark.parametrize("way", [plain_checkpoint, reentrant])
def test_a_function_that_makes_its_layers_anew(way):
    def wrap(model):
        return functools.partial(way, lambda x: nn.Sequential(*map(copy.copy, model))(x))

    assert_repeats(OPTIONS[2], wrap)


class Inspects(torch.autograd.Function):
    @staticmethod
    def forward(ctx, norm, x):
        ctx.norm = norm
        return norm(x)

    @staticmethod
    def backward(ctx, gradient):
        return None, ctx.norm.eval()(gradient)


def test_a_function_that_sets_another_mode_makes_a_call_of_its_own():
    norm, x = bt.BatchNorm1d(4), torch.randn(6, 4, requires_grad=True)
    Inspects.apply(norm, x).sum().backward()
    assert_close(x.grad, norm(torch.ones(6, 4)))


def test_a_compiled_model_that_changes_its_mode_before_backward_is_refused():
    model, x = built({}), torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
    loss = reentrant(compiled(model), x).sin().sum()
    model.eval()
    with pytest.raises(RuntimeError, match="leave its mode as it was"):
        loss.backward()
    assert all(t.grad is None for t in (x, *model.parameters()))


def on_a_new_thread(function, x):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(x)))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize("way", [plain_checkpoint, reentrant])
@pytest.mark.parametrize("worker", ["thread", "executor", "both", "checkpointing"])
def test_a_function_that_calls_the_model_in_a_worker(way, worker):
    def on_the_executor(function, x):
        return executor.submit(function, x).result()

    hand_over = {
        "thread": on_a_new_thread,
        "executor": on_the_executor,
        "both": nested(on_the_executor, on_a_new_thread),
        "checkpointing": nested(on_the_executor, plain_checkpoint),
    }[worker]
    found = []
    for run in (way, lambda function, x: function(x)):
        model = built({"renorm": (2, 1)})
        masked = functools.partial(bt.mask, model, torch.arange(6) < 4)
        with ThreadPoolExecutor(1) as executor:
            step = functools.partial(run, lambda x, model=model: hand_over(model, x).exp())
            found.append(outcome(model, step, (masked, nullcontext, masked)))
            on_the_executor(model, torch.ones(6, 4).double())
        assert model[3].num_batches_tracked == 4
    assert_close(*found)


def test_workers_that_swap_their_tasks_in_the_recomputation():
    norms, order = [bt.BatchNorm1d(4), bt.BatchNorm1d(4)], [0, 1]

    def function(x):
        results = {i: on_a_new_thread(norms[i], x) for i in order}
        return results[0] * results[1].exp()

    x, gradients = torch.randn(6, 4, requires_grad=True), []
    for run in (reentrant, lambda function, x: function(x)):
        with bt.mask(norms[0], torch.arange(6) < 4):
            y, x.grad = run(function, x), None
        order.reverse()
        y.sum().backward()
        gradients.append(x.grad)
    assert_close(*gradients)
    assert [norm.num_batches_tracked for norm in norms] == [2, 2]


def test_a_thread_that_trains_by_itself_is_no_part_of_a_checkpoint():
    norm, turns = bt.BatchNorm1d(4), threading.Barrier(2, timeout=60)

    def train():
        for _ in range(2):
            turns.wait(), norm(torch.randn(6, 4)), turns.wait()

    def function(x):
        turns.wait(), turns.wait()
        return norm(x)

    (thread := threading.Thread(target=train)).start()
    reentrant(function, torch.randn(6, 4, requires_grad=True)).sum().backward()
    thread.join()
    assert norm.num_batches_tracked == 3


def test_compiled_code_that_hands_work_over():
    def wrap(model):
        return functools.partial(reentrant, compiled(lambda x: on_a_new_thread(model, x + 0)))

    assert_repeats({}, wrap)


class RunsFirst(torch.autograd.Function):
    """With `RunsAgain`, the checkpoint of a pipeline, which recomputes ahead of time."""

    @staticmethod
    def forward(ctx, function, shared, x):
        ctx.shared = shared
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.shared.pop()
        y.backward(gradient)
        return None, None, x.grad


class RunsAgain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, shared, x, y):
        ctx.given = function, shared, x.detach().requires_grad_()
        return y.clone()

    @staticmethod
    def backward(ctx, gradient):
        function, shared, x = ctx.given
        with torch.enable_grad():
            shared.append((x, function(x)))
        return None, None, None, gradient


def pipelined(function, x):
    shared = []
    return RunsAgain.apply(function, shared, x, RunsFirst.apply(function, shared, x))


@pytest.mark.parametrize("wrap", [lambda model: model, compiled])
def test_another_function_repeats_the_calls(wrap):
    assert_repeats({}, lambda model: functools.partial(pipelined, wrap(model)))


def test_another_function_finds_the_mask_and_statistics_of_its_own_graph():
    found, x = [], torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
    for run in (pipelined, lambda function, x: function(x)):
        norm, x.grad = bt.BatchNorm1d(4, renorm=(2, 1), dtype=torch.float64), None
        with bt.mask(norm, torch.arange(6) < 4):
            first = run(norm, x)
        second = run(norm, 3 * x)
        first.sin().sum().backward(), second.cos().sum().backward()
        found.append([x.grad, norm.state_dict()])
    assert_close(*found)


def test_another_function_cannot_choose_between_calls_that_differ():
    with pytest.raises(RuntimeError, match="cannot tell which call it repeats"):
        assert_repeats(OPTIONS[2], lambda model: functools.partial(pipelined, model))


def test_a_checkpointed_model_may_also_train_inside_another_function():
    model, x = built({}), torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
    Trains.apply(reentrant(model, x), model).sum().backward()
    assert model[3].num_batches_tracked == 2


def test_a_backward_pass_with_checkpoints_inside_a_first_run():
    found, x = [], torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
    for run in (reentrant, lambda function, x: function(x)):
        model, x.grad = built({"renorm": (2, 1)}), None

        def step(_, run=run, model=model):
            (run(model, x).sin() + run(model, 3 * x)).sum().backward()

        plain_checkpoint(step, x)
        found.append([x.grad, model.state_dict()])
    assert_close(*found)


def test_a_norm_that_a_chain_leaves_to_run_alone_is_noted_too():
    layers = nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8, 0.5)
    (original, converted), x = blocks.pair(nn.Sequential(*layers)), blocks.images(8)
    with torch.no_grad():
        original(x), converted(x)
    found = blocks.outcome(converted, x, functools.partial(reentrant, converted))
    assert_close(found, blocks.outcome(original, x))
