"""`batch_norm` against PyTorch's own samples, and everything that autograd can ask of it."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode

import bnorm
import bnorm.torch as bt
from bnorm import activations, ops
from bnorm.torch.dispatch import library
from bnorm.torch.options import Act, Settings
from support import warm
from support.blocks import operators
from support.systems import needs_fork, needs_proc

(OP,) = (o for o in op_db if (o.name, o.variant_test_name) == ("nn.functional.batch_norm", ""))
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def fresh(t):
    if not isinstance(t, torch.Tensor):
        return t
    return t.detach().clone().requires_grad_(t.requires_grad)


def behaviour(function, *args, **kwargs):
    """The exception's type, or the output, its strides, the gradients and the arguments after."""
    args, kwargs = [fresh(a) for a in args], {k: fresh(v) for k, v in kwargs.items()}
    tensors = [t for t in (*args, *kwargs.values()) if isinstance(t, torch.Tensor)]
    try:
        y = function(*args, **kwargs)
    except Exception as error:
        return type(error)
    if y.requires_grad:
        y.backward(torch.linspace(-1, 1, y.numel()).view(y.shape).to(y.dtype))
    strides = [s for s, n in zip(y.stride(), y.shape, strict=True) if n > 1 and y.numel()]
    return y, strides, [t.grad for t in tensors], tensors


def assert_as_pytorch(*args, tol=2e-4, **kwargs):
    ours, theirs = (behaviour(f, *args, **kwargs) for f in (bt.batch_norm, F.batch_norm))
    if isinstance(theirs, type):
        assert ours is theirs
    else:
        assert_close(ours, theirs, rtol=tol, atol=tol, equal_nan=True)


def vectors(channels=3, dtype=torch.float32):
    mean, var, weight, bias = (torch.rand(channels, dtype=dtype) + 0.5 for _ in range(4))
    return mean, var, weight.requires_grad_(), bias.requires_grad_()


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_pytorchs_samples(dtype):
    samples = list(OP.sample_inputs("cpu", dtype, requires_grad=True))
    assert len(samples) > 5
    for sample in samples:
        for form in (sample, sample.noncontiguous()):
            assert_as_pytorch(form.input, *form.args, tol=TOLERANCES[dtype], **form.kwargs)


@pytest.mark.parametrize("training", [True, False])
def test_it_accepts_and_refuses_what_pytorch_does(training):
    good = dict(zip(("running_mean", "running_var", "weight", "bias"), vectors(), strict=True))
    good |= {"input": torch.randn(4, 3, 2), "training": training}
    changes = [
        *(
            {"input": torch.ones(shape)}
            for shape in [(), (3,), (1, 3), (1, 3, 1), (0, 3), (4, 2), (2, 3, 0)]
        ),
        {"input": torch.randn((2, 3) + (1,) * 8)},
        *(
            {"input": torch.ones(4, 3, dtype=t)}
            for t in (torch.int64, torch.float64, torch.complex64)
        ),
        {"input": torch.ones(4, 3).to_sparse()},
        {"input": [[1.0] * 3] * 4},
        *({name: torch.ones(2)} for name in ("running_mean", "running_var", "weight", "bias")),
        *({name: None} for name in ("running_mean", "running_var", "weight", "bias")),
        {"running_mean": None, "running_var": None},
        {"running_mean": torch.ones(3, requires_grad=True)},
        {"running_var": torch.ones(3, dtype=torch.float64)},
        {"weight": torch.ones(3, dtype=torch.bfloat16), "bias": None},
        {"weight": [1.0] * 3},
        *({"eps": eps} for eps in (-1.0, 1, None)),
        # Outside training, PyTorch 2.11 refuses what later ones and bnorm accept.
        *([{"eps": 0}] if training or torch.__version__ >= "2.13" else []),
        *({"momentum": momentum} for momentum in (None, 2, -0.5, "high", np.float32(0.5))),
    ]
    for change in changes:
        arguments = good | change
        assert_as_pytorch(arguments.pop("input"), **arguments)


@pytest.mark.parametrize("training", [True, False])
def test_memory_formats(training):
    for shape in [(4, 3), (4, 3, 5), (2, 3, 4, 5), (2, 3, 1, 5), (2, 1, 4, 5), (2, 3, 2, 4, 5)]:
        for order in itertools.islice(itertools.permutations(range(len(shape))), 24):
            x = torch.randn([shape[a] for a in order]).permute(*np.argsort(order))
            rest = *vectors(shape[1]), training
            y, strides, *others = behaviour(bt.batch_norm, x.requires_grad_(), *rest)
            assert strides == behaviour(F.batch_norm, x, *rest)[1]
            # PyTorch's own gradient is wrong for some strides on an axis of length 1.
            expected, _, *theirs = behaviour(
                F.batch_norm, x.clone(memory_format=torch.contiguous_format), *rest
            )
            assert_close((y, others), (expected, theirs), rtol=2e-4, atol=2e-4)


