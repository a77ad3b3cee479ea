# Each target makes its own virtual environment, from Python 3.11 or later.
PYTHON ?= python3
# The package admits others; this is the one that it is developed against.
TORCH := torch==2.13.0

.PHONY: run test test-huge bench

run: .venv-run/ready
	.venv-run/bin/python examples/photographs.py

test: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports
	.venv-test/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal

test-huge: .venv-test/ready
	.venv-test/bin/pytest -q -m huge

bench: .venv-bench/ready
	.venv-bench/bin/bnorm bench --json bench.json $(ARGS)

PACKAGES_run := -e ".[examples]"
PACKAGES_test := $(TORCH) -e ".[test]"
PACKAGES_bench := $(TORCH) -e ".[bench]"

.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet $(PACKAGES_$*)
	touch $@
