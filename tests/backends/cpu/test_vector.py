"""The vector layer's own conversions and transcendental functions, on every instruction set."""

import ctypes

import numpy as np
import pytest

from bnorm.backends.vector import Module, Pointer
from bnorm.backends.vector.jit import host_targets
from bnorm.core.dtypes import in_plan
from bnorm.core.term import PRIMITIVES, TRANSCENDENTALS, apply
from support.tensors import BFLOAT16, guarded

pytestmark = pytest.mark.parametrize("target", host_targets().values(), ids=host_targets())


def mapped(target, values, dtype, function=lambda v: v):
    values, results = guarded(values), guarded(np.empty(len(values), dtype))
    module = Module(target)
    with module.function("map", 3) as b:
        source = Pointer.at(b.arguments[0], in_plan(values.dtype))
        destination = Pointer.at(b.arguments[1], in_plan(results.dtype))
        for vectors in (b.whole_vectors, b.tail):
            with vectors(b.value(0), b.arguments[2], 16) as at:
                destination[at] = function(source[at])
    code = module.compile()
    call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(code.addresses["map"])
    call(values.ctypes.data, results.ctypes.data, len(values))
    return results


def assert_same_numbers(actual, expected):
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), ~numbers)
    assert actual[numbers].tobytes() == expected[numbers].tobytes()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("loops", [("whole_vectors", "tail"), ("masked_vectors",)], ids="+".join)
def test_the_last_vector_stores_exactly_its_lanes(target, dtype, loops):
    module = Module(target)
    with module.function("copy", 3) as b:
        source, destination = (Pointer.at(a, in_plan(np.dtype(dtype))) for a in b.arguments[:2])
        for loop in loops:
            start = [] if loop == "masked_vectors" else [b.value(0)]
            with getattr(b, loop)(*start, b.arguments[2], 16) as at:
                destination[at] = source[at]
    code = module.compile()
    copy = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(code.addresses["copy"])
    values = np.arange(1, 49, dtype=dtype)
    for count in range(34):
        copied = np.zeros_like(values)
        copy(values.ctypes.data, copied.ctypes.data, count)
        np.testing.assert_array_equal(copied, np.where(values <= count, values, 0))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_conversions_are_bit_exact(target, rng, dtype):
    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        exact = every.astype(np.float32)
        assert_same_numbers(mapped(target, every, np.float32), exact)
        ties = (exact[:-1] / 2 + exact[1:] / 2).view(np.uint32)
        bits = [ties - 1, ties, ties + 1, rng.integers(0, 2**32, 100_003, np.uint32)]
        values = np.concatenate(
            [
                exact,
                np.float32([65519.99, 65520]),
                np.int32([-1, 2**31 - 1]).view("f4"),
                *(b.view("f4") for b in bits),
            ]
        )
        values.view(np.uint32)[np.isnan(values)] |= 1 << 22
        assert_same_numbers(mapped(target, values, dtype), values.astype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", TRANSCENDENTALS)
def test_relative_accuracy_over_the_whole_range(target, rng, name, dtype):
    info = np.finfo(dtype)
    magnitudes = np.exp(
        rng.uniform(np.log(info.smallest_subnormal), np.log(info.max) - 1e-3, 20000)
    )
    special = [0, 1, info.max, np.inf, np.nan]
    positive = np.concatenate(
        [magnitudes, rng.uniform(0, 8, 40000), rng.uniform(0, 750, 9999), special]
    )
    values = np.concatenate([positive, -positive]).astype(dtype)
    actual = mapped(target, values, dtype, lambda v: apply(name, v))
    with np.errstate(all="ignore"):
        exact = PRIMITIVES[name](values.astype(np.float64))
    # Exponentials reach infinity half an octave early, and are 0 where they would be subnormal.
    early = np.isinf(actual) & (exact > float(info.max) / 1.42)
    rtol, atol = (5e-7 if dtype == np.float32 else 1e-13), float(info.smallest_normal)
    np.testing.assert_allclose(actual[~early], exact[~early], rtol=rtol, atol=atol)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_sigmoid_reaches_its_ends_exactly(target, rng, dtype):
    far = rng.uniform(40, 900, 1000)
    values = np.concatenate([[0, -1e4], far]).astype(dtype)
    actual = mapped(target, values, dtype, lambda v: apply("sigmoid", v))
    assert actual.tolist() == [0.5, 0] + [1] * len(far)
