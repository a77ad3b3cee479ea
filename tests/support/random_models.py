"""Seeded small models, converted and folded, against their originals in float64.

Each converted one is also recomputed, checkpointed, cloned, patched and partly frozen.

python -m support.random_models COUNT [FIRST_SEED]
"""

import functools
import gc
import importlib.util
import random
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bnorm.torch as bt
from support import blocks, model_sources

# A channel without variance multiplies rounding errors by 300, and several may follow each other.
TOLERANCE = 1e-6
# At most one in this many models may be excused as ill-conditioned.
MODELS_PER_EXCUSE = 500
# PyTorch refuses these in a checkpoint, whether or not the model is converted.
_REFUSALS_OF_PYTORCH = ("none of output has requires_grad", "a view was created in no_grad mode")

_HOOKS = [
    lambda m, log: m.register_forward_hook(lambda _, __, y: log.append(y)),
    lambda m, log: m.register_forward_hook(lambda _, given, __: log.extend(given)),
    lambda m, log: m.register_forward_hook(lambda _, __, y: y * 0.5 + 0.1),
    lambda m, log: m.register_forward_pre_hook(lambda _, given: tuple(t - 0.1 for t in given)),
]
_PATCHED = [
    *((F, name) for name in ("relu", "silu", "hardtanh", "dropout", "batch_norm", "conv2d", "pad")),
    *((torch, name) for name in ("relu", "relu_", "tanh", "batch_norm")),
    *((torch.Tensor, name) for name in ("relu", "__add__")),
    *((cls, "forward") for cls in (nn.ReLU, nn.Identity, nn.BatchNorm2d, nn.Sequential)),
    (nn.Conv2d, "_conv_forward"),
]


def _classes(seed, folder):
    """From a real file, since `convert` reads a method's source."""
    (path := Path(folder, f"model_{seed}.py")).write_text(model_sources.source(seed))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _built(classes, seed, change=None):
    """Some of its modules are frozen or hooked, before or after the `change`."""
    torch.manual_seed(seed)
    model, rng = blocks.randomized(classes.Model([])), random.Random(seed)
    modules, is_first = [*model.modules()], rng.random() < 0.5
    if change and is_first:
        change(model)
    for module in modules:
        if rng.random() < 0.05:
            rng.choice(_HOOKS)(module, model.log)
        if rng.random() < 0.05:
            module.requires_grad_(False)
    for module in modules:
        module.is_held = isinstance(module, nn.BatchNorm2d) and rng.random() < 0.1
    if change and not is_first:
        change(model)
    return model


def _outcome(model, x, training, has_gradients, around=nullcontext, call=nn.Module.__call__):
    """All that a caller can see. Without "gradients" if autograd refuses the backward pass."""
    for module in model.train(training).modules():
        module.training = training and not module.is_held
    model.zero_grad()
    model.log.clear()
    torch.manual_seed(0)
    leaf = x.clone().requires_grad_(has_gradients)
    with torch.set_grad_enabled(has_gradients), around():
        y = call(model, given := leaf.clone())
    found = {"outputs": [t.detach().clone() for t in (y, given, *model.log)]}
    found["buffers"] = [buffer.clone() for buffer in model.buffers()]
    if y.requires_grad:
        try:
            y.backward(torch.randn(y.shape, dtype=y.dtype))
        except RuntimeError as error:
            if "inplace operation" not in str(error):
                raise
            return found | {"refusal": error}
    return found | {"gradients": [leaf.grad, *(p.grad for p in model.parameters())]}


def _assert_same(found, expected, parts, tolerance=TOLERANCE):
    for part in parts & expected.keys():
        assert part in found, found["refusal"]
        for got, wanted in zip(found[part], expected[part], strict=True):
            assert (got is None) == (wanted is None), part
            if wanted is not None:
                allowed = tolerance * (1 + wanted.abs().max().item())
                assert (got - wanted).abs().max() <= allowed, part


def _patched(owner, name):
    function = getattr(owner, name)

    @functools.wraps(function)
    def halved(*args, **kwargs):
        return function(*args, **kwargs) * 0.5

    return functools.partial(mock.patch.object, owner, name, halved)


def _checkpointed(use_reentrant):
    """The model gets a copy of its input, which it may change."""
    return lambda model, x: checkpoint(lambda t: model(t.clone()), x, use_reentrant=use_reentrant)


def _cloned(model):
    """A clone through `__dict__`, whose original would give NaN. They share their log."""
    twin = blocks.cloned(model)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(torch.nan if tensor.is_floating_point() else -1)
    return twin


