"""Each architecture against its original. Results are kept, for the tests and then the table."""

import copy
import math
from functools import cache, lru_cache
from typing import NamedTuple

import torch

import bnorm.torch as bt
from ecosystem import architectures, watching
from ecosystem.architectures import ARCHITECTURES, call, norms_of

# In "inference" there are no gradients, and so a converted norm may overwrite its input.
MODES = ("training", "eval", "inference")
# Some tensors are zero but for rounding, such as the gradient of a bias before a norm. So no tensor
# is measured against less than this share of the largest value of its kind.
SMALLEST_SCALE = 1e-4

_build = lru_cache(maxsize=1)(architectures.build)


class Comparison(NamedTuple):
    differences: dict[str, float]
    """For the outputs, the buffers and any gradients."""
    changed_types: list[str]
    has_same_keys: bool
    report: tuple
    input_bytes: dict[str, list[int]]
    """For each norm, the calls in the original."""
    kernel_calls: dict[str, list[watching.KernelCall]]
    """For each norm, the calls on bnorm's kernels in the converted copy."""
    regions: set[tuple[str, ...]]
    """The convolutions of each region that ran there."""

    def total_bytes(self):
        return sum(map(sum, self.input_bytes.values()))

    def fused_bytes(self):
        return sum(c.nbytes for each in self.kernel_calls.values() for c in each if c.is_fused)


class Folding(NamedTuple):
    difference: float
    removed: set[str]
    """The norms that are no longer in the model."""
    report: tuple


def _largest(tensor):
    """An infinity is left out, since models use those as masks."""
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def difference(actual, expected):
    """The largest error in any tensor, as a share of that tensor's largest value."""
    if [(t.shape, t.dtype) for t in actual] != [(t.shape, t.dtype) for t in expected]:
        return math.inf
    if not expected:  # Instance norms have no buffers.
        return 0.0
    floor = SMALLEST_SCALE * max(map(_largest, expected))
    assert floor > 0, "the original gives only zeros, so a comparison would show nothing"
    worst = 0.0
    for a, e in zip(actual, expected, strict=True):
        error = torch.where(a == e, 0, a.double() - e.double())
        if not error.isfinite().all():
            return math.inf
        worst = max(worst, _largest(error) / max(_largest(e), floor))
    return worst


def _step(model, example, mode):
    """The tensors that one step gives, by kind. Dropout draws the same numbers every time."""
    example = copy.deepcopy(example)
    inputs = [example.requires_grad_()] if isinstance(example, torch.Tensor) else []
    torch.manual_seed(3)
    with torch.set_grad_enabled(mode != "inference"):
        outputs = watching.tensors_in(call(model, example))
    results = {"outputs": [t.detach() for t in outputs], "buffers": list(model.buffers())}
    if mode != "inference":
        roots = [t for t in outputs if t.requires_grad]
        torch.autograd.backward(roots, [torch.randn(t.shape, dtype=t.dtype) for t in roots])
        leaves = *inputs, *model.parameters()
        results["gradients"] = [t.grad for t in leaves if t.grad is not None]
    return results


def _copy(model, mode="eval"):
    """The mode is set again, since a copy of torchvision's feature extractor forgets it."""
    return copy.deepcopy(model).train(mode == "training")


def _types(model):
    return {name: type(module) for name, module in model.named_modules()}


@cache
def compare(name, mode):
    model, example = _build(name)
    original, converted = _copy(model, mode), _copy(model, mode)
    # A copy of an `fx.GraphModule` has a class of its own, so types are taken from the same copy.
    types = _types(converted)
    bt.convert(converted, instance=True)
    with watching.norm_inputs(original) as input_bytes:
        expected = _step(original, example, mode)
    with (
        watching.kernel_calls(converted) as kernel_calls,
        watching.regions_run(converted) as regions,
    ):
        actual = _step(converted, example, mode)
    return Comparison(
        {kind: difference(actual[kind], expected[kind]) for kind in expected},
        sorted({name for name, _ in types.items() ^ _types(converted).items()}),
        list(converted.state_dict()) == list(original.state_dict()),
        bt.report(converted),
        dict(input_bytes),
        dict(kernel_calls),
        regions,
    )


@cache
def foldable(name):
    model, example = _build(name)
    return watching.foldable_norms(_copy(model), example)


@cache
def fold(name, with_example):
    """The outputs are compared on an input that `fold` has not seen."""
    model, example = _build(name)
    folded = _copy(model)
    bt.fold(folded, **({"example": example} if with_example else {}))
    other = architectures.draw_example(name, seed=4)
    actual, expected = (_step(m, other, "inference") for m in (folded, _copy(model)))
    return Folding(
        difference(actual["outputs"], expected["outputs"]),
        norms_of(model).keys() - norms_of(folded).keys(),
        bt.report(folded),
    )


def fused_share(names=ARCHITECTURES, mode="training"):
    """Of all bytes that enter the norms of these architectures."""
    comparisons = [compare(name, mode) for name in names]
    fused = sum(each.fused_bytes() for each in comparisons)
    return fused / sum(each.total_bytes() for each in comparisons)


def folded_count(name, with_example):
    """How many of the foldable norms `fold` removes."""
    return len(foldable(name) & fold(name, with_example).removed)


def folded_share(with_example):
    folded = sum(folded_count(name, with_example) for name in ARCHITECTURES)
    return folded / sum(len(foldable(name)) for name in ARCHITECTURES)
