"""Files that Flax and Orbax have written."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization
from flax.training import checkpoints as legacy
from flax.training import train_state

from bnorm import checkpoints
from support.loading import assert_holds, quietly
from support.systems import link


def randomized(tree):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda a: jnp.asarray(rng.uniform(0.5, 2, a.shape), a.dtype), tree)


class Inner(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(True, use_scale=False, param_dtype=jnp.bfloat16)(nn.LayerNorm()(x))


class Outer(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Inner()(nn.BatchNorm(True)(x))
        return nn.BatchNorm(True, use_scale=False, use_bias=False)(x)


class State(train_state.TrainState):
    batch_stats: dict


def of_linen(is_training):
    variables = randomized(Outer().init(jax.random.key(0), jnp.ones((2, 3))))
    params, stats = variables["params"], variables["batch_stats"]
    merged = {
        "BatchNorm_0": params["BatchNorm_0"] | stats["BatchNorm_0"],
        "BatchNorm_1": stats["BatchNorm_1"],
        "Inner_0/BatchNorm_0": params["Inner_0"]["BatchNorm_0"] | stats["Inner_0"]["BatchNorm_0"],
    }
    state = State.create(apply_fn=None, params=params, tx=optax.adam(1), batch_stats=stats)
    return state if is_training else variables, merged


def of_nnx(is_pure):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, use_scale=False, rngs=rngs)
    )
    state = randomized(nnx.state(model))
    pure = nnx.to_pure_dict(state)
    return pure if is_pure else state, {"layers/1": pure["layers"][1]}


def with_msgpack(tree, path):
    (path / "m.msgpack").write_bytes(serialization.to_bytes(tree))
    return path / "m.msgpack"


def with_orbax(tree, path, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(path / "m", tree)
    return path / "m"


def with_a_manager(tree, path):
    with ocp.CheckpointManager(path / "run") as manager:
        for step, saved in ((9, jax.tree.map(jnp.zeros_like, tree)), (10, tree)):
            items = {"state": ocp.args.StandardSave(saved), "notes": ocp.args.JsonSave({"a": 1})}
            manager.save(step, args=ocp.args.Composite(**items))
    return path / "run"


SAVES = {
    "msgpack": with_msgpack,
    "orbax": with_orbax,
    "zarr 3": lambda tree, path: with_orbax(tree, path, use_zarr3=True),
    "no database": lambda tree, path: with_orbax(tree, path, use_ocdbt=False),
    "manager": with_a_manager,
    "flax.training": lambda tree, path: (
        legacy.save_checkpoint(path / "run", tree, 3) and path / "run"
    ),
}


@pytest.mark.parametrize("way", SAVES)
@pytest.mark.parametrize("make", [of_linen, of_nnx])
def test_every_way_to_save(tmp_path, way, make):
    for choice in (False, True)[make is of_nnx and way == "msgpack" :]:
        (folder := tmp_path / str(choice)).mkdir()
        tree, expected = make(choice)
        found = quietly(SAVES[way](tree, folder))
        assert sorted(found) == sorted(expected)
        for name, own in expected.items():
            assert_holds(found[name], *map(own.get, ("scale", "bias", "mean", "var")))
            assert (found.frameworks[name], found[name].axis) == ("flax", -1)
        assert ("taking the last of 2 steps, '10'" in found.notes) == (way == "manager")


def test_a_link_out_of_an_orbax_folder(tmp_path):
    folder = with_orbax(of_linen(False)[0], tmp_path, use_ocdbt=False)
    chunk = next(folder.glob("batch_stats*mean/0"))
    link(chunk, chunk.rename(tmp_path / "elsewhere"))
    with pytest.raises(ValueError, match="leads outside its folder"):
        checkpoints.load(folder)


@pytest.mark.parametrize(("way", "library"), [("msgpack", "msgpack"), ("orbax", "tensorstore")])
def test_the_missing_extra_is_named(tmp_path, monkeypatch, way, library):
    path = SAVES[way](of_linen(False)[0], tmp_path)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=f"needs {library}, which bnorm's `{way}` extra has"):
        checkpoints.load(path)
