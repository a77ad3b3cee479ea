"""The kernels that real calls can reach, found by asking the tiler, and a part that covers them."""

import itertools
import random
from dataclasses import replace

from benchmarks.plans import plan
from bnorm import activations
from bnorm.backends.triton.stages import Stages
from bnorm.core.activation import Function
from bnorm.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from bnorm.core.passes import Rule, Sweep
from support.primitives import every_primitive

DTYPES = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16, "float64": FLOAT64}
ACTIVATIONS = [None, *(getattr(activations, name)() for name in activations.NAMES)]
ACTIVATIONS.append(activations.trace(every_primitive))
BATCHES = (2, 31, 256, 2**15)
CHANNELS = (3, 24, 65, 256, 2048, 2**14)
PLANES = ((), (3,), (7, 7), (35, 35), (224, 224))
# Hugging Face's name for each network, the side of its images, and its activation.
NETWORKS = [
    ("ResNet", 224, "relu"),
    ("MobileNetV2", 224, "relu6"),
    ("EfficientNet", 300, "silu"),
    ("RegNet", 224, "relu"),
]


def _plans(shape, last, dtype, **options):
    """Training, inference and fine-tuning with fixed statistics."""
    for step, mode in itertools.product(("forward", "backward"), ("batch", "given")):
        yield plan(step, shape, last, dtype, mode=mode, **options)


def _rarer_plans(shape, last, dtype, **options):
    """Synchronized norms, `recompute`, online statistics, added gradients and `moments`."""
    forward, backward = (plan(s, shape, last, dtype, **options) for s in ("forward", "backward"))
    for part, whole in itertools.product(("reduce", "finish"), (forward, backward)):
        yield replace(whole, part=part, records=8)
    yield replace(forward, part="output")
    counted = forward.dtypes | {"count": FLOAT64}
    yield replace(forward, mode="online", dtypes=counted, skip_nonfinite=True)
    yield replace(backward, accumulate=frozenset({"dx", "dweight", "dbias"}))
    yield replace(forward, step="moments")


def _kernels(plans):
    return dict.fromkeys(launch.kernel for p in plans for launch in Stages(p).launches)


def _distinct_calls(dtype, mask):
    """One shape and layout for each set of forms that the tiler gives."""
    found = {}
    for batch, channels, plane, last, cropped in itertools.product(
        BATCHES, CHANNELS, PLANES, (False, True), (False, True)
    ):
        call = {"shape": (batch, channels, *plane), "last": last, "cropped": cropped}
        kernels = _kernels(_plans(**call, dtype=dtype, mask=mask))
        for kernel in kernels:
            found.setdefault((kernel.name, kernel.signature.form), call)
    return list({str(call): call for call in found.values()}.values())


def reachable():
    plans = (
        each
        for dtype, mask in itertools.product(DTYPES.values(), (False, True))
        for call in _distinct_calls(dtype, mask)
        for activation, residual in itertools.product(ACTIVATIONS, (False, True))
        for kind in (_plans, _rarer_plans)
        for each in kind(**call, dtype=dtype, mask=mask, activation=activation, residual=residual)
    )
    return [*_kernels(plans)]


def choices(kernel):
    """What sets a kernel apart, by name."""
    dtypes, form = dict(kernel.signature.dtypes), kernel.signature.form
    options = [o for each in kernel.options for o in (each if type(each) is tuple else [each])]
    functions = (o.activation if isinstance(o, Sweep) else o for o in options)
    return {
        "pass": " ".join([kernel.name, *(o.mode for o in options if isinstance(o, Rule))]),
        "family": form.family,
        # A block's height follows from this and the other choices.
        "block": f"{form.block[1]} wide on {form.warps} warps",
        "vector": form.vector,
        "dtype": next(name for name, dtype in DTYPES.items() if dtype == dtypes["x"]),
        "activation": next((f.name for f in functions if isinstance(f, Function)), None),
        "residual": not dtypes.keys().isdisjoint({"residual", "dresidual"}),
        "mask": "mask" in dtypes and ("by row" if form.mask_per_row else "by value"),
        "wide": form.wide,
        "row axes": form.row_axes,
    }


def covering(kernels, together):
    """Few of the kernels, among which every `together` choices that meet at all also meet."""
    # In the order that they were found, the plainest kernels would always come first.
    shuffled = random.Random(0).sample(kernels, len(kernels))
    left = {k: {*itertools.combinations(choices(k).items(), together)} for k in shuffled}
    chosen, covered = [], set()
    # Greedy: each round takes the kernels that still add at least so many combinations.
    for least in range(max(map(len, left.values())), 0, -1):
        for kernel, combinations in left.items():
            if len(combinations) >= least:
                combinations -= covered
            if len(combinations) >= least:
                chosen.append(kernel)
                covered |= combinations
    return chosen


def _norm_shapes(family, side):
    import torch
    import transformers

    with torch.device("meta"):
        model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")())
        shapes = set()
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.register_forward_hook(lambda m, x, y: shapes.add(tuple(y.shape[1:])))
        model.eval()(torch.empty(1, 3, side, side))
    return sorted(shapes)


def of_networks():
    """Every layer, alone and with what `convert` can fuse to it."""
    plans = (
        each
        for family, side, name in NETWORKS
        for shape in _norm_shapes(family, side)
        for batch, last, dtype in itertools.product((8, 128), (False, True), (FLOAT32, BFLOAT16))
        for activation in (None, getattr(activations, name)())
        for residual in ((False, True) if name == "relu" or not activation else (False,))
        for step, mode in (("forward", "batch"), ("backward", "batch"), ("forward", "given"))
        for each in [
            plan(
                step,
                (batch, *shape),
                last,
                dtype,
                mode=mode,
                activation=activation,
                residual=residual,
            )
        ]
    )
    return [*_kernels(plans)]
