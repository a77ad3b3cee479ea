"""Writes the three pages of results, the README's figures and its picture, from the JSON files.

Run it as `python -m benchmarks.pages`. It measures nothing.
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import ROOT, headline, results, summaries

# Each page's title, and the heading and introduction of each of its sections.
PAGES = {
    "results.md": (
        "Results: whole models",
        {
            "training": ("Training in PyTorch", "Steps with the optimizer's, in float32."),
            "compiled": ("Under torch.compile", "Both sides are tuned and compiled."),
            "autocast": ("Under bfloat16 autocast", "Both sides are tuned, and under autocast."),
            "inference": ("Inference in PyTorch", "bnorm folds only beside the last two peers."),
            "costs": ("Memory, the first step and Python", "These are for training in PyTorch."),
            "gpu_models": (
                "On a GPU",
                "These have channels last and run under bfloat16 autocast, unless a line says not.",
            ),
            "flax": ("Flax", "The peer is Flax with its own norm."),
            "keras": ("Keras", "The peer is the same application without `convert`."),
            "ecosystem": ("Architectures", "How much is fused and folded in real models."),
        },
    ),
    "results-layers.md": (
        "Results: layers",
        {
            "layers": ("One norm", "With ReLU, in float32 and from 4 MB, unless a line says not."),
            "sweep": ("Random layers", "Norms with their activations, beside `torch.nn`'s."),
            "chains": ("Depthwise layers", "The layers of real networks, at batch 16."),
            "features": ("Options", "A gain under 1 over the plain norm is the option's cost."),
        },
    ),
    "results-other.md": (
        "Results: tapes, files, shaders and the host's time",
        {
            "tapes": ("Tapes", "The peer is the same `BatchNorm1d` layers, without autograd."),
            "files": ("Opening checkpoints", "The time has the import of the format's library."),
            "streaming": ("Streaming a large file", "The commands took turns on 10 GB of float32."),
            "webgl": ("Shaders", "These ran on a software renderer, on data of mean 1000."),
            "gpu_shaders": ("Shaders on a GPU", "These ran through EGL, on data of mean 1000."),
            "gpu_host": ("Issuing a step to a GPU", "This is the host's time, for norm and ReLU."),
            "fallback": (
                "A device without kernels",
                "This is the host's time, on one thread. Tiny CPU tensors stand in for a GPU's.",
            ),
        },
    ),
}
_INTRODUCTION = """\
A gain is the peer's time over bnorm's, so bnorm loses under 1. A group shows the geometric mean of
its cases, and their range; a case shows ± half the interquartile range of its rounds.
[Benchmarks](benchmarks.md) defines the peers, and has the commands that write this page."""
README_START = "<!-- `python -m benchmarks.pages` writes from here to the next comment. -->"
README_END = "<!-- The figures end here. -->"


def _section(name: str, heading: str, introduction: str) -> Iterator[object]:
    measured = results.load(name)
    quick = " This was a quick run, of one case in each group." * measured.is_quick
    yield f"## {heading}"
    yield f"{introduction}{quick} [Every case](results/{name}.json)."
    yield from summaries.in_short(measured.rows)
    if name == "compiled":
        yield summaries.compiling(measured.rows)
    yield f"{measured.hardware}; {measured.software}."


def _page(title: str, sections: dict[str, tuple[str, str]]) -> str:
    parts = (part for name, text in sections.items() for part in _section(name, *text))
    return "\n\n".join(map(str, [f"# {title}", _INTRODUCTION, *parts])) + "\n"


def _readme() -> str:
    before, rest = (ROOT / "README.md").read_text(encoding="utf-8").split(README_START)
    _, after = rest.split(README_END)
    return f"{before}{README_START}\n\n{headline.figures_in_words()}\n\n{README_END}{after}"


def texts() -> dict[Path, str]:
    pages = {ROOT / "docs" / name: _page(*page) for name, page in PAGES.items()}
    return pages | {ROOT / "README.md": _readme()}


def write() -> None:
    for path, text in texts().items():
        path.write_text(text, encoding="utf-8")
    headline.draw(ROOT / "docs" / "headline.svg")


if __name__ == "__main__":
    write()
