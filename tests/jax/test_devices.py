"""Several devices, other platforms, export, and what `explain` says of each."""

import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import bnorm
import bnorm.jax as bj
from bnorm.jax import kernels, paths
from support import engines, promise, through_jax
from support.jax_checks import assert_close, draw, kernel_calls

P = jax.P


def mesh_of(kind=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


def step(x, weight, mask=None, **options):
    """The output, the running statistics, and the gradients by x and weight."""

    def loss(x, weight):
        running = jnp.zeros(x.shape[-1]), jnp.ones(x.shape[-1])
        given = {"training": True, "activation": "tanh", "mask": mask, "momentum": 1} | options
        y, running = bj.batch_norm(x, *running, weight, **given)
        return jnp.sin(3 * y).sum(), (y, running)

    gradients, results = jax.grad(loss, (0, 1), has_aux=True)(x, weight)
    return *results, *gradients


@pytest.fixture
def operands(rng):
    """Far from zero, with another mean on each device, and no value at all on the first."""
    x, weight = draw(rng, (16, 9, 6), (6,))
    mask = (rng.random((16, 9, 1)) < 0.8) & (np.arange(16) >= 4)[:, None, None]
    return x + 1e5 + jnp.arange(16.0)[:, None, None] // 4, weight, jnp.asarray(mask)


def split(array):
    return array.reshape(4, -1, *array.shape[1:])


def test_axis_name_under_shard_map(operands):
    sharded = jax.shard_map(
        lambda *arrays: step(*arrays, axis_name="data"),
        mesh=mesh_of(data=4),
        in_specs=(P("data"), P(), P("data")),
        out_specs=(P("data"), P(), P("data"), P()),
    )
    assert_close(jax.jit(sharded)(*operands), step(*operands))


@pytest.mark.parametrize("transform", [jax.pmap, jax.vmap])
def test_axis_name_under_pmap_and_vmap(operands, transform):
    x, weight, mask = operands

    def output(x, mask):
        return step(x, weight, mask, axis_name="data")[:2]

    y, running = transform(output, axis_name="data")(split(x), split(mask))
    expected_y, expected_running, *_ = step(*operands)
    assert_close(y, split(expected_y))
    assert_close(running, jax.tree.map(lambda a: jnp.stack([a] * 4), expected_running))


def test_groups_of_devices_and_their_gradients(operands):
    x, weight, _ = operands
    groups = {"axis_name": "data", "axis_index_groups": [[0, 1], [2, 3]]}
    y, _, dx, dweight = jax.pmap(lambda x: step(x, weight, **groups), "data")(split(x))
    expected_y, _, *expected = step(x, weight, ghost=8)
    assert_close([y, dx, dweight.sum(0)], [split(expected_y), split(expected[0]), expected[1]])


def test_one_value_on_each_device_is_a_batch(rng):
    x, weight = draw(rng, (4, 3), (3,))
    y = jax.vmap(lambda row: step(row, weight, axis_name="i")[0], axis_name="i")(x)
    assert_close(y, step(x, weight)[0])


def test_each_device_runs_the_kernels_on_its_own_batch(operands):
    x, weight, _ = operands
    specs = {"in_specs": (P("data"), P()), "out_specs": (P("data"), P("data"), P("data"), P())}
    sharded = jax.shard_map(step, mesh=mesh_of(data=4), **specs)
    y, _, *gradients = jax.jit(sharded)(x, weight)
    expected_y, _, *expected = step(x, weight, ghost=4)
    assert_close([y, gradients], [expected_y, expected])
    assert kernel_calls(sharded, x, weight) == 2
    mapped = jax.pmap(step, in_axes=(0, None))
    assert_close(mapped(split(x), weight)[0], split(expected_y))
    assert "@bnorm" in mapped.lower(split(x), weight).as_text()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("options", [{}, {"ghost": 2}], ids=str)
@pytest.mark.in_turns
def test_a_sharded_array_has_global_statistics_and_is_not_gathered(operands, kind, options):
    expected, mesh = step(*operands, **options), mesh_of(kind, data=2, model=2)
    specs = P("data", None, "model"), P("model"), P("data")
    placed = [
        jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(operands, specs, strict=True)
    ]
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda *arrays: step(*arrays, **options)).lower(*placed).compile()
        found = compiled(*placed)
    assert_close(found, expected)
    assert found[0].sharding.is_equivalent_to(placed[0].sharding, 3)
    assert "all-reduce" in compiled.as_text()
    # Only the running statistics, which every device holds whole.
    assert {*re.findall(r"(\[[\d,]+\])\S* all-gather", compiled.as_text())} <= {"[1,1,6]", "[6]"}
    assert "plain JAX operators" in bj.explain(placed[0])
    assert_close(
        bj.batch_norm(placed[0], training=True)[0], bj.batch_norm(operands[0], training=True)[0]
    )


def test_a_shard_map_over_only_some_axes(operands):
    x, weight, _ = operands
    specs = {"in_specs": P("data"), "out_specs": P("data"), "axis_names": {"data"}}
    sharded = jax.shard_map(lambda x: step(x, weight)[0], mesh=mesh_of(data=2, model=2), **specs)
    assert_close(jax.jit(sharded)(x), step(x, weight, ghost=8)[0])
    assert kernel_calls(sharded, x) == 0


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_other_platforms_get_plain_operators(operands, platform):
    lowered = jax.jit(step).trace(*operands).lower(lowering_platforms=(platform,))
    assert "custom_call" not in lowered.as_text()
    assert "f64" not in lowered.as_text()


