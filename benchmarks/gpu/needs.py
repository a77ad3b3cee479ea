"""What the GPU check lacks, by the requirements in `pyproject.toml`. It imports none of them."""

import importlib.metadata
import operator
import re
import tomllib
from collections.abc import Collection, Iterator

from benchmarks import ROOT

_COMPARISONS = {">=": operator.ge, "<": operator.lt}


def _release(version: str) -> tuple[int, ...]:
    """The leading numbers of a version such as 2.11.0+cu130."""
    return tuple(map(int, re.split(r"\.?[^\d.]", version)[0].split(".")))


def unmet(unneeded: Collection[str] = ()) -> Iterator[str]:
    """Each requirement of the package and of its `gpu` and `gpu-check` extras that is not met."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    for line in (*project["dependencies"], *extras["gpu"], *extras["gpu-check"]):
        requirement = line.partition(";")[0]
        name = re.split(r"[<>]", requirement)[0]
        if name in unneeded:
            continue
        try:
            found = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            yield requirement
            continue
        bounds = re.findall(r"(>=|<)([\d.]+)", requirement)
        if not all(_COMPARISONS[sign](_release(found), _release(bound)) for sign, bound in bounds):
            yield f"{requirement} (it has {found})"
