"""No input reaches memory outside its arrays, and a call needs little beyond its outputs."""

import tracemalloc

import numpy as np
import pytest

import bnorm
from support import engines, promise, turns
from support.tensors import DTYPES, channels_last, guarded, padded, poisoned, same_bits

SHAPES = [
    (2, 1),
    (3, 5),
    (67, 3),
    (5, 33),
    (9, 3, 7),
    (2, 3, 257),
    (2, 2, 17),
    (4, 5, 16),
    (5, 3, 23),
]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_operand_ends_at_a_guard_page(cpu, share, rng, dtype, masked):
    def step(place, x, mask, dy, *parameters):
        mask = place(mask) if masked else None
        x, dy, *parameters = map(place, (x, dy, *parameters))
        options = {"residual": dy, "mask": mask, "activation": "relu"}
        out = place(poisoned(x.shape, dtype))
        y, saved = bnorm.forward(x, *parameters, training=True, out=out, **options)
        shapes = {"x": x.shape, "residual": x.shape, "weight": x.shape[1], "bias": x.shape[1]}
        buffers = {name: place(poisoned(shape, dtype)) for name, shape in shapes.items()}
        bnorm.backward(dy, saved, out=buffers)
        return y, *parameters[:2], *buffers.values()

    for shape in share([*SHAPES, (turns.length(300), 130)]):
        x = rng.normal(size=shape).astype(dtype)
        operands = (
            x,
            rng.random((shape[0], 1, *shape[2:])) < 0.9,
            *promise.operands(rng, x, dtype=dtype),
        )
        expected = step(np.copy, *operands)
        assert not any(np.isnan(result).any() for result in expected)
        for place in (guarded, lambda array: guarded(array, at_end=False)):
            assert all(map(same_bits, step(place, *operands), expected))


LARGE = {
    "planar": lambda x: x,
    "channels last": channels_last,
    "short planes": lambda x: x.reshape(512, -1, 4, 4),
    "padded rows": lambda x: padded(x.reshape(-1, 64)),
    "padded planes": padded,
    "cropped": lambda x: channels_last(x)[:, :, 1:, 1:],
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
}


@pytest.mark.parametrize("arrange", LARGE.values(), ids=LARGE)
def test_scratch_is_small_and_nothing_is_copied(rng, arrange):
    x = arrange(rng.standard_normal((16, 32, 96, 96), np.float32))
    y, dx, weight = np.empty_like(x), np.empty_like(x), np.ones(x.shape[1])

    def step():
        options = {"activation": "gelu", "residual": x, "out": y}
        _, saved = bnorm.forward(x, None, None, weight, training=True, **options)
        bnorm.backward(x, saved, wrt=("x", "weight"), out={"x": dx})

    with engines.forced(engines.SHIPPED):
        step()
        tracemalloc.start()
        try:
            step()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert 0 < peak < x.nbytes * 0.02


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tail_that_is_only_summed_stays_masked(rng, dtype):
    """There a load and its one use have the same mask, which invites the compiler to merge them."""
    for shape in ((2, 3, 257), (9, 3, 7), (67, 3)):
        x = rng.normal(size=shape).astype(dtype)
        results = [
            bnorm.backward(place(x), bnorm.forward(place(x), training=True)[1]).x
            for place in (np.copy, guarded)
        ]
        assert same_bits(*results)
