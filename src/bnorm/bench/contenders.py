"""A norm, with ReLU or alone, as bnorm and each peer would best do it.

A contender is set up once for some data and a task, outside the timing, and returns a function.
That gives `(y, dx, dweight, dbias)` for a step, and otherwise `(y,)`. Each allocates its results.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bnorm.arrays import convert
from bnorm.arrays.backward import backward
from bnorm.arrays.convert import as_array
from bnorm.arrays.forward import forward, normalize
from bnorm.backends.thread_limit import get_num_threads
from bnorm.bench.cases import Case, Data
from bnorm.core.dtypes import Array, compute_dtype

EPS = 1e-5
MOMENTUM = 0.1
TASKS = ("step", "inference")


def _viewed(result: Any) -> Array:
    return as_array("result", result)


class Entry(NamedTuple):
    call: Callable[[], Sequence[Any]]
    as_array: Callable[[Any], Array] = _viewed
    """Of one result, with the channels on axis 1."""


Contender = Callable[[Case, Data, str], Entry | None]


def _activation(case: Case) -> str | None:
    return None if case.activation == "none" else case.activation


def from_numpy(case: Case, d: Data, task: str) -> Entry:
    x, dy, mean, var, weight, bias = d
    fused = _activation(case)
    if task == "inference":
        return Entry(lambda: (normalize(x, mean, var, weight, bias, activation=fused),))
    mean, var = mean.copy(), var.copy()

    def step() -> Sequence[Any]:
        y, saved = forward(x, mean, var, weight, bias, training=True, activation=fused)
        grads = backward(dy, saved)
        return y, grads.x, grads.weight, grads.bias

    return Entry(step)


def as_tensor(array: Array) -> Any:
    import torch

    torch.set_num_threads(get_num_threads())
    return convert.as_tensor(array)


def _through_autograd(layer: Callable[..., Any], tensors: Sequence[Any], task: str) -> Entry:
    """`layer` takes the arguments of `F.batch_norm`."""
    import torch

    x, dy, mean, var, weight, bias = tensors
    inputs = [tensor.requires_grad_(task == "step") for tensor in (x, weight, bias)]
    arguments = x, mean.clone(), var.clone(), weight, bias, task != "inference", MOMENTUM, EPS

    def call() -> Sequence[Any]:
        y = layer(*arguments)
        return (y, *torch.autograd.grad(y, inputs, dy)) if task == "step" else (y,)

    return Entry(call, lambda result: _viewed(result.detach().to_dense()))


def from_torch(case: Case, d: Data, task: str) -> Entry:
    from bnorm.torch import batch_norm

    layer = functools.partial(batch_norm, activation=_activation(case))
    return _through_autograd(layer, [*map(as_tensor, d)], task)


def ours(case: Case, d: Data, task: str) -> Entry:
    return (from_torch if is_installed("torch") else from_numpy)(case, d, task)


def _torch(case: Case, d: Data, task: str, *, flavour: str) -> Entry | None:
    import torch

    x, dy, *vectors = map(as_tensor, d)
    if flavour == "onednn":
        if x.dim() not in ((4, 5) if task == "inference" else (4,)) or x.dtype != torch.float32:
            return None
        x, dy = x.to_mkldnn(), dy.to_mkldnn()

    def layer(*arguments: Any) -> Any:
        z = torch.nn.functional.batch_norm(*arguments)
        return z.relu_() if case.activation == "relu" else z

    run: Callable[..., Any] = layer
    if flavour == "compile":
        torch.compiler.reset()
        run = torch.compile(layer, dynamic=False, fullgraph=True)
    return _through_autograd(run, (x, dy, *vectors), task)


def _in_case_order(case: Case) -> Callable[[Any], Array]:
    def convert(result: Any) -> Array:
        array = np.asarray(result)
        return array.transpose(np.argsort(case.order)) if array.ndim > 1 else array

    return convert


def _along(case: Case) -> tuple[int, ...]:
    """The shape in which a vector broadcasts against a tensor in its memory's order."""
    return tuple(-1 if axis == 1 else 1 for axis in case.order)


def _jax(case: Case, d: Data, task: str) -> Entry:
    import jax

    jax.config.update("jax_enable_x64", d.x.dtype == np.float64)
    jax.config.update("jax_platforms", "cpu")
    axes = tuple(i for i, axis in enumerate(case.order) if axis != 1)
    wide, along = compute_dtype(d.x.dtype), _along(case)

    def layer(x: Any, mean: Any, var: Any, weight: Any, bias: Any) -> Any:
        scale = jax.lax.rsqrt(var + EPS) * weight
        z = (x - mean.reshape(along)) * scale.reshape(along) + bias.reshape(along)
        return (jax.nn.relu(z) if case.activation == "relu" else z).astype(x.dtype)

    def train(x: Any, weight: Any, bias: Any) -> Any:
        # Flax's default variance, which is its fastest.
        mean = x.astype(wide).mean(axes)
        return layer(x, mean, (x.astype(wide) ** 2).mean(axes) - mean**2, weight, bias)

    x, dy = (jax.device_put(tensor.transpose(case.order)) for tensor in d[:2])
    mean, var, weight, bias = map(jax.device_put, d[2:])

    def step(x: Any, dy: Any, weight: Any, bias: Any) -> Any:
        y, pull_back = jax.vjp(train, x, weight, bias)
        return y, *pull_back(dy)

    compiled = jax.jit(step if task == "step" else lambda *inputs: (layer(*inputs),))
    inputs = (x, dy, weight, bias) if task == "step" else (x, mean, var, weight, bias)
    return Entry(lambda: jax.block_until_ready(compiled(*inputs)), _in_case_order(case))


def _onnxruntime(case: Case, d: Data, task: str) -> Entry | None:
    if (task, case.activation) != ("inference", "relu") or d.x.dtype.name == "bfloat16":
        return None
    import onnxruntime
    from onnx import helper, numpy_helper

    x = d.x.transpose(case.order)
    # The operator wants its channels on axis 1, as they are in [rows, channels].
    flat = x if case.layout == "planar" else x.reshape(-1, x.shape[-1])
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    names = ["weight", "bias", "mean", "var"]
    graph = helper.make_graph(
        [
            helper.make_node("BatchNormalization", ["x", *names], ["z"], epsilon=EPS),
            helper.make_node("Relu", ["z"], ["y"]),
        ],
        "norm",
        [helper.make_tensor_value_info("x", kind, flat.shape)],
        [helper.make_tensor_value_info("y", kind, flat.shape)],
        [numpy_helper.from_array(getattr(d, name), name) for name in names],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 15)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    restore = _in_case_order(case)
    return Entry(lambda: session.run(None, {"x": flat}), lambda y: restore(y.reshape(x.shape)))


# Each with the packages that it needs.
PEERS: dict[str, tuple[Contender, tuple[str, ...]]] = {
    "torch": (functools.partial(_torch, flavour="eager"), ("torch",)),
    "onednn": (functools.partial(_torch, flavour="onednn"), ("torch",)),
    "compile": (functools.partial(_torch, flavour="compile"), ("torch",)),
    "jax": (_jax, ("jax",)),
    "onnxruntime": (_onnxruntime, ("onnxruntime", "onnx")),
}


def is_installed(peer: str) -> bool:
    return all(importlib.util.find_spec(package) for package in PEERS[peer][1])
