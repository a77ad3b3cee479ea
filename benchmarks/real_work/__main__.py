"""Prints a page of results, or some of its parts."""

import argparse
import itertools
import multiprocessing
import statistics
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from benchmarks.pages import Part, Row, figure, print_parts
from benchmarks.processes import Timing
from benchmarks.real_work import chains, family, gpu_host, layers, models, whole_models
from bnorm.backends.cpu import settings
from bnorm.utilities import system


def _ms(seconds: float) -> str:
    return figure(seconds * 1e3)


def _us(seconds: float) -> str:
    return f"{seconds * 1e6:.0f}"


def _ratios(ratios: Iterable[float]) -> list[str]:
    return [f"{ratio:.2f}" for ratio in ratios]


def _faults(timings: Iterable[Timing]) -> str:
    return ", ".join(f"{timing.faults:.0f}" for timing in timings)


def _means(rows: Iterable[Iterable[float]]) -> list[str]:
    """The geometric mean of each column."""
    return _ratios(map(statistics.geometric_mean, zip(*rows, strict=True)))


def _models(cases: list[models.Case], trains: bool, rounds: int) -> Iterator[Row]:
    yield (
        "Model",
        "PyTorch (ms)",
        "Converted (ms)",
        "Speed-up (x)",
        "Its quartiles",
        "Page faults of each",
    )
    ratios = []
    for case in cases:
        theirs, ours = whole_models.compare(case, trains, rounds)
        low, middle, high = ours.ratios
        ratios.append(middle)
        spread, faults = f"{low:.2f} to {high:.2f}", _faults([theirs, ours])
        yield case, _ms(theirs.seconds), _ms(ours.seconds), f"{middle:.2f}", spread, faults
    yield "Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}", "", ""


def training(rounds: int) -> Iterator[Row]:
    """Training steps at small sizes"""
    return _models(models.TRAINING, True, rounds)


def inference(rounds: int) -> Iterator[Row]:
    """Inference on one sample, without folding"""
    return _models(models.INFERENCE, False, rounds)


def _beside_deleted_norms(cases: list[models.Case], rounds: int) -> Iterator[Row]:
    yield "Model", "PyTorch (ms)", "Converted (x)", "Norms deleted (x)", "Page faults of each"
    ratios = []
    for case in cases:
        timings = whole_models.compare(case, True, rounds, ("original", "converted", "deleted"))
        ratios.append([timing.ratios[1] for timing in timings[1:]])
        yield case, _ms(timings[0].seconds), *_ratios(ratios[-1]), _faults(timings)
    yield "Geometric mean", "", *_means(ratios), ""


