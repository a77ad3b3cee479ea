"""A region's factors, leaks and residuals, against the reference and at guard pages."""

import numpy as np
import pytest

from bnorm import activations, backends
from bnorm.core.convolutions import Depthwise, Pointwise, Window
from bnorm.core.dtypes import FLOAT32, FLOAT64, in_plan
from bnorm.core.options import DEFAULT
from bnorm.core.passes import Rule
from bnorm.core.plan import Host
from bnorm.core.region import Link, Region
from support import turns
from support.tensors import guarded, same_bits

LEAKY, RELU6 = activations.leaky_relu().function, activations.relu6().function
CONVOLUTIONS = [None, None, Pointwise(19), Depthwise((Window(3, 2, 1, 1, 1), Window(2)))]


def draw(rng, dtype):
    """A region that ends with any of the further steps, and its inputs."""
    shape = [(5, 3, 17, 18), (6, 37, 3, 4), (4, 16, 9, 2), (150, 20, 1, 2)][rng.integers(4)]
    convolution = CONVOLUTIONS[rng.integers(len(CONVOLUTIONS))]
    has_factor, has_residual, has_leak, first, has_norm, is_last, ghosts = rng.random(7) < 0.6
    options = DEFAULT._replace(ghost=2 if ghosts and not convolution else None)
    own, other = (
        Rule("batch", options) if options.ghost or rng.random() < 0.7 else Rule("given", DEFAULT)
        for _ in "ab"
    )
    last = Link(
        own,
        bool(has_residual),
        LEAKY if has_leak else rng.choice([None, RELU6]),
        None,
        bool(has_factor),
        bool(first),
    )
    links = (Link(Rule("batch", DEFAULT), False, LEAKY, convolution), last)[not convolution :]
    layouts, other = [bool(is_last)] * 2, other if has_residual and has_norm else None
    region = Region("forward", shape, links, {}, *layouts, residual_norm=other)

    sizes = {"x": shape} | ({"residual": region.shapes[-1]} if has_residual else {})
    for n, norm in enumerate(region.norms):
        names = ["mean", "var", "weight", "bias"] * bool(norm)
        names += ["leak"] * (n < len(links) and links[n].activation == LEAKY)
        sizes |= {f"{name}{n}": region.shapes[n][1] for name in names}
    if has_factor:
        sizes[f"factor{len(links) - 1}"] = shape[0]
    if convolution:
        sizes["kernel0"] = region.shapes[1][1], getattr(convolution, "taps", shape[1])
    given = {
        n: rng.uniform(0.5 if "var" in n else -1, 2, size).astype(dtype)
        for n, size in sizes.items()
    }
    dtypes = {name: in_plan(np.dtype(dtype)) for name in given if name != "residual"}
    return Region("forward", shape, links, dtypes, *layouts, residual_norm=other), given


def both_passes(region, given, dy, backend, threads=2):
    def placed(array):
        if array.ndim < 4 or not region.x_is_channels_last:
            return guarded(array)
        return np.moveaxis(guarded(np.ascontiguousarray(np.moveaxis(array, 1, -1))), -1, 1)

    learned = [n for n in given if not n.startswith(("mean", "var", "factor"))]
    if not (region.links[-1].activates_the_sum or region.residual_norm):
        learned = [name for name in learned if name != "residual"]
    results = {f"d{n}": np.full_like(given[n], np.nan) for n in learned} | {"y": dy * np.nan}
    named = given | results | {"dy": dy, "kept": np.zeros(region.kept_bytes, np.uint8)}
    named = {name: placed(array) for name, array in named.items()}
    named |= {f"{name}{n}": 0.25 for name in ("eps", "momentum") for n in range(3)}
    gradients = {f"d{name}": region.dtypes["x"] for name in learned}
    for each in (region, region.for_backward(gradients)):
        backends.bind(each, backend, Host(threads))(*map(named.get, each.operands))
    return {name: named[name] for name in (*results, *given)}


@pytest.mark.parametrize("seed", range(turns.amount(8, 200)))
def test_random_regions_agree_with_the_reference(engine, seed):
    rng = np.random.default_rng(seed)
    dtype, tol = (FLOAT32, 2e-5) if seed % 4 else (FLOAT64, 1e-11)
    region, given = draw(rng, dtype)
    dy = rng.normal(size=region.shapes[-1]).astype(dtype)
    actual, expected = (both_passes(region, given, dy, name) for name in ("cpu", "reference"))
    alone = both_passes(region, given, dy, "cpu", threads=1)
    for name, array in expected.items():
        size = np.abs(array).max() + np.sqrt(dy.size / array.size)
        np.testing.assert_allclose(actual[name], array, 0, tol * size, err_msg=name)
        assert same_bits(actual[name], alone[name]), name
