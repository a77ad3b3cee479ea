"""Puts the figures of a GPU check into the manual: `python -m benchmarks.gpu.publish FOLDER`."""

import argparse
import json
from pathlib import Path

from benchmarks import pages, results
from benchmarks.gpu import summary

_PARTS = ("layers", "models", "shaders")
_LAYOUTS = {"planar": "channels first", "interleaved": "channels last"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    found = {
        part: json.loads((folder / f"{part}.json").read_text(encoding="utf-8"))
        for part, status in summary.statuses_in(folder, _PARTS).items()
        if status.outcome == "passed" and not status.rehearsed
    }
    if not found:
        parser.error(f"none of the parts {', '.join(_PARTS)} has passed on a GPU in {folder}")
    for row in found["layers"]["rows"] if "layers" in found else ():
        layout = next(words for name, words in _LAYOUTS.items() if name in row["case"])
        row["group"] = f"{row['task'].capitalize()}, {layout}"
    for part, fields in found.items():
        kept = {name: fields.get(name, False) for name in results.Results._fields}
        results.save(results.Results(**kept), results.FOLDER / f"gpu_{part}.json")
    pages.write()
    print(f"Wrote the figures of {', '.join(found)}. A page shows those that `pages.PAGES` lists.")


if __name__ == "__main__":
    main()
