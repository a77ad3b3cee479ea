"""The manual's examples run, and every public name is documented."""

import importlib
import re
from pathlib import Path

import pytest

from support import gl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page.name: blocks
    for page in PAGES
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))
}


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.triton] * (page == "gpu.md")) for page in EXAMPLES],
)
def test_examples(page, request):
    """The blocks of a page run in order, and hold their own assertions."""
    if page == "glsl.md":
        gl.need_driver()
    if page in ("jax.md", "keras.md"):
        request.getfixturevalue("_quick_xla")
    names = {"__name__": "__main__"}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_is_passed_over(page):
    """As an indented one would be. Excerpts, which cannot run, are fenced as `py`."""
    fences = re.findall(r"(?:```|~~~) *python", page.read_text(), re.I)
    assert len(EXAMPLES.get(page.name, ())) == len(fences)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize(
    "module",
    [
        "",
        *[
            f".{n}"
            for n in (
                "ops",
                "activations",
                "checkpoints",
                "glsl",
                "graph",
                "torch",
                "jax",
                "flax",
                "keras",
            )
        ],
    ],
)
def test_docstrings(module):
    module = importlib.import_module(f"bnorm{module}")
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []
