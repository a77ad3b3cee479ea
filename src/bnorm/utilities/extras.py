"""Imports a library that only one of the extras installs, and names that extra if it is missing."""

import importlib
from typing import Any


def library(name: str, what: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ImportError(f"{what} needs {name}, which bnorm's `{extra}` extra has") from None
