"""Jitted steps of one Flax layer and of whole Flax networks, with either norm."""

import functools
import re
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from bnorm.bench import timing
from bnorm.flax import linen

Shape = tuple[int, ...]

SMALL = [(8, 64), (64, 256), (4, 8, 8, 64), (512, 512), (8, 28, 28, 64)]
LARGE = [
    *((32, 14, 14, 256), (32, 7, 7, 2048), (16, 56, 56, 64), (32, 28, 28, 192)),
    *((8, 112, 112, 32), (32, 56, 56, 256), (32, 224, 224, 3), (4096, 1024), (65536, 64)),
]


def _norm(x: Any, is_ours: bool, train: bool, activation: Any = None, residual: Any = None) -> Any:
    if is_ours:
        return linen.BatchNorm(not train, activation=activation)(x, residual=residual)
    z = nn.BatchNorm(not train)(x)
    z = z if residual is None else z + residual
    return activation(z) if activation else z


class _NormAndRelu(nn.Module):
    is_ours: bool
    train: bool

    @nn.compact
    def __call__(self, x: Any) -> Any:
        return _norm(x, self.is_ours, self.train, nn.relu)


def _layer_step(is_ours: bool, train: bool, x: Any, dy: Any) -> Callable[[], object]:
    layer = _NormAndRelu(is_ours, train)
    variables = layer.init(jax.random.key(0), x)

    @jax.jit
    def step(variables: Any, x: Any, dy: Any) -> Any:
        def apply(params: Any, x: Any) -> Any:
            return layer.apply(variables | {"params": params}, x, mutable=["batch_stats"])

        if not train:
            return layer.apply(variables, x)
        y, pull_back, updated = jax.vjp(apply, variables["params"], x, has_aux=True)
        return y, pull_back(dy), updated

    return lambda: jax.block_until_ready(step(variables, x, dy))


def layer(shape: Shape, train: bool, rounds: int) -> tuple[float, float, float]:
    """The seconds of Flax and of bnorm, and the median of their ratios."""
    x, dy = jax.random.normal(jax.random.key(0), (2, *shape))
    timing.touch_heap(x.nbytes)
    steps = {str(is_ours): _layer_step(is_ours, train, x, dy) for is_ours in (False, True)}
    theirs, ours = timing.in_turns(steps, rounds).values()
    ratio = statistics.median(a / b for a, b in zip(theirs, ours, strict=True))
    return statistics.median(theirs), statistics.median(ours), ratio


def offset_errors(offset: float) -> list[float]:
    """The largest error in the output of Flax and of bnorm, on unit noise around the offset."""
    x = (np.random.default_rng(0).normal(size=(64, 16, 16, 32)) + offset).astype(np.float32)
    wide = x.astype(np.float64)
    exact = (wide - wide.mean((0, 1, 2))) / np.sqrt(wide.var((0, 1, 2)) + 1e-5)
    norms = (kind(False) for kind in (nn.BatchNorm, linen.BatchNorm))
    return [np.abs(n.init_with_output(jax.random.key(0), x)[0] - exact).max() for n in norms]


class Network(NamedTuple):
    name: str
    blocks: tuple[int, ...]
    has_bottlenecks: bool
    shape: Shape

    def __str__(self) -> str:
        return f"Flax {self.name}, {'x'.join(map(str, self.shape))}"


NETWORKS = [
    Network("ResNet-18", (2, 2, 2, 2), False, (4, 64, 64, 3)),
    Network("ResNet-18", (2, 2, 2, 2), False, (16, 128, 128, 3)),
    Network("ResNet-50", (3, 4, 6, 3), True, (8, 160, 160, 3)),
]


class _ResNet(nn.Module):
    network: Network
    is_ours: bool

    @nn.compact
    def __call__(self, x: Any) -> Any:
        norm = functools.partial(_norm, is_ours=self.is_ours, train=True)

        def conv(x: Any, features: int, size: int, stride: int = 1) -> Any:
            return nn.Conv(features, (size, size), stride, use_bias=False)(x)

        x = nn.max_pool(norm(conv(x, 64, 7, 2), activation=nn.relu), (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate(self.network.blocks):
            for block in range(blocks):
                width, stride = 64 << stage, 2 if stage and not block else 1
                layers = [(width, 3, stride), (width, 3, 1)]
                if self.network.has_bottlenecks:
                    layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                y = x
                for sizes in layers[:-1]:
                    y = norm(conv(y, *sizes), activation=nn.relu)
                y = conv(y, *layers[-1])
                shortcut = x if x.shape == y.shape else norm(conv(x, y.shape[-1], 1, stride))
                x = norm(y, activation=nn.relu, residual=shortcut)
        return nn.Dense(10)(x.mean((1, 2)))


def _training(network: Network, is_ours: bool) -> tuple[Any, Any, Any]:
    """The jitted step, its state and its images."""
    model, optimizer = _ResNet(network, is_ours), optax.sgd(1e-3, 0.9)
    images = jax.random.normal(jax.random.key(0), network.shape)
    variables = jax.jit(model.init)(jax.random.key(0), images)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, images: Any) -> Any:
        params, batch_stats, moments = state

        def loss(params: Any) -> Any:
            given = {"params": params, "batch_stats": batch_stats}
            logits, updated = model.apply(given, images, mutable=["batch_stats"])
            return jnp.square(logits).mean(), updated["batch_stats"]

        gradients, updated = jax.grad(loss, has_aux=True)(params)
        changes, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, changes), updated, moments

    params = variables["params"]
    return step, (params, variables["batch_stats"], optimizer.init(params)), images


def network_step(network: Network, is_ours: bool) -> Callable[[], object]:
    step, state, images = _training(network, is_ours)

    def run() -> None:
        nonlocal state
        state = jax.block_until_ready(step(state, images))

    return run


def compiled_facts(network: Network, is_ours: bool) -> tuple[int, int]:
    """How many copies and transposes of 4-D tensors the compiled step has, and its scratch."""
    step, *arguments = _training(network, is_ours)
    compiled = step.lower(*arguments).compile()
    moves = re.findall(r"= \w+\[\d+,\d+,\d+,\d+\]\S* (?:copy|transpose)\(", compiled.as_text())
    return len(moves), compiled.memory_analysis().temp_size_in_bytes