def depthwise_training(rounds: int) -> Iterator[Row]:
    """Training steps of depthwise networks: speed-ups over PyTorch"""
    return _beside_deleted_norms(models.DEPTHWISE, max(rounds // 3, 2))


def dense_training(rounds: int) -> Iterator[Row]:
    """Training steps of dense networks: speed-ups over PyTorch"""
    return _beside_deleted_norms(models.DENSE, max(rounds // 2, 2))


def depthwise_inference(rounds: int) -> Iterator[Row]:
    """Inference of depthwise networks: speed-ups over PyTorch with its norms folded"""
    ours = "Converted (x)", "Converted and folded (x)"
    yield "Model", "PyTorch, folded (ms)", *ours, "Page faults of each"
    ratios = []
    for model, batch in itertools.product(models.DEPTHWISE[::2], (1, 16)):
        case = model._replace(shape=(batch, *model.shape[1:]), channels_last=False)
        for layout in (case, case._replace(channels_last=True)):
            variants = "folded", "converted", "converted, folded"
            timings = whole_models.compare(layout, False, max(rounds // 3, 2), variants)
            ratios.append([timing.ratios[1] for timing in timings[1:]])
            yield layout, _ms(timings[0].seconds), *_ratios(ratios[-1]), _faults(timings)
    yield "Geometric mean", "", *_means(ratios), ""


def depthwise_layers(rounds: int) -> Iterator[Row]:
    """A chain's training step on real layers at batch 16: speed-ups over PyTorch"""
    least_gain = "The chain over norms fused alone, in its worst layer (x)"
    yield "Layers", "Norms fused alone (x)", "As a chain (x)", least_gain
    for layout in ("first", "last"):
        everything = []
        for network in chains.NETWORKS:
            found = chains.layers_of(network)
            ratios = [
                chains.speed_ups(layer, layout == "last", max(rounds // 5, 1)) for layer in found
            ]
            everything += ratios
            least = min(as_chain / alone for alone, as_chain in ratios)
            name = f"{len(found)} of {network.partition(':')[2]}, channels {layout}"
            yield name, *_means(ratios), f"{least:.2f}"
        yield f"Geometric mean, channels {layout}", *_means(everything), ""


def first_step(rounds: int) -> Iterator[Row]:
    """The pause at a model's first step"""
    yield "Model", "With an empty cache (s)", "In a later process (s)"
    for case in models.FIRST_STEP:
        yield case, *(f"{seconds:.2f}" for seconds in whole_models.pauses(case))


def new_shapes(rounds: int) -> Iterator[Row]:
    """Norm and ReLU on a shape never seen before"""
    yield "Shapes", "Use", "PyTorch (us)", "bnorm (us)", "Speed-up (x)", "Over a known shape (us)"
    for name, shape in layers.CHANGING_SHAPES.items():
        for use in ("step", "eval"):
            theirs, ours, extra = layers.new_shapes(shape, use == "step", 8 * rounds)
            yield name, use, _us(theirs), _us(ours), f"{theirs / ours:.2f}", _us(extra)


def outside_kernels(rounds: int) -> Iterator[Row]:
    """What a norm and its activation add to a model's forward and backward pass"""
    ours = "bnorm's kernels (us)", "bnorm outside its kernels (us)"
    yield "Model", "PyTorch (us)", *ours, "An empty autograd function (us)"
    case = models.Case("torchvision:mnasnet0_5", (4, 3, 96, 96))
    yield case, *map(_us, layers.time_outside_kernels(case, 4 * rounds))


def special_steps(rounds: int) -> Iterator[Row]:
    """Steps of norm and ReLU on few rows, and with a frozen norm"""
    yield "Case", "PyTorch (ms)", "bnorm (ms)", "Speed-up (x)"
    cases = [(shape, False, False) for shape in layers.FEW_ROWS]
    for shape, last, frozen in cases + [(*case, True) for case in layers.FROZEN]:
        *seconds, ratio = layers.one_step(shape, last, frozen, rounds)
        name = f"{shape}{', channels last' * last}{', frozen' * frozen}"
        yield name, *map(_ms, seconds), f"{ratio:.2f}"


def gradient_penalty(rounds: int) -> Iterator[Row]:
    """A critic's step with a gradient penalty"""
    yield (
        "Case",
        "PyTorch (ms)",
        "bnorm (ms)",
        "Speed-up (x)",
        "PyTorch keeps (MB)",
        "bnorm keeps (MB)",
    )
    for activation in (nn.LeakyReLU, nn.SiLU):
        for shape in ((8, 3, 32, 32), (32, 3, 128, 128)):
            theirs, ours, ratio, *kept = layers.gradient_penalty(activation, shape, rounds)
            sizes = (figure(size / 1e6) for size in kept)
            yield f"{activation.__name__}, {shape}", _ms(theirs), _ms(ours), f"{ratio:.2f}", *sizes


def issuing(rounds: int) -> Iterator[Row]:
    """The host's time to issue one step to a GPU"""
    yield "Shape", "Driver", "bnorm (us)", "An empty autograd function (us)"
    driver = "real" if torch.cuda.is_available() else "a stand-in that runs nothing"
    with multiprocessing.get_context("spawn").Pool(1) as process:
        for shape in gpu_host.SHAPES:
            yield shape, driver, *map(_us, process.apply(gpu_host.seconds, [shape]))


def converting(rounds: int) -> Iterator[Row]:
    """`convert` on one long `forward`"""
    yield "Norms", "Time (s)"
    for norms in (50, 200, 800):
        yield norms, f"{layers.converting(norms):.2f}"


def _layout(shape: layers.Shape, last: bool) -> str:
    return f"{shape}{', channels last' * last}"


def ghost(rounds: int) -> Iterator[Row]:
    """`ghost`: speed-ups of a step with ReLU"""
    yield "Case", "Run", "bnorm (ms)", "Over its plain norm (x)", "Over a loop over chunks (x)"
    ratios = []
    for shape, last, samples in family.GHOST:
        seconds, *own = family.ghost(shape, last, samples, rounds)
        ratios.append(own)
        yield _layout(shape, last), samples, _ms(seconds), *_ratios(own)
    yield "Geometric mean", "", "", *_means(ratios)


def instance(rounds: int) -> Iterator[Row]:
    """Instance norm: speed-ups of a step with ReLU"""
    yield "Case", "bnorm (ms)", "Over PyTorch (x)"
    ratios = []
    for shape, last in family.INSTANCE:
        seconds, *own = family.instance(shape, last, rounds)
        ratios.append(own)
        yield _layout(shape, last), _ms(seconds), *_ratios(own)
    yield "Geometric mean", "", *_means(ratios)


def u_net(rounds: int) -> Iterator[Row]:
    """Training steps of a 3-D U-Net with instance norms"""
    return _models(models.U_NETS, True, max(rounds // 3, 2))


def renorm(rounds: int) -> Iterator[Row]:
    """`renorm`, with new limits on every step: speed-ups of a step with ReLU"""
    yield "Case", "bnorm (ms)", "Over its plain norm (x)", "Over TorchRL (x)"
    for shape, last in family.RENORM:
        seconds, *own = family.renorm(shape, last, rounds)
        yield _layout(shape, last), _ms(seconds), *_ratios(own)


def held_back(rounds: int) -> Iterator[Row]:
    """Four forward and backward passes in one block: what the block costs"""
    costs = (f"`{name}` (multiple of that time)" for name in ("pause_updates", "pool_updates"))
    yield "Model", "Without a block (ms)", *costs
    for case in models.HELD_BACK:
        seconds, *own = family.held_back(case, max(rounds // 3, 2))
        yield case, _ms(seconds), *_ratios(own)


# Each page's title and parts, by its flag.
_PAGES: dict[str | None, tuple[str, list[Part]]] = {
    None: (
        "Results in real work",
        [
            *(training, inference, new_shapes, first_step),
            *(outside_kernels, special_steps, gradient_penalty, issuing, converting),
        ],
    ),
    "depthwise": (
        "Results with depthwise chains",
        [depthwise_layers, depthwise_training, depthwise_inference, dense_training],
    ),
    "family": (
        "Results with ghost, instance and renormalized statistics",
        [ghost, instance, u_net, renorm, held_back],
    ),
}
PARTS = {part.__name__: part for _, parts in _PAGES.values() for part in parts}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_work", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS)
    for flag in filter(None, _PAGES):
        shown = f"the page of {_PAGES[flag][0].lower()}"
        parser.add_argument(f"--{flag}", dest="page", action="store_const", const=flag, help=shown)
    parser.add_argument("--rounds", type=int, default=25)
    given = parser.parse_args()
    title, page = _PAGES[given.page]
    print(f"# {title}\n")
    print(f"Written by `make bench-real-work`, with `--rounds {given.rounds}`;")
    print("see the [method](benchmarks.md#real-work).")
    machine = f"{system.processor()}, {settings.target().name}, {torch.get_num_threads()} threads"
    print(f"{machine}, torch {torch.__version__}, float32.")
    print_parts(map(PARTS.__getitem__, given.only) if given.only else page, given.rounds)


if __name__ == "__main__":
    main()
