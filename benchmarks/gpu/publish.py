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
    statuses = summary.statuses_in(folder, _PARTS)
    found = {}
    for part in _PARTS:
        if part not in statuses or statuses[part].rehearsed or statuses[part].outcome != "passed":
            parser.error(f"the part {part} has not passed on a GPU in {folder}")
        found[part] = json.loads((folder / f"{part}.json").read_text(encoding="utf-8"))
    for row in found["layers"]["rows"]:
        layout = next(words for name, words in _LAYOUTS.items() if name in row["case"])
        row["group"] = f"{row['task'].capitalize()}, {layout}"
    for part, fields in found.items():
        kept = {name: fields.get(name, False) for name in results.Results._fields}
        results.save(results.Results(**kept), results.FOLDER / f"gpu_{part}.json")
    pages.write()


if __name__ == "__main__":
    main()
