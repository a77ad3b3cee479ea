"""A converted module's methods are ordinary ones, and other modules of its class are as before."""

import copy
import inspect
import pickle
import subprocess
import sys
import types
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import bnorm.torch as bt
from support import blocks, torchscript, warm


def test_every_method_acts_on_the_clone():
    original, converted = blocks.pair(blocks.small_resnet())
    twin, x = blocks.cloned(converted), blocks.images()
    for tensor in converted.state_dict().values():
        tensor.zero_()
    assert_close(twin._forward_impl(x), original._forward_impl(x))
    assert_close(twin.forward(x), original.forward(x))
    twin.bn1.train(False).half()
    assert (converted.bn1.training, converted.bn1.weight.dtype) == (True, torch.float64)
    assert not converted.bn1.num_batches_tracked


def test_methods_are_bound_to_the_module_and_to_the_functions_of_its_class():
    before = blocks.Bottleneck.forward, nn.BatchNorm2d.forward, nn.BatchNorm2d.train
    model = bt.convert(blocks.Bottleneck(4, 1))
    methods = model.forward, model.bn1.forward, model.bn1.train
    assert tuple(method.__func__ for method in methods) == before
    assert [method.__self__ for method in methods] == [model, model.bn1, model.bn1]
    assert weakref.WeakMethod(model.forward)() == model.forward
    assert [*inspect.signature(model.bn1.forward).parameters] == ["input"]
    assert inspect.getsource(model.forward).startswith("    def forward(self, x):")
    assert not any(callable(value) for m in model.modules() for value in vars(m).values())


def test_an_unconverted_module_runs_nothing_of_ours():
    original, _ = blocks.pair(blocks.small_resnet())
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        original.train().double()(blocks.images())
    finally:
        sys.setprofile(None)
    assert __file__.replace("torch/test_methods", "support/blocks") in files
    assert not [name for name in files if name.startswith(str(Path(bt.__file__).parent))]
    assert b"bnorm" not in pickle.dumps(original)
    with pytest.raises(TypeError, match="no argument beyond its input"):
        original.bn1(blocks.images(2), None)


PROGRAM = """
import sys, torch
model = torch.load(sys.argv[1], weights_only=False)
with torch.profiler.profile() as profile:
    model(torch.randn(3, 4, 6, 6))
assert not {"aten::batch_norm", "aten::relu_"} & {event.name for event in profile.events()}
sys.held = list(sys.modules.values())
"""


def test_a_pickle_is_fused_in_a_new_process_which_ends_in_silence(tmp_path):
    torch.save(bt.convert(blocks.small_resnet()), tmp_path / "model.pt")
    command = [sys.executable, "-c", PROGRAM, tmp_path / "model.pt"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr


COMPILED_FIRST = """
import copy, torch
plain = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.ReLU())
x = torch.tensor([[0.0], [2], [10], [14]])
run = lambda model: torch.compile(model, backend="eager", fullgraph=True)(x)
run(plain)
import bnorm.torch as bt
ghostly = bt.convert(copy.deepcopy(plain), ghost=2, fuse=False)
for model in (ghostly, plain, ghostly):
    torch.testing.assert_close(run(model), model(x))
"""


IMPORTED_BY_THE_COMPILER = """
import torch
def backend(graph, inputs):
    import bnorm.torch
    return graph
assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1)) == 2
"""


@pytest.mark.parametrize(
    "program", [COMPILED_FIRST, IMPORTED_BY_THE_COMPILER], ids=["after", "during"]
)
def test_an_import_that_comes_later_than_the_compiler(program):
    warm.run("-c", program)


@pytest.mark.parametrize("step", [1, -1])
def test_converted_and_plain_models_share_no_graph(step):
    plain, x = nn.Sequential(nn.BatchNorm1d(1)), torch.tensor([[0.0], [2], [10], [14]])
    torch.compiler.reset()
    for model in (plain, bt.convert(copy.deepcopy(plain), ghost=2, fuse=False))[::step]:
        assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


def test_a_copy_of_a_function_keeps_its_own_globals():
    converted, x = bt.convert(CallsSuper()), blocks.images().float()
    forward = CallsSuper.forward
    others = forward.__globals__ | {"torch": types.SimpleNamespace(relu=torch.exp, cat=torch.cat)}
    copied = types.FunctionType(forward.__code__, others, closure=forward.__closure__)
    assert_close(copied(converted, x).log().relu(), converted(x))


def test_pickles_with_methods_among_the_attributes_still_open():
    path = Path(__file__).parents[1] / "fixtures" / "pickles-5.pt"
    model, x, y = torch.load(path, weights_only=False)
    for each in (model, copy.deepcopy(model)):
        assert_close((each.predict(x), each.normalize(x)), y)
    assert bt.report(model).counts == {"fused": 1}


def test_a_norm_without_source_is_converted():
    namespace = {"nn": nn}
    text = "class Own(nn.BatchNorm2d):\n def forward(s, x, *, by=2): return by * super().forward(x)"
    exec(text, namespace)
    bt.register(namespace["Own"], calls_super=True)
    original, converted = blocks.pair(namespace["Own"](4))
    x = blocks.images()
    assert_close(converted(x, by=3), original(x, by=3))
    assert [bool(blocks.operators(lambda m=m: m(x))) for m in (original, converted)] == [1, 0]


class Encoder(nn.Module):
    def forward(self, x):
        return x.sin()


class CallsSuper(Encoder):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(4)

    def forward(self, x):
        parent = super
        if sys.version_info >= (3, 12):
            x = torch.cat([super().forward(half) for half in x.chunk(2)])
        return torch.relu(self.norm(parent().forward(super().forward(x))))


def test_super_finds_the_module():
    original, converted = blocks.pair(CallsSuper())
    blocks.assert_same(original, converted, blocks.images())
    assert bt.report(converted).counts == {"fused": 1}


def test_a_method_that_is_bound_to_another_module():
    original, converted = blocks.pair(blocks.Bottleneck(4, 1))
    other, x = copy.deepcopy(original), blocks.images()
    for tensor in converted.state_dict().values():
        tensor.zero_()
    assert_close(types.MethodType(converted.forward.__func__, other)(x), original(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scripting_leaves_the_model_as_it_is(dtype):
    norms = [bt.freeze(bt.BatchNorm1d(2)), bt.convert(nn.BatchNorm1d(2))]
    model, x = nn.Sequential(*norms).to(dtype).eval(), torch.randn(3, 2, dtype=dtype)
    assert_close(torchscript.script(model)(x), model(x))
    assert [*model] == norms
    assert model[1].running_var.dtype == torch.float32


class Census(nn.Module):
    """Notes how many of the tensors that it has passed on earlier are still alive."""

    def __init__(self):
        super().__init__()
        self.seen, self.most = [], 0

    def forward(self, x):
        self.most = max(self.most, sum(earlier() is not None for earlier in self.seen))
        self.seen.append(weakref.ref(x))
        return x


@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: model.requires_grad_(False).eval()(x),
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        lambda model, x: checkpoint(model, x.requires_grad_(), use_reentrant=True),
    ],
)
@pytest.mark.parametrize("groups", [1, 8])
def test_no_tensor_is_held_that_autograd_does_not_keep(run, groups):
    census, layers = Census(), []
    for _ in range(4):
        layers += [nn.Conv2d(8, 8, 3, 1, 1, groups=groups), nn.BatchNorm2d(8), nn.ReLU(), census]
    run(bt.convert(nn.Sequential(*layers)), torch.randn(2, 8, 4, 4))
    assert (len(census.seen), census.most) == (4, 0)
