# Each target makes its own virtual environment, from Python 3.11 or later.
PYTHON ?= python3
# The package admits others; this is the one that it is developed against.
TORCH := torch==2.13.0

.PHONY: run test lint pytest test-huge test-every-case bench bench-webgl gpu-check gpu-rehearsal

run: .venv-run/ready
	.venv-run/bin/python examples/photographs.py

test: lint pytest

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

pytest: .venv-test/ready
	.venv-test/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal

test-huge: .venv-test/ready
	.venv-test/bin/pytest -q -m huge

test-every-case: .venv-test/ready
	.venv-test/bin/pytest -q -n auto --every-case

bench: .venv-bench/ready
	.venv-bench/bin/bnorm bench --json bench.json $(ARGS)

bench-webgl: .venv-run/ready
	npm install --silent --prefix build/tfjs @tensorflow/tfjs-core@4 @tensorflow/tfjs-backend-webgl@4
	.venv-run/bin/bnorm bench --webgl --tfjs build/tfjs/node_modules $(ARGS)

# These two take $(PYTHON) as it is, and need no network; docs/gpu.md lists the packages.
RESULTS ?= gpu-results
WORKERS ?= 8
FROM_CHECKOUT := PYTHONPATH=$(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH)) PYTHONUNBUFFERED=1 $(PYTHON)

gpu-check: export TRITON_INTERPRET := 0
gpu-check: CHECK := torch.cuda.is_available() or sys.exit('PyTorch finds no GPU')
gpu-rehearsal: export TRITON_INTERPRET := 1
gpu-rehearsal: TESTS := --every-case
gpu-rehearsal: BENCH := --rehearse
gpu-check gpu-rehearsal:
	$(PYTHON) -c "import sys, torch, triton; $(CHECK)"
	mkdir -p $(RESULTS)
	$(FROM_CHECKOUT) -m pytest -q -m triton -n $(WORKERS) --dist worksteal $(TESTS) \
		--junitxml $(RESULTS)/tests.xml tests/contract tests/torch/test_gpu.py tests/torch/test_life.py tests/graph; \
	tests=$$?; \
	$(FROM_CHECKOUT) -m bnorm bench --gpu $(BENCH) \
		--json $(RESULTS)/bench.json --markdown $(RESULTS)/bench.md && exit $$tests

PACKAGES_run := -e ".[examples]"
PACKAGES_test := $(TORCH) -e ".[test]"
PACKAGES_bench := $(TORCH) -e ".[bench]"

.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet $(PACKAGES_$*)
	touch $@
