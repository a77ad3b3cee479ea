"""The manual's figures are those of the JSON files."""

import re

from benchmarks import ROOT, headline, pages, results, summaries
from benchmarks.sections import SECTIONS

ADVICE = "is not what `python -m benchmarks.pages` writes"


def test_the_pages_and_the_readme_are_written_from_the_results():
    for path, text in pages.texts().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} {ADVICE}"


def test_the_picture_is_drawn_from_the_results(tmp_path):
    headline.draw(tmp_path / "a.svg")
    drawn, kept = (
        re.findall(r">([\d.]+x)<", path.read_text(encoding="utf-8"))
        for path in (tmp_path / "a.svg", ROOT / "docs" / "headline.svg")
    )
    assert len(drawn) == 10
    assert kept == drawn, f"headline.svg {ADVICE}"


def test_the_readme_has_no_gain_outside_its_written_part():
    before, rest = (ROOT / "README.md").read_text(encoding="utf-8").split(pages.README_START)
    by_hand = before + rest.split(pages.README_END)[1]
    assert re.findall(r"\d(?:x\b|%| times| s\b| ms\b)", by_hand) == []


def test_each_file_of_results_stands_on_one_page():
    shown = sorted(name for _, sections in pages.PAGES.values() for name in sections)
    assert shown == sorted(path.stem for path in results.FOLDER.iterdir())
    assert set(SECTIONS) <= set(shown)
    assert {path.name for path in (ROOT / "docs").glob("results*.md")} == set(pages.PAGES)


def test_saving_rounds_the_figures_and_keeps_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    saved = results.Results("a CPU", "torch", 3, False, [{"time": [1.23456e-5]}, {"count": 123456}])
    results.save(saved, tmp_path / "a.json")
    assert results.load("a") == saved._replace(rows=[{"time": [1.235e-5]}, {"count": 123456}])


def test_losses_are_against_the_fastest_rival_and_the_worst_comes_first():
    def row(case, **times):
        return {"group": "g", "case": case, "seconds": {n: [t] for n, t in times.items()}}

    rows = [
        row("wins", bnorm=1, torch=2, plain=0.1),
        row("close", bnorm=1, torch=0.9),
        row("far", bnorm=1, torch=0.8, jax=0.5),
    ]
    assert summaries.losses(rows).rows == [
        ["g: far", "jax", "0.50x ±0.00"],
        ["g: close", "torch", "0.90x ±0.00"],
    ]
