"""How a plan runs. Each back end offers `prepare(plan) -> Program`; see `bnorm.core.plan`."""

import importlib
from typing import Any

from bnorm.core.plan import Plan, Program

NAMES = ("cpu", "reference")


def check(backend: Any) -> str:
    """The name that a `backend=` argument stands for."""
    if backend is None:
        return NAMES[0]
    if not isinstance(backend, str) or backend not in NAMES:
        raise ValueError(f"backend is {backend!r}, but must be {' or '.join(map(repr, NAMES))}")
    return backend


def prepare(plan: Plan, backend: Any) -> Program:
    program: Program = importlib.import_module(f"{__name__}.{check(backend)}").prepare(plan)
    return program
