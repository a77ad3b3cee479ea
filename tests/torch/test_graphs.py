"""Compiling keeps the kernels. Exporting leaves nothing of bnorm."""

import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import bnorm.torch as bt
from bnorm import activations, ops
from bnorm.torch import compat
from support import torchscript
from support.blocks import ResNet, assert_same, images, outcome, pair, small_resnet

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("_one_thread"),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def recording(graphs):
    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return backend


def test_one_graph_trains_on_every_shape():
    original, converted = pair(ResNet((1,), 2))
    graphs = []
    compiled = torch.compile(converted, fullgraph=True, dynamic=True, backend=recording(graphs))
    for shape in ((3, 4, 6, 7), (5, 4, 9, 8)):
        x = torch.randn(shape, dtype=torch.float64)
        with torch.compiler.set_stance("fail_on_recompile" if graphs else "default"):
            assert_close(outcome(converted, x, compiled), outcome(original, x))
    graph = graphs[-1]
    assert graph.count("torch.ops.bnorm.batch_norm") == 5
    assert "functional.relu" not in graph


def test_inductor():
    original, converted = pair(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()))
    assert_same(
        original, converted, images(), torch.compile(converted, fullgraph=True, dynamic=True)
    )


QUICK_GELU = activations.trace(lambda v: v * ops.sigmoid(1.702 * v))
LEAKY = activations.leaky_relu(0.2)
MASK = torch.tensor([1, 0, 1]).view(3, 1, 1, 1)


class Using(nn.Module):
    def __init__(self, use, **options):
        super().__init__()
        self.fused, self.use = bt.Fused(bt.BatchNorm2d(4, **options), QUICK_GELU), use

    def forward(self, x):
        return self.use(self.fused, x)


def functional(activation):
    def use(fused, x):
        norm = fused.norm
        running = norm.running_mean, norm.running_var
        return bt.batch_norm(
            x, *running, norm.weight, None, norm.training, activation=activation, residual=x
        )

    return use


USES = {
    "fused": lambda: Using(lambda fused, x: fused(x, x, MASK)),
    "cumulative": lambda: Using(lambda fused, x: fused.norm(x), momentum=None),
    "online": lambda: Using(lambda fused, x: fused.norm(x), online=True),
    "named": lambda: Using(functional("mish")),
    "object": lambda: Using(functional(LEAKY)),
    "function": lambda: Using(functional(lambda v: v * ops.tanh(v))),
    "checkpointed": lambda: Using(lambda fused, x: checkpoint(fused, x, use_reentrant=False)),
}


@pytest.mark.parametrize("make", USES.values(), ids=USES)
def test_every_option_compiles(make):
    eager, model = pair(make())
    assert_same(eager, model, images(), torch.compile(model, fullgraph=True, backend="aot_eager"))


def export(model, x, strict):
    program = torch.export.export(model, (x,), strict=strict)
    return program.module(), [str(node.target) for node in program.graph.nodes]


def script(model, x, trace):
    scripted, buffer = (
        torchscript.trace(model, x, check_trace=False) if trace else torchscript.script(model),
        io.BytesIO(),
    )
    torch.jit.save(scripted, buffer)
    return torch.jit.load(io.BytesIO(buffer.getvalue())), [
        node.kind() for node in scripted.inlined_graph.nodes()
    ]


def fx(model, x):
    traced = torch.fx.symbolic_trace(model)
    return traced, [traced.code, *(type(m).__module__ for m in traced.modules())]


EXPORTERS = {
    "export": lambda model, x: export(model, x, strict=False),
    "strict export": lambda model, x: export(model, x, strict=True),
    "jit.trace": lambda model, x: script(model, x, trace=True),
    "jit.script": lambda model, x: script(model, x, trace=False),
    "fx": fx,
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("exporter", EXPORTERS.values(), ids=EXPORTERS)
def test_exported_graphs_hold_standard_operators(exporter, training):
    original, converted = pair(small_resnet().train(training))
    exported, parts = exporter(converted, images())
    x = images()
    assert_close(exported(x), original(x))
    assert not [part for part in parts if "bnorm" in part or "PythonOp" in part]
    assert bt.report(converted).counts["fused"] == (0 if compat.PUBLIC_ONLY else 8)


def test_an_fx_graph_holds_pytorchs_layers():
    original, converted = pair(small_resnet())
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(converted)))
    assert type(traced.bn1) is nn.BatchNorm2d
    assert_same(original, traced, images())


@pytest.mark.parametrize("exporter", EXPORTERS.values(), ids=EXPORTERS)
def test_a_bfloat16_model_exports(exporter):
    original, converted = (model.bfloat16().eval() for model in pair(ResNet((1,), 2)))
    x = images().bfloat16()
    assert_close(exporter(converted, x)[0](x), original(x), rtol=0.05, atol=0.05)


def test_script_never_drops_the_forward_of_a_subclass():
    class Doubled(bt.BatchNorm2d):
        def forward(self, x):
            return super().forward(x) * 2

    with pytest.raises(RuntimeError):
        torchscript.script(Doubled(4))


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(dynamo, tmp_path):
    model = (
        nn.Sequential(bt.Fused(bt.BatchNorm2d(4), QUICK_GELU), pair(small_resnet())[1])
        .float()
        .eval()
    )
    x, path = images().float(), tmp_path / "model.onnx"
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    (y,) = pytest.importorskip("onnxruntime").InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), model(x), rtol=1e-4, atol=1e-4)
