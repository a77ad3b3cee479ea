# Each target makes its own virtual environment, from Python 3.11 or later.
PYTHON ?= python3
# The package admits others; this is the one that it is developed against.
TORCH := torch==2.13.0

.PHONY: run test lint site pytest test-quick test-oldest test-huge test-every-case test-gpu-code test-ecosystem bench results compare bench-webgl gpu-check gpu-rehearsal

run: .venv-run/ready
	.venv-run/bin/python examples/photographs.py

test: lint site pytest

# It fails on a link or an anchor that leads nowhere.
site: .venv-test/ready
	.venv-test/bin/mkdocs build --strict

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

# Without bytecode, each of the tests' many processes would compile its frameworks' sources anew.
unexport PYTHONDONTWRITEBYTECODE
# The workers share the cores, where PyTorch's and NumPy's idle threads would spin in their way.
PYTEST = OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
	$(<D)/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal
pytest: .venv-test/ready build/web/ready
	$(PYTEST)

# For daily work: one case of each test, without those that start compilers, browsers or ranks.
QUICK := $(addprefix tests/,core arrays contract graph cli checkpoints flax torch jax/test_refusals.py)
SLOW := $(addprefix --ignore=tests/,contract/test_properties.py \
	$(addprefix torch/test_,compat.py conversion.py graphs.py synchronized.py))
test-quick: .venv-test/ready
	$(PYTEST) --first-case $(QUICK) $(SLOW)

test-oldest: .venv-oldest/ready build/web/ready
	$(PYTEST) $(ARGS)

build/web/ready: tests/web/package.json
	mkdir -p build/web && cp $< build/web
	npm install --silent --no-package-lock --prefix build/web
	touch $@

test-huge: .venv-test/ready
	.venv-test/bin/pytest -q -m huge

test-every-case: .venv-test/ready
	.venv-test/bin/pytest -q -n auto --every-case

test-ecosystem: .venv-ecosystem/ready
	.venv-ecosystem/bin/pytest -q tests/ecosystem --table docs/results/ecosystem.json
	.venv-ecosystem/bin/python -m benchmarks.pages

# The environment has the newest Triton, and these lie beside it.
OLDER_TRITONS := build/triton-3.6 build/triton-3.8
IN_THE_EXECUTOR := .venv-test/bin/pytest -q -n auto --dist worksteal -m triton
FEWER := tests/backends/triton $(addprefix tests/torch/test_,gpu.py gpu_fallback.py gates.py)

test-gpu-code: .venv-test/ready $(OLDER_TRITONS)
	BNORM_TESTS_EXECUTOR=90 $(IN_THE_EXECUTOR) --every-case
	PYTHONPATH=$(CURDIR)/build/triton-3.6 BNORM_TESTS_EXECUTOR=90 $(IN_THE_EXECUTOR) $(FEWER) \
		tests/contract/test_exact.py::test_hard_data tests/contract/test_exact.py::test_every_layout
	PYTHONPATH=$(CURDIR)/build/triton-3.8 BNORM_TESTS_EXECUTOR=120 $(IN_THE_EXECUTOR) $(FEWER)
	for older in "" $(OLDER_TRITONS); do \
		PYTHONPATH=tests:$$older .venv-test/bin/python -m support.gpu_compiler || exit; \
	done

build/triton-%: | .venv-test/ready
	.venv-test/bin/python -m pip install --quiet --no-deps --target $@ "triton==$*.*"

bench: .venv-bench/ready
	.venv-bench/bin/bnorm bench --json bench.json $(ARGS)

# BENCH_PYTHON names a Python whose environment is taken as it is.
BENCH_READY := $(if $(BENCH_PYTHON),,.venv-models/ready)
BENCH := PYTHONPATH=$(CURDIR)/src $(or $(BENCH_PYTHON),.venv-models/bin/python) -m

results: $(BENCH_READY)
	$(BENCH) benchmarks --publish $(ARGS)

compare: $(BENCH_READY)
	$(BENCH) benchmarks.compare $(ARGS)

bench-webgl: $(BENCH_READY)
	npm install --silent --prefix build/tfjs @tensorflow/tfjs-core@4 @tensorflow/tfjs-backend-webgl@4
	$(BENCH) benchmarks --publish webgl $(ARGS)

# These two take $(PYTHON) as it is, and need no network; docs/gpu.md lists the packages.
RESULTS ?= gpu-results
gpu-rehearsal: override ARGS += --rehearse
gpu-check gpu-rehearsal:
	$(PYTHON) -m benchmarks.gpu.check --results $(RESULTS) $(if $(WORKERS),--workers $(WORKERS)) $(ARGS)

PACKAGES_run := -e ".[examples]"
PACKAGES_test := $(TORCH) -e ".[test]"
PACKAGES_oldest := -e ".[test]" "torch==2.11.*" "numpy==2.0.*" "ml_dtypes==0.5.*" "click==8.1.*" "rich==13.*" \
	"safetensors==0.5.*" "jax==0.10.0" "keras==3.12.*" "onnx==1.17.*" "matplotlib==3.8.*"
# torchvision has no build for the other PyTorch.
VISION := torch==2.14.1 torchvision==0.29.1 timm ultralytics monai torchrl
PACKAGES_models := $(VISION) -e ".[gpu,flax,keras,bench,plot]" onnxscript
PACKAGES_ecosystem := $(VISION) -e ".[torch]" pytest hypothesis transformers accelerate lightning \
	opacus captum torchinfo fvcore torch-pruning torch-geometric torchao pytorch-tabnet \
	flax keras tensorflow-cpu
PACKAGES_bench := $(TORCH) -e ".[bench]"

.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet $(PACKAGES_$*)
	touch $@