def test_the_kernels_run_and_copy_nothing():
    x = torch.randn(8, 3, 9, 9).to(memory_format=torch.channels_last).requires_grad_()
    parameters, dy = vectors(), torch.randn_like(x)
    with torch.autograd.profiler.profile() as profile:
        y = bt.batch_norm(x, *parameters, True, activation="relu", residual=dy)
        torch.autograd.grad(y, x, dy)
    ran = {e.name for e in profile.function_events if e.name.startswith("aten::")}
    assert {name for name in ran if "empty" not in name} <= {"aten::alias", "aten::promote_types"}


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_same_bits_as_from_numpy(dtype, backend):
    x, residual, dy = (1000 + torch.randn(3, 16, 40, 5, dtype=torch.float64)).to(dtype)
    mask, parameters = (
        torch.rand(16, 40, 1) < 0.8,
        vectors(5, torch.promote_types(dtype, torch.float32)),
    )
    options = {
        "activation": "silu",
        "mask": mask,
        "axis": -1,
        "unbiased": False,
        "backend": backend,
    }
    copies = [t.detach().clone() for t in parameters]
    expected, saved = bnorm.forward(x, *copies, training=True, residual=residual, **options)
    grads = bnorm.backward(dy, saved)
    leaves = x.clone().requires_grad_(), residual.clone().requires_grad_(), *parameters[2:]
    y = bt.batch_norm(leaves[0], *parameters, True, residual=leaves[1], **options)
    results = y, *torch.autograd.grad(y, leaves, dy), *parameters[:2]
    wanted = expected, grads.x, grads.residual, grads.weight, grads.bias, *copies[:2]
    for actual, exact in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(actual.detach().double(), np.asarray(exact).astype(float))


EXTRAS = [
    {},
    {"activation": "gelu", "residual": True},
    {"activation": lambda v: v * ops.sigmoid(1.7 * v), "mask": True},
    {"activation": activations.leaky_relu(0.2), "residual": True, "mask": True, "axis": -1},
]


