"""Keeps the libraries offline, and writes the manual's table from what the tests measured."""

import os
from pathlib import Path

import pytest

# The libraries read these when they are imported.
os.environ.update(HF_HUB_OFFLINE="1", YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")


def pytest_addoption(parser):
    parser.addoption("--table", type=Path, help="write the table of architectures as JSON")


def pytest_sessionfinish(session, exitstatus):
    """The table is also written after a failure, so that it shows a target that was missed."""
    path = session.config.getoption("--table", None)
    has_run = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    if path is not None and has_run and not hasattr(session.config, "workerinput"):
        from benchmarks import results
        from ecosystem import table

        results.save(table.results(), path)
