"""Benchmarks and checks for those who work on bnorm. Run them from the root of a checkout."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
