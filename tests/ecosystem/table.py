"""The manual's figures on architectures. `pytest tests/ecosystem --table FILE` writes them."""

from benchmarks.results import Results
from bnorm.bench import report
from ecosystem import measures
from ecosystem.architectures import ARCHITECTURES

_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "monai", "ultralytics")


def _largest_difference(name):
    converted = (measures.compare(name, mode).differences for mode in measures.MODES)
    folded = (measures.fold(name, with_example).difference for with_example in (False, True))
    return float(max(*folded, *(max(differences.values()) for differences in converted)))


def _row(name):
    step = measures.compare(name, "training")
    details = {
        "Into norms (MB)": step.total_bytes() / 1e6,
        "Bytes fused (%)": 100 * measures.fused_share([name]),
        "Foldable norms": len(measures.foldable(name)),
        "Folded without an example": measures.folded_count(name, with_example=False),
        "Folded with one": measures.folded_count(name, with_example=True),
        "Largest difference": _largest_difference(name),
    }
    return {"group": "Each architecture", "case": name, "details": details}


def results():
    figures = {
        "Bytes fused in training (%)": 100 * measures.fused_share(),
        "In eval mode (%)": 100 * measures.fused_share(mode="eval"),
        "Folded without an example (%)": 100 * measures.folded_share(with_example=False),
        "With one (%)": 100 * measures.folded_share(with_example=True),
        "Largest difference": max(map(_largest_difference, ARCHITECTURES)),
    }
    total = {"group": "In all", "case": f"{len(ARCHITECTURES)} architectures", "figures": figures}
    rows = [total, *map(_row, ARCHITECTURES)]
    return Results("The CPU, in float64", report.software(_LIBRARIES), 1, False, rows)