def closure(extras, training):
    axis = extras.get("axis", 1)
    mean, var, weight, bias = vectors(dtype=torch.float64)
    x, residual = (torch.randn(3, 3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    mask = (torch.arange(9) % 4 != 1).view(3, 3).unsqueeze(axis) if "mask" in extras else None

    def function(x, weight, bias, residual=None):
        running = (None, None) if training else (mean, var)
        options = extras | {"mask": mask, "residual": residual}
        return bt.batch_norm(x, *running, weight, bias, training, **options)

    return function, (x, weight, bias, residual)[: 3 + ("residual" in extras)]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("extras", EXTRAS)
@pytest.mark.in_turns
def test_derivatives_of_every_order_and_mode(extras, training):
    function, inputs = closure(extras, training)
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)

    def first(*inputs):
        return torch.autograd.grad(function(*inputs).sin().sum(), inputs[0], create_graph=True)[0]

    assert gradgradcheck(first, inputs, fast_mode=True)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("extras", EXTRAS)
def test_torch_func(extras, training):
    function, (x, *rest) = closure(extras, training)
    jacobian = torch.autograd.functional.jacobian(lambda x: function(x, *rest), x)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(transform(function)(x, *rest), jacobian)
    batch = torch.stack([x, x.cos()])
    mapped = torch.vmap(lambda x: function(x, *rest))(batch)
    assert_close(mapped, torch.stack([function(x, *rest) for x in batch]))


@pytest.mark.parametrize(
    "options",
    [
        {"online": True},
        {"online": True, "running_count": torch.zeros(3, dtype=torch.float64)},
        {"unbiased": False, "skip_nonfinite": True},
        {"mask": torch.tensor([[1], [0], [1], [1]])},
        {"mask": torch.zeros(4, 1)},
    ],
    ids=str,
)
def test_ordinary_operators_agree_with_the_kernels(options):
    def with_operators(*args, **kwargs):
        with torch.autograd.forward_ad.dual_level():
            return bt.batch_norm(*args, **kwargs)

    arguments = (torch.randn(4, 3, requires_grad=True), *vectors(), True)
    assert_close(*(behaviour(f, *arguments, **options) for f in (with_operators, bt.batch_norm)))


@pytest.mark.parametrize("activation", [None, "relu"])
def test_outputs_may_be_changed_in_place(activation):
    def theirs(x, residual, *parameters):
        y = F.batch_norm(x, *parameters, True) + residual
        return ((y.relu() if activation else y) + x).relu()

    def ours(x, residual, *parameters):
        y = bt.batch_norm(x, *parameters, True, residual=residual, activation=activation)
        y += x
        return y.relu_()

    arguments = *(torch.randn(8, 3, requires_grad=True) for _ in range(2)), *vectors()
    assert_close(behaviour(ours, *arguments), behaviour(theirs, *arguments))


@pytest.mark.parametrize("shape", [(8, 3), (3,), (), (2, 8, 3)])
@pytest.mark.parametrize("other", [*TOLERANCES, torch.int64], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_residual_promotes_and_broadcasts_as_in_an_add(dtype, other, shape):
    x = torch.randn(8, 3).to(dtype).requires_grad_()
    residual = torch.randn(shape).to(other).requires_grad_(other.is_floating_point)
    ours = behaviour(
        lambda x, r: bt.batch_norm(x, None, None, training=True, residual=r, activation="tanh"),
        x,
        residual,
    )
    theirs = behaviour(
        lambda x, r: (F.batch_norm(x, None, None, training=True) + r).tanh(), x, residual
    )
    assert_close(ours, theirs, rtol=0.05, atol=0.05)


def test_channels_last_far_from_zero_on_any_number_of_threads():
    x = (1000 + torch.randn(8, 2, 256, 256)).to(memory_format=torch.channels_last)
    results, before = [], torch.get_num_threads()
    for threads in (1, 2, 5, before):
        torch.set_num_threads(threads)
        results.append(bt.batch_norm(x, None, None, training=True))
    assert_close(
        results[0].double(),
        F.batch_norm(x.double(), None, None, training=True),
        rtol=2e-6,
        atol=2e-6,
    )
    assert all(torch.equal(result, results[0]) for result in results)


@needs_fork
@needs_proc
def test_it_uses_pytorchs_threads_but_not_after_a_fork():
    code = """
    import os, torch, bnorm.torch as bt
    torch.set_num_threads(3)
    x = torch.randn(64, 16, 1000).relu()
    import time  # The system lists the thread of a compile for a moment after it is joined.
    threads = lambda: time.sleep(0.5) or len(os.listdir("/proc/self/task"))
    before = threads()
    y = bt.batch_norm(x, None, None, training=True).numpy()
    print(threads() - before, flush=True)
    if (child := os.fork()) == 0:
        same = (bt.batch_norm(x, None, None, training=True).numpy() == y).all()
        os._exit(0 if same and threads() == 3 else 1)
    print(os.waitpid(child, 0)[1])
    """
    assert warm.run("-c", code).split() == ["0", "0"]


def test_meta_tensors_use_pytorchs_operator():
    x, *parameters = (t.to("meta") for t in (torch.ones(4, 3), *vectors()))
    assert operators(lambda: bt.batch_norm(x, *parameters, True, activation="relu")) == {
        "batch_norm": 1,
        "relu": 1,
    }


def test_a_dispatch_mode_sees_the_operators():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    def recorded(*args, **kwargs):
        with Recorder():
            return bt.batch_norm(*args, **kwargs)

    seen, arguments = [], (torch.randn(4, 3, requires_grad=True), *vectors(), True)
    assert_close(*(behaviour(f, *arguments, activation="elu") for f in (recorded, bt.batch_norm)))
    assert "bnorm.batch_norm.default" in seen


@pytest.mark.parametrize(
    "settings",
    [
        Settings(True),
        Settings(False, activation=Act("leaky_relu", (0.2,))),
        Settings(True, activation=Act("gelu"), saves_like_pytorch=True),
    ],
)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_opcheck(settings, memory_format):
    x, residual = (
        torch.randn(2, 3, 4, 5).to(memory_format=memory_format).requires_grad_() for _ in range(2)
    )
    tensors = x, None, residual, *vectors(), None
    results = torch.library.opcheck(
        library.forward_op, library.arguments(tensors, 0.1, 1e-5, settings)
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"mask": torch.ones(4, 3, dtype=torch.bool)}, ValueError, "length 1 on axis 1"),
        ({"mask": torch.full((4, 1), 2)}, ValueError, "mask holds 2"),
        ({"mask": [True]}, TypeError, "mask is a list"),
        ({"axis": 0, "unbiased": False}, ValueError, "running_mean has shape"),
        ({"axis": 0}, RuntimeError, "running_mean should contain 4"),
        ({"residual": torch.ones(5, 3)}, RuntimeError, "broadcast"),
        ({"activation": "swish"}, ValueError, "activation is 'swish'"),
        ({"backend": "tpu"}, ValueError, "backend is 'tpu'"),
    ],
)
def test_bad_extras_leave_the_statistics_alone(options, kind, message):
    mean, var = torch.zeros(3), torch.ones(3)
    with pytest.raises(kind, match=message):
        bt.batch_norm(torch.randn(4, 3), mean, var, training=True, **options)
    assert not mean.any()


def test_a_hook_that_hands_back_a_smaller_tensor_is_refused():
    x = torch.randn(64, 3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t[:2], lambda t: t):
        y = bt.batch_norm(x, None, None, training=True)
    with pytest.raises(ValueError, match="but x has shape"):
        y.sum().backward()
