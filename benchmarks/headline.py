"""The README's figures and its picture."""

import statistics
from pathlib import Path

from benchmarks import results
from bnorm.bench import figures, tables
from bnorm.bench.figures import Row
from bnorm.bench.tables import Table, number
from bnorm.cli import plots

_STEPS = {"Channels first": "Step, channels first", "Channels last": "Step, channels last"}
_PEERS = {"torch": "PyTorch", "onednn": "oneDNN", "compile": "torch.compile", "jax": "JAX"}
_WORDS = """\
{pytorch}

{gpu}

{others}

These are geometric means. All but the GPU's are in float32 on {hardware}.{quick}
MobileNetV2 in PyTorch keeps {kept}% of the memory for backward. A mobile network's first step
pauses for {cold:.1f} s while kernels compile, and for {warm:.2f} s once they are kept on disk.
A norm with its ReLU alone, forward and backward on tensors from 4 MB, is {first:.2f} times
as fast as the fastest peer with channels first, and {last:.2f} times with channels last."""


def _groups(section: str) -> dict[str, list[Row]]:
    return figures.grouped(results.load(section).rows)


def _means(rows: list[Row], *peers: str) -> list[str]:
    return [tables.mean(figures.gains(rows, peer)) for peer in peers]


def figures_in_words() -> str:
    models = _groups("training") | _groups("inference")
    pytorch = [[group, *_means(rows, "stock", "tuned")] for group, rows in models.items()]
    others = [
        [f"{section.capitalize()}: {group.removeprefix('Training ')}", *_means(rows, "framework")]
        for section in ("keras", "flax")
        for group, rows in _groups(section).items()
        if group.startswith("Training")
    ]
    gpu = [
        [group, *_means(rows, "eager", "graphed", "compiled")]
        for group, rows in _groups("gpu_models").items()
    ]
    on_gpu = f"In PyTorch on an {results.load('gpu_models').hardware}"
    costs, layers, training = _groups("costs"), _groups("layers"), results.load("training")
    cold, warm = costs["The first step's pause"][0]["figures"].values()
    first, last = (
        statistics.geometric_mean(map(figures.lead, layers[group])) for group in _STEPS.values()
    )
    return _WORDS.format(
        pytorch=Table(["In PyTorch", "Gain over stock", "Gain over tuned"], pytorch),
        gpu=Table([on_gpu, "Eager", "In a CUDA graph", "Compiled"], gpu),
        others=Table(["Training elsewhere", "Gain over the framework"], others),
        hardware=training.hardware,
        quick=" They come from a quick run." * training.is_quick,
        kept=number(costs["Kept for backward"][0]["figures"]["bnorm (%)"]),
        cold=cold,
        warm=warm,
        first=first,
        last=last,
    )


def draw(path: Path) -> None:
    """Draws each peer's time for a step of norm and ReLU against bnorm's."""
    layers = _groups("layers")
    with plots.figure(path, (8, 2.3)) as drawn:
        panels = drawn.subplots(1, 2, sharex=True, sharey=True)
        for panel, (title, group) in zip(panels, _STEPS.items(), strict=True):
            means = (statistics.geometric_mean(figures.gains(layers[group], p)) for p in _PEERS)
            colours = [plots.BLUE, *[plots.GREY] * len(_PEERS)]
            bars = panel.barh(["bnorm", *_PEERS.values()], [1, *means], color=colours)
            panel.bar_label(bars, fmt="%.1fx", padding=3)
            panel.set(title=title, xticks=[])
            panel.margins(x=0.15)
            panel.spines["bottom"].set_visible(False)
        panels[0].invert_yaxis()
        drawn.supxlabel("Time of norm + ReLU, forward and backward", fontsize=10)
