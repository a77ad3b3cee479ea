"""The manual's table of architectures. `pytest tests/ecosystem --table PAGE` writes it."""

from importlib.metadata import version

from ecosystem import measures
from ecosystem.architectures import ARCHITECTURES

_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "monai", "ultralytics")
_HEADINGS = (
    "Architecture",
    "Norms",
    "Fused norms",
    "Bytes fused (%)",
    "Foldable norms",
    "Folded without an example",
    "Folded with one",
    "Largest difference",
)
_PAGE = """\
# Results on other libraries' architectures

Written by `make test-ecosystem`, on the CPU in float64, with
{versions}.

Of all bytes that enter a norm of these {count} architectures, {fused:.1%} run fused with an add, an
activation or a depthwise convolution in training, and {fused_in_eval:.1%} in eval mode.
Of the foldable norms, `fold` removes {folded:.1%} without an example and
{folded_with_example:.1%} with one.

{table}

## Method

`tests/ecosystem/architectures.py` builds small variants with random weights, small inputs and
running statistics taken from a batch. The figures come from real runs, not from `report`.

- Norms and bytes are those of one training step. Hooks on the original count the bytes that enter
  each norm. They are fused if the converted copy's kernel also does one of those. A norm
  that only a dense convolution follows has nothing to fuse with, and still counts, as does one
  of two norms that meet in an add. The total is over bytes, so larger models weigh more.
- A norm is foldable if, in eval mode, it takes the result of one convolution or `Linear` directly,
  and nothing else uses that result. One behind a reshape or a transpose is not counted.
- The difference is the largest in any output, gradient or buffer after `convert` (in training, in
  eval mode and without gradients), and in any output after `fold`, on an input that `fold` has not
  seen. It is relative to the tensor's largest value, or to {scale:g} of the largest among the
  outputs, gradients or buffers if that is more.
"""


def _largest_difference(name):
    converted = (measures.compare(name, mode).differences for mode in measures.MODES)
    folded = (measures.fold(name, with_example).difference for with_example in (False, True))
    return max(*folded, *(max(differences.values()) for differences in converted))


def _cells(label, names):
    steps = [measures.compare(name, "training") for name in names]
    return (
        label,
        sum(len(step.input_bytes) for step in steps),
        sum(len(step.fused_bytes()) for step in steps),
        f"{100 * measures.fused_share(names):.1f}",
        sum(len(measures.foldable(name)) for name in names),
        sum(measures.folded_count(name, with_example=False) for name in names),
        sum(measures.folded_count(name, with_example=True) for name in names),
        f"{max(map(_largest_difference, names)):.0e}",
    )


def page():
    rows = [
        _HEADINGS,
        ("---", *["--:"] * (len(_HEADINGS) - 1)),
        *(_cells(name, [name]) for name in ARCHITECTURES),
        _cells("All", ARCHITECTURES),
    ]
    return _PAGE.format(
        versions=", ".join(f"{library} {version(library)}" for library in _LIBRARIES),
        count=len(ARCHITECTURES),
        fused=measures.fused_share(),
        fused_in_eval=measures.fused_share(mode="eval"),
        folded=measures.folded_share(with_example=False),
        folded_with_example=measures.folded_share(with_example=True),
        table="\n".join(f"| {' | '.join(map(str, row))} |" for row in rows),
        scale=measures.SMALLEST_SCALE,
    )