def _frozen_in_part(model, seed, freeze):
    for child in model.children():
        norms = [m for m in child.modules() if isinstance(m, nn.BatchNorm2d)]
        if (seed := seed // 2) % 2 and all(norm.track_running_stats for norm in norms):
            freeze(child, norms)
    return model


def _freeze_by_hand(_, norms):
    for norm in norms:
        norm.requires_grad_(False).is_held = True


def _freeze_and_train(child, norms):
    """`_outcome` sets each module's mode itself, and so is told what `train` has left."""
    bt.freeze(child).train()
    for norm in norms:
        norm.is_held = not norm.training


def _in_other_ways(classes, seed, x):
    """Yield the outcomes of a training step of the converted model and of the original."""

    def step(model, *how):
        return _outcome(model, x, True, True, *how)

    def pair():
        return _built(classes, seed, bt.convert), _built(classes, seed)

    patch = _patched(*random.Random(seed).choice(_PATCHED))
    yield [step(model, patch) for model in pair()]
    yield [step(_cloned(model)) for model in pair()]
    freezers = _freeze_and_train, _freeze_by_hand
    yield [step(_frozen_in_part(m, seed, f)) for m, f in zip(pair(), freezers, strict=True)]
    # A checkpoint would not refuse a saved tensor that has changed, but give wrong gradients.
    if "refusal" in step(_built(classes, seed)):
        return
    # PyTorch's norms update twice, so the buffers are those from before the backward pass.
    converted, original = pair()
    found, expected = (
        step(m, nullcontext, _checkpointed(seed % 4 < 2)) for m in (converted, original)
    )
    if "refusal" not in expected:
        yield found | {"buffers": [*converted.buffers()]}, expected


def _is_ill_conditioned(classes, seed, x, training):
    """Whether the original disagrees with itself once the last bits of its parameters change."""
    original, nudged = _built(classes, seed), _built(classes, seed)
    with torch.no_grad():
        for parameter in nudged.parameters():
            parameter.mul_(1 + 1e-15 * torch.randn_like(parameter))
    found, expected = (_outcome(model, x, training, True) for model in (nudged, original))
    try:
        _assert_same(found, expected, {"outputs", "buffers", "gradients"}, TOLERANCE / 10)
    except AssertionError:
        return True
    return False


def _agree(found, expected, excuse):
    """Raise if they differ, unless `excuse()` is true. Return whether they agree."""
    try:
        _assert_same(found, expected, {"outputs", "buffers", "gradients"})
    except AssertionError:
        if not excuse():
            raise
        return False
    return True


def _check(seed, folder, counts):
    def excuse(training):
        is_excused = _is_ill_conditioned(classes, seed, x, training)
        counts["ill-conditioned"] += is_excused
        return is_excused

    classes = _classes(seed, folder)
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(2, model_sources.CHANNELS, 5, 4, dtype=torch.float64, generator=generator)
    x = x.contiguous(memory_format=torch.channels_last) if seed % 2 else x
    original, converted = _built(classes, seed), _built(classes, seed, bt.convert)
    for training, has_gradients, around in (
        *((t, g, nullcontext) for t in (True, False) for g in (True, False)),
        (True, True, nullcontext),  # This call can take shortcuts.
        (True, True, bt.recompute),
    ):
        try:
            expected = _outcome(original, x, training, has_gradients)
        except RuntimeError:  # Such as a view that was made without gradients, and is then changed.
            counts["refused by PyTorch"] += 1
            return
        if around is bt.recompute and "refusal" in expected:
            break
        found = _outcome(converted, x, training, has_gradients, around)
        if not _agree(found, expected, functools.partial(excuse, training)):
            return
    try:
        others = [*_in_other_ways(classes, seed, x)]
    except RuntimeError as error:
        if not any(words in str(error) for words in _REFUSALS_OF_PYTORCH):
            raise
        counts["refused by PyTorch in another way"] += 1
        others = []
    if not all(_agree(*pair, functools.partial(excuse, True)) for pair in others):
        return
    counts.update(bt.report(converted).counts)

    expected = _outcome(_built(classes, seed), x, False, False)
    for example in (None, x):
        folded = _built(classes, seed, bt.convert if seed % 3 else None).eval()
        bt.fold(folded, None if example is None else example.clone())
        _assert_same(_outcome(folded, x, False, False), expected, {"outputs"})
    counts["folded"] += bt.report(folded).counts.get("folded", 0)


def check(seeds):
    """How many norms had each status."""
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for seed in seeds:
            try:
                _check(seed, folder, counts)
            except Exception as error:
                error.add_note(f"The model of seed {seed}:\n{model_sources.source(seed)}")
                raise
    assert counts["ill-conditioned"] <= len(seeds) // MODELS_PER_EXCUSE, counts
    return counts


if __name__ == "__main__":
    gc.freeze()  # `fold` collects garbage, which would walk all of PyTorch for each model.
    count, first = map(int, [*sys.argv[1:], 0][:2])
    print(f"{count} models were right; their norms: {dict(check(range(first, first + count)))}")
