"""`glsl.program`, on a real driver."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bnorm
from bnorm import activations, glsl, ops
from bnorm.core.term import PRIMITIVES, TRANSCENDENTALS
from support import gl, promise
from support.primitives import every_primitive

both = pytest.mark.parametrize("packed", [True, False])
IDENTITY = {"mean": np.float32(0), "inv_std": np.float32(1)}


def mapped(x, activation, packed):
    gl.need_driver()
    shapes = {"mean": (), "inv_std": ()}
    program = glsl.program(x.shape, shapes, axis=0, activation=activation, packed=packed)
    return gl.run(program, {"x": x, **IDENTITY})


@both
@settings(max_examples=60)
@given(st.lists(st.sampled_from([1, 2, 3, 4, 5, 9]), min_size=1, max_size=6), st.integers(0, 2**32))
def test_each_operand_broadcasts_on_its_own(packed, shape, seed):
    gl.need_driver()
    rng = np.random.default_rng(seed)
    axis = int(rng.integers(len(shape)))

    def operand(low, high):
        sizes = [n if rng.random() < 0.5 else 1 for n in shape][rng.integers(len(shape) + 1) :]
        if len(sizes) == 1 or rng.random() < 0.3:
            along = [n if a == axis else 1 for a, n in enumerate(shape)]
            return (values := np.float32(rng.uniform(low, high, shape[axis]))), values.reshape(
                along
            )
        return (np.float32(rng.uniform(low, high, sizes)),) * 2

    x = np.float32(1000 + rng.normal(size=shape))
    spread = rng.choice(["var", "inv_std"])
    pairs = {"mean": operand(999, 1001), spread: operand(0.5, 2)}
    pairs |= {name: operand(-2, 2) for name in ("weight", "bias") if rng.random() < 0.7}
    for name, values in (("residual", np.float32(rng.normal(size=shape))), ("mask", x > 999.5)):
        if rng.random() < 0.4:
            pairs[name] = (values[tuple(slice(rng.choice([1, 9])) for _ in shape)],) * 2
    shapes = {name: pair[0].shape for name, pair in pairs.items()}
    program = glsl.program(shape, shapes, axis=axis, packed=packed, eps=0.25)
    y = gl.run(program, {"x": x} | {name: pair[0] for name, pair in pairs.items()})

    p = {"weight": 1, "bias": 0, "residual": 0, "mask": 1}
    p |= {name: promise.wide(pair[1]) for name, pair in pairs.items()}
    xhat = (x - p["mean"]) * (p["inv_std"] if "inv_std" in p else (p["var"] + 0.25) ** -0.5)
    exact = (xhat * p["weight"] + p["bias"] + p["residual"]) * p["mask"]
    scale = abs(p["weight"]) * (1 + abs(xhat)) + abs(p["bias"]) + abs(p["residual"])
    promise.assert_within("y", y, exact, 1e-5 * scale)
    for name in {"var", "inv_std", "weight", "bias", "residual", "mask"} - pairs.keys():
        assert name not in program.fragment


@both
@pytest.mark.parametrize("name", activations.BUILT_IN)
def test_every_activation(rng, packed, name):
    x = np.float32([*rng.normal(0, 4, 500), 0, 3, -3, 6, 50, -50, 100, -100, 1e15, -1e15])
    exact = activations.BUILT_IN[name](x)
    promise.assert_within(
        "y", mapped(x, activations.BUILT_IN[name], packed), exact, 1e-5 * (1 + abs(exact))
    )


@both
def test_your_own(rng, packed):
    x = np.float32(rng.uniform(0.1, 3, 99))
    for function in (every_primitive, lambda v: ops.where(v > 1, -np.inf, -v - -2), lambda v: 7):
        exact = activations.trace(function)(x)
        np.testing.assert_allclose(mapped(x, function, packed), exact, 1e-5, 1e-5)


@pytest.mark.parametrize("name", sorted(set(TRANSCENDENTALS) - {"exp", "log"}))
def test_functions_keep_their_digits_near_zero(name):
    x = np.float32(np.outer([-1, 1], np.geomspace(1e-15, 0.9, 200))).ravel()
    exact = PRIMITIVES[name](x.astype(float))
    np.testing.assert_allclose(mapped(x, getattr(ops, name), True), exact, 1e-5)


def test_indices_are_exact_beyond_two_to_the_24():
    gl.need_driver()
    shape = (2**24 // 7 + 1000, 7)
    program = glsl.program(shape, {"mean": (7,), "inv_std": ()}, packed=False)
    arrays = {"x": np.zeros(shape, np.float32), "mean": -np.arange(7), "inv_std": 1}
    assert np.all(gl.run(program, arrays) == np.arange(7))


def test_packing():
    texture = glsl.program((2, 3, 5), {"mean": 3, "var": 3}).textures["x"]
    x = np.arange(1, 31).reshape(2, 3, 5)
    texels = texture.pack(x)
    assert texels.shape == (texture.height, texture.width, 4) == (3, 4, 4)
    assert texels[0].tolist() == [[1, 2, 3, 4], [5, 0, 0, 0], [6, 7, 8, 9], [10, 0, 0, 0]]
    assert np.array_equal(texture.unpack(texels.tobytes()), x)
    with pytest.raises(ValueError, match=r"x has shape \(3, 5\)"):
        texture.pack(x[0])
    with pytest.raises(ValueError, match="texels has 16 values"):
        texture.unpack(texels[0])


@pytest.mark.parametrize(
    ("shape", "changes", "message"),
    [
        ((2, 3, 4), {"bias": (2, 4)}, r"bias has shape \(2, 4\), which does not broadcast"),
        ((2, 3, 4), {"weight": (4,)}, "weight has shape .* 3 channels on axis 1"),
        ((2, 3, 4), {"residual": (3,)}, "residual has shape"),
        ((2, 3, 4), {"inv_std": ()}, "exactly one of"),
        ((2, 3, 4), {"mean": None}, "shape of mean is None"),
        ((2, 3, 4), {"gain; }": ()}, "shapes has 'gain"),
        ((0, 3), {}, "cannot be empty"),
        ((2**29, 3), {}, "take it in parts"),
    ],
)
def test_refusals(shape, changes, message):
    with pytest.raises(ValueError, match=message):
        bnorm.glsl.program(shape, {"mean": (3,), "var": (3,)} | changes)