def test_an_export_holds_no_kernel_and_takes_any_batch(operands):
    x, weight, _ = operands
    assert kernel_calls(step, x, weight) == 2
    assert "custom_call" not in jax.export.export(jax.jit(step))(x, weight).mlir_module()
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 9, 6"), x.dtype)
    for options in ({}, {"ghost": 1}):
        exported = jax.export.export(jax.jit(lambda *a: step(*a, **options)))(any_batch, weight)  # noqa: B023
        assert_close(exported.call(x[:5], weight), step(x[:5], weight, **options))


def test_an_unknown_version_of_the_ffi(operands, monkeypatch):
    x, weight, _ = operands
    expected = step(x, weight)
    assert "kernels" in bj.explain(x)
    monkeypatch.setattr(kernels, "_ffi_version", lambda: (1, 0))
    monkeypatch.setattr(kernels, "register_handler", kernels.register_handler.__wrapped__)
    with pytest.warns(UserWarning, match="FFI has version 1.0, and bnorm knows 0.3 to"):
        assert kernel_calls(lambda *a: step(*a), x, weight) == 0
    with pytest.warns(UserWarning, match="FFI"):
        assert_close(jax.jit(lambda *a: step(*a))(x, weight), expected)
    with pytest.warns(UserWarning, match="FFI"):
        assert "plain JAX operators, because XLA's FFI" in bj.explain(x)


@pytest.mark.parametrize(
    ("newest", "path"), [((0, 3), "CPU kernels"), ((0, 99), "has refused bnorm's handler")]
)
def test_a_later_minor_version_of_the_ffi_is_for_xla_to_accept(newest, path):
    code = f"""
        import numpy as np, bnorm.jax as bj
        bj.kernels._ffi_version = lambda: (0, 99)
        bj.kernels.backends.xla_jobs().VERSIONS = (0, 3), {newest}
        x = np.float32([[1], [3]])
        print(bj.explain(x), bj.batch_norm(x, training=True, eps=0)[0].tolist())
    """
    printed = engines.run_python(code)
    assert path in printed
    assert printed.endswith("[[-1.0], [1.0]]")


def test_renorm_on_the_plain_operators_that_stand_in_for_kernels(rng, monkeypatch):
    monkeypatch.setattr(paths, "reason_when_lowered", lambda _: "the platform is another")
    monkeypatch.setattr(promise, "FLOAT32_TOLERANCE", 1e-5)
    x = rng.normal(1, 2, (13, 3, 11)).astype(np.float32)
    with through_jax.in_place_of_numpy("auto"):
        promise.check(x, *promise.operands(rng, x), training=True, renorm=(1.5, 2.0))


def test_explain():
    x = jnp.ones((64, 32))
    assert "kernel:  interleaved" in bj.explain(x, activation="relu")
    assert "call:    inference on float32 (64, 32)" in bj.explain(x, training=False)
    assert "because backend is 'plain'" in bj.explain(x, backend="plain")
    assert "because axis_name joins" in bj.explain(x[:1], axis_name="data")


_STEP = """
    import jax, jax.numpy as jnp, bnorm.jax as bj
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    x = jnp.sin(jnp.arange(2.0**18)).reshape(-1, 64)
    norm = lambda x: bj.batch_norm(x, training=True, activation="relu")[0]
    events.clear()
    lowered = jax.jit(jax.grad(lambda x: (norm(x) ** 3).sum())).lower(x)
    compiled = lowered.compile()
    print("@bnorm" in lowered.as_text(), any("cache_hits" in event for event in events))
    print(compiled(x)[7].tobytes().hex())
"""


def test_the_compilation_cache_serves_another_process_with_other_threads(tmp_path):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (
        engines.run_python(_STEP, env=os.environ | cache | {"OMP_NUM_THREADS": n}).splitlines()
        for n in "21"
    )
    assert (first[0], second[0]) == ("True False", "True True")
    assert first[1] == second[1]


def test_the_switch_for_a_whole_process():
    printed = engines.run_python(_STEP, env=os.environ | {"BNORM_DISABLE": "1"})
    assert printed.startswith("False")


def test_an_executable_from_another_process_says_what_is_wrong():
    bj.batch_norm(jnp.ones((2, 2)), training=True)
    call = jax.ffi.ffi_call("bnorm", jax.ShapeDtypeStruct((2,), np.float32))
    with pytest.raises(Exception, match="lowered in another process"):
        call(jnp.ones(2), job=np.int64(12345)).block_until_ready()


def test_the_numpy_api_names_a_tracer():
    x = jnp.ones((4, 3))
    with pytest.raises(TypeError, match=r"^x is traced by JAX.*bnorm\.jax\.batch_norm"):
        jax.jit(lambda x: bnorm.forward(x, training=True))(x)
    with pytest.raises(TypeError, match=r"^weight is traced by JAX"):
        jax.grad(lambda w: bnorm.forward(x, weight=w, training=True))(x[0])
