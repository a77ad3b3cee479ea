"""The kernels that real calls can reach, found by asking the tiler, and a part that covers them."""

import itertools
import math
import random
from dataclasses import replace
from unittest import mock

import torch

import bnorm.torch as bt
from bnorm import activations, backends
from bnorm.backends.triton.backward import Parameters
from bnorm.backends.triton.stages import Stages
from bnorm.core import sizes
from bnorm.core.activation import Function
from bnorm.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from bnorm.core.formulas import Statistics
from bnorm.core.options import ANY_LIMITS, Options
from bnorm.core.passes import Rule, Sweep
from bnorm.core.plan import FURTHER
from bnorm.core.region import Link, Region
from bnorm.torch.options import Act
from support.plans import plan, rebatched
from support.primitives import every_primitive

DTYPES = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16, "float64": FLOAT64}
ACTIVATIONS = [None, *(getattr(activations, name)() for name in activations.NAMES)]
ACTIVATIONS.append(activations.trace(every_primitive))
BATCHES = (2, 31, 256, 2**15)
CHANNELS = (3, 24, 65, 256, 2048, 2**14)
PLANES = ((), (3,), (7, 7), (35, 35), (224, 224))
# What `convert` has backward use where PyTorch would keep the activation's output.
OF_OUTPUTS = [
    Act(name, (1.0,) * (name == "elu")).of_output().resolved()
    for name in ("tanh", "sigmoid", "elu", "selu")
]
# Hugging Face's name for each network, the side of its images, and its settings.
NETWORKS = [
    ("ResNet", 224, {}),
    ("MobileNetV2", 224, {}),
    ("EfficientNet", 300, {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}),
    ("RegNet", 224, {}),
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
    yield replace(
        forward, mode="online", dtypes=counted, options=Options(online=True, skip_nonfinite=True)
    )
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


def _options(dtype):
    """Each set of options, with the kind of plans that take it."""
    for activation, residual in itertools.product(ACTIVATIONS, (False, True)):
        options = {"activation": activation, "residual": residual}
        yield from ((kind, options) for kind in (_plans, _rarer_plans))
        if activation and residual:
            yield _plans, options | {"z": True}
        if dtype.itemsize == 2 and residual:
            yield _plans, options | {"others": FLOAT32}


def _family_plans(call):
    """`ghost` and `renorm` change no sweep but for its bounds, and so meet only one activation."""
    ghost = call["shape"][0] // 4 + 1
    for options in (
        Options(ghost=ghost),
        Options(renorm=ANY_LIMITS),
        Options(ghost=ghost, renorm=ANY_LIMITS),
    ):
        for step in ("forward", "backward"):
            yield plan(step, **call, activation=activations.relu(), options=options)
    yield plan("forward", **call, options=Options(ghost=ghost, pooled=True))


def _gated_plans(call):
    """A frozen norm with a ReLU."""
    for residual in (False, True):
        options = {"mode": "given", "residual": residual, "gate": True}
        yield plan("forward", **call, activation=activations.relu(), **options)
        yield plan("backward", **call | {"mask": False}, **options)


def _further_plans(call):
    """A region's last link, with each of its further steps and with all of them."""
    (samples, channels, *plane), dtype, norm = (
        call["shape"],
        call["dtype"],
        Rule("batch", Options()),
    )
    if call["mask"] or call["cropped"]:
        return
    relu, leaky = activations.relu().function, activations.leaky_relu().function
    for link, other in (
        (Link(norm, True, relu, has_factor=True), None),
        (Link(norm, False, leaky), None),
        (Link(norm, True, relu, activates_first=True), None),
        (Link(norm, True, relu), norm),
        (Link(norm, True, leaky, has_factor=True), norm),
    ):
        own = [
            "x",
            "weight0",
            *["factor0"] * link.has_factor,
            *["leak0"] * (link.activation == leaky),
        ]
        shape, layouts = (samples, channels, math.prod(plane), 1), [call["last"]] * 2
        forward = Region("forward", shape, (link,), dict.fromkeys(own, dtype), *layouts)
        forward = replace(forward, reads_y=link.activation == relu, residual_norm=other)
        learned = [f"d{name}" for name in (*own, "residual") if name != "factor0"]
        for region in (forward, forward.for_backward(dict.fromkeys(learned, dtype))):
            for number in region.last_norms:
                named = region.operands_of_norm(number)
                yield region.plan_of_norm(number, {n: region.dtype_of(named[n]) for n in named})


def reachable(period=1):
    """With a `period`, each call meets one in so many sets of options, and the next the next."""
    kernels, turns = {}, itertools.cycle(range(period))
    for dtype, mask in itertools.product(DTYPES.values(), (False, True)):
        for call in _distinct_calls(dtype, mask):
            call = call | {"dtype": dtype, "mask": mask}
            for kind, options in itertools.islice(_options(dtype), next(turns), None, period):
                kernels |= _kernels(kind(**call, **options))
            of_outputs = (
                plan("backward", **call, activation=a, residual=True, z=True) for a in OF_OUTPUTS
            )
            kernels |= _kernels(of_outputs) | _kernels(_gated_plans(call))
            kernels |= _kernels(_family_plans(call)) | _kernels(_further_plans(call))
    return [*kernels]


def _renorms(option):
    if isinstance(option, Parameters):
        return option.saved_fields > len(Statistics._fields)
    return isinstance(option, Rule) and option.options.renorm is not None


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
        "z": "z" in dtypes,
        "gate": "gate" in dtypes,
        "further": " ".join(name for name in FURTHER if name in dtypes),
        "mixed": any(dtypes.get(name, dtypes["x"]) != dtypes["x"] for name in ("y", "dy")),
        "mask": "mask" in dtypes and ("by row" if form.mask_per_row else "by value"),
        "wide": form.wide,
        "row axes": form.row_axes,
        "runs": form.has_runs,
        "renorm": any(map(_renorms, options)),
    }


def covering(kernels, together, given=()):
    """Few of the kernels, among which every `together` choices that meet at all also meet.

    They start with those that are `given`.
    """

    def combinations_of(kernel):
        return {*itertools.combinations(choices(kernel).items(), together)}

    # In the order that they were found, the plainest kernels would always come first.
    shuffled = random.Random(0).sample(kernels, len(kernels))
    left = {k: combinations_of(k) for k in shuffled}
    chosen, covered = [*given], set().union(*map(combinations_of, given))
    # Greedy: each round takes the kernels that still add at least so many combinations.
    for least in range(max(map(len, left.values())), 0, -1):
        for kernel, combinations in left.items():
            if len(combinations) >= least:
                combinations -= covered
            if len(combinations) >= least:
                chosen.append(kernel)
                covered |= combinations
    return chosen


def _converted_plans(family, side, settings):
    """Those that a converted network asks for in training and inference. No kernel runs."""
    import transformers

    plans = []
    config = getattr(transformers, f"{family}Config")(**settings)
    model = bt.convert(getattr(transformers, f"{family}Model")(config))
    images = torch.zeros(2, 3, side, side)

    def bind(plan, backend, host):
        return sizes.later(lambda plan: plans.append(plan) or (lambda *operands: None), plan)

    with mock.patch.object(backends, "bind", bind):
        model.train()(images).last_hidden_state.sum().backward()
        with torch.no_grad():
            model.eval()(images)
    return plans


def of_networks():
    plans = [p for network in NETWORKS for p in _converted_plans(*network)]
    variants = itertools.product(plans, [64], (False, True), (FLOAT32, BFLOAT16))
    return [*_kernels(itertools.starmap(rebatched, variants))]
