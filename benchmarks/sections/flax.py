"""Jitted steps of one Flax layer and of whole Flax networks, with either norm and with `fuse`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from benchmarks import sides
from benchmarks.sections import Trial
from bnorm.bench import heaps, timing
from bnorm.bench.figures import Row
from bnorm.flax import linen
from bnorm.jax import fuse

Shape = tuple[int, ...]

LAYERS = {
    "under 4 MB": [(8, 64), (4, 8, 8, 64), (8, 28, 28, 64)],
    "from 4 MB": [(32, 14, 14, 256), (16, 56, 56, 64), (32, 224, 224, 3), (65536, 64)],
}
IMAGES = 8, 96, 96, 3


def _norm(x: Any, is_ours: bool, train: bool, activation: Any = None, residual: Any = None) -> Any:
    if is_ours:
        return linen.BatchNorm(not train, activation=activation)(x, residual=residual)
    return _followed(nn.BatchNorm(not train), x, activation, residual)


def _followed(norm: nn.Module, x: Any, activation: Any = None, residual: Any = None) -> Any:
    z = norm(x)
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


def _layer(shape: Shape, train: bool, rounds: int) -> Row:
    x, dy = jax.random.normal(jax.random.key(0), (2, *shape))
    heaps.touch(x.nbytes)
    steps = {name: _layer_step(name == "bnorm", train, x, dy) for name in ("framework", "bnorm")}
    return {"seconds": timing.in_turns(steps, rounds)}


def _errors(offset: float, rounds: int) -> Row:
    """The largest error in the output of Flax and of bnorm, on unit noise around the offset."""
    x = (np.random.default_rng(0).normal(size=(64, 16, 16, 32)) + offset).astype(np.float32)
    wide = x.astype(np.float64)
    exact = (wide - wide.mean((0, 1, 2))) / np.sqrt(wide.var((0, 1, 2)) + 1e-5)
    norms = (kind(False) for kind in (nn.BatchNorm, linen.BatchNorm))
    errors = (np.abs(n.init_with_output(jax.random.key(0), x)[0] - exact).max() for n in norms)
    return {"figures": dict(zip(("Flax", "bnorm"), map(float, errors), strict=True))}


def _conv(x: Any, features: int, size: int, stride: int = 1, groups: int = 1) -> Any:
    return nn.Conv(features, (size, size), stride, feature_group_count=groups, use_bias=False)(x)


def _resnet50(x: Any, norm: Callable[..., Any]) -> Any:
    x = nn.max_pool(norm(_conv(x, 64, 7, 2), activation=nn.relu), (3, 3), (2, 2), "SAME")
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            width, stride = 64 << stage, 2 if stage and not block else 1
            y = norm(_conv(x, width, 1), activation=nn.relu)
            y = norm(_conv(y, width, 3, stride), activation=nn.relu)
            shortcut = x if block else norm(_conv(x, 4 * width, 1, stride))
            x = norm(_conv(y, 4 * width, 1), activation=nn.relu, residual=shortcut)
    return x


def _mobilenet_v2(x: Any, norm: Callable[..., Any]) -> Any:
    x = norm(_conv(x, 32, 3, 2), activation=nn.relu6)
    # Each stage's width, its number of blocks, and the stride of the first.
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for stage, (width, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            y = norm(_conv(x, 6 * x.shape[-1], 1), activation=nn.relu6) if stage else x
            y = _conv(y, y.shape[-1], 3, 1 if block else stride, groups=y.shape[-1])
            x = norm(_conv(norm(y, activation=nn.relu6), width, 1), residual=x if block else None)
    return norm(_conv(x, 1280, 1), activation=nn.relu6)


NETWORKS = {"MobileNetV2": _mobilenet_v2, "ResNet-50": _resnet50}


class _Classifier(nn.Module):
    network: str
    is_ours: bool
    is_fused: bool
    """Whether the adds and activations stay outside bnorm's layer, for `fuse` to find."""

    @nn.compact
    def __call__(self, x: Any) -> Any:
        def norm(x: Any, **after: Any) -> Any:
            if self.is_fused:
                return _followed(linen.BatchNorm(False), x, **after)
            return _norm(x, self.is_ours, True, **after)

        return nn.Dense(10)(NETWORKS[self.network](x, norm).mean((1, 2)))


def _initial(model: nn.Module, images: Any) -> Any:
    """Variables from NumPy, since compiling `init` takes longer than compiling the step."""
    rng = np.random.default_rng(0)

    def filled(path: Any, leaf: Any) -> Any:
        if leaf.ndim > 1:
            return rng.standard_normal(leaf.shape, np.float32) * (leaf.shape[-1] / leaf.size) ** 0.5
        return np.full(leaf.shape, path[-1].key in ("scale", "var"), np.float32)

    shapes = jax.eval_shape(model.init, jax.random.key(0), images)
    return jax.tree_util.tree_map_with_path(filled, shapes)


def _training_step(network: str, with_fuse: bool, is_ours: bool) -> sides.Step:
    is_fused = is_ours and with_fuse
    model, optimizer = _Classifier(network, is_ours, is_fused), optax.sgd(1e-5, 0.9)
    images = jax.random.normal(jax.random.key(0), IMAGES)
    variables = jax.device_put(_initial(model, images))
    state = variables["params"], variables["batch_stats"], optimizer.init(variables["params"])

    def loss_of(params: Any, batch_stats: Any, images: Any) -> Any:
        given = {"params": params, "batch_stats": batch_stats}
        logits, updated = model.apply(given, images, mutable=["batch_stats"])
        return jnp.square(logits).mean(), updated["batch_stats"]

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, images: Any) -> Any:
        params, batch_stats, moments = state
        differentiated = jax.value_and_grad(fuse(loss_of) if is_fused else loss_of, has_aux=True)
        (loss, updated), gradients = differentiated(params, batch_stats, images)
        changes, moments = optimizer.update(gradients, moments)
        return loss, (optax.apply_updates(params, changes), updated, moments)

    def run() -> Any:
        nonlocal state
        loss, state = jax.block_until_ready(step(state, images))
        return loss

    return run


def trials() -> Iterator[Trial]:
    for network in NETWORKS:
        for with_fuse in (False, True):
            build = functools.partial(_training_step, network, with_fuse)
            measure = functools.partial(sides.beside_the_framework, build)
            group = f"Training {network}{' with fuse' * with_fuse}"
            yield Trial(group, "x".join(map(str, IMAGES)), measure)
    for task, train in (("Step", True), ("Inference", False)):
        for size, shapes in LAYERS.items():
            for shape in shapes:
                measure = functools.partial(_layer, shape, train)
                yield Trial(f"{task} of one layer, {size}", "x".join(map(str, shape)), measure)
    for offset in (1e4, 1e2, 0):
        group = "Largest error on unit noise"
        yield Trial(group, f"Around {offset:g}", functools.partial(_errors, offset))
