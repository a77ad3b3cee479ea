# Each target makes its own virtual environment, from Python 3.11 or later.
PYTHON ?= python3
# The package admits others; this is the one that it is developed against.
TORCH := torch==2.13.0

.PHONY: run test lint site pytest test-quick test-oldest test-huge test-every-case test-gpu-code test-ecosystem test-wine test-qemu lint-workflow bench results compare bench-webgl gpu-check gpu-rehearsal

run: .venv-run/ready
	.venv-run/bin/python examples/digits.py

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
test-quick: .venv-test/ready
	$(PYTEST) @tests/quick.txt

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
OLDER_TRITONS := build/triton-3.6 build/triton-3.7 build/triton-3.8
IN_THE_EXECUTOR := .venv-test/bin/pytest -q -n auto --dist worksteal -m triton
FEWER := tests/backends/triton $(addprefix tests/torch/test_,gpu.py gpu_fallback.py gates.py)

test-gpu-code: .venv-test/ready $(OLDER_TRITONS)
	BNORM_TESTS_EXECUTOR=90 $(IN_THE_EXECUTOR) --every-case
	PYTHONPATH=$(CURDIR)/build/triton-3.6 BNORM_TESTS_EXECUTOR=90 $(IN_THE_EXECUTOR) $(FEWER) \
		tests/contract/test_exact.py::test_hard_data tests/contract/test_exact.py::test_every_layout
	PYTHONPATH=$(CURDIR)/build/triton-3.7 BNORM_TESTS_EXECUTOR=90 $(IN_THE_EXECUTOR) $(FEWER)
	PYTHONPATH=$(CURDIR)/build/triton-3.8 BNORM_TESTS_EXECUTOR=120 $(IN_THE_EXECUTOR) $(FEWER)
	for older in "" $(OLDER_TRITONS); do \
		PYTHONPATH=tests:$$older .venv-test/bin/python -m support.gpu_compiler || exit; \
	done

build/triton-%: | .venv-test/ready
	.venv-test/bin/python -m pip install --quiet --no-deps --target $@ "triton==$*.*"

# These two run PyTorch's own wheel for another system, with conda-forge's Python for that system.
# They need micromamba, and Wine or QEMU's user mode.
test-wine test-qemu: ARGS ?= -m support.mobile_step

WINE := WINEPREFIX=$(CURDIR)/build/windows/wine WINEDEBUG=-all PYTHONPATH="Z:$(CURDIR)/src;Z:$(CURDIR)/tests"
# Wine has neither the call with which Intel's OpenMP pins its threads, nor symbolic links.
WINE += KMP_AFFINITY=disabled HF_HUB_DISABLE_SYMLINKS=1
# Its C runtime lacks functions that NumPy calls, and exceptions crash unless the C++ runtime is
# Microsoft's too. The rest would open dialogs.
WINE += WINEDLLOVERRIDES="ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;mscoree,mshtml,winedbg.exe=" wine
# The output goes through a pipe, since under Wine 8 Python does not start with its output in a file.
test-wine: SHELL := bash
test-wine: .SHELLFLAGS := -o pipefail -c
test-wine: build/windows/ready
	$(WINE) winecfg -v win10
	$(WINE) build/windows/python/python.exe $(ARGS) 2>&1 | cat

# PyTorch crashes on the host's /proc/cpuinfo, so it gets that of the processor which QEMU emulates.
ARM_ROOT := build/arm/python/aarch64-conda-linux-gnu/sysroot
test-qemu: build/arm/ready
	mkdir -p $(ARM_ROOT)/proc
	printf 'processor : %s\nCPU implementer : 0x41\nCPU architecture: 8\nCPU part : 0xd0c\n\n' \
		$$(seq 0 $$(($$(nproc --all) - 1))) > $(ARM_ROOT)/proc/cpuinfo
	PYTHONPATH=src:tests qemu-aarch64 -cpu neoverse-n1 -L $(ARM_ROOT) build/arm/python/bin/python $(ARGS)

CREATE := micromamba create --yes --quiet --override-channels --channel conda-forge
CONDA_windows := --platform win-64
CONDA_arm := --platform linux-aarch64 libstdcxx sysroot_linux-aarch64=2.28
WHEELS_windows := --python-platform windows --extra test --target build/windows/python/Lib/site-packages
WHEELS_arm := --python-platform aarch64-manylinux_2_28 pytest hypothesis \
	--target build/arm/python/lib/python3.11/site-packages

# Unlike pip, uv can choose a wheel's dependencies for another system.
build/windows/ready build/arm/ready: build/%/ready: pyproject.toml build/tools/ready
	rm -rf build/$*
	$(CREATE) --prefix $(CURDIR)/build/$*/python python=3.11 $(CONDA_$*)
	build/tools/bin/uv pip install --quiet --python-version 3.11 $(WHEELS_$*) \
		--requirements pyproject.toml $(TORCH)
	touch $@

build/tools/ready:
	$(CREATE) --prefix $(CURDIR)/build/tools uv actionlint
	touch $@

lint-workflow: build/tools/ready
	build/tools/bin/actionlint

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

PACKAGES_run := $(TORCH) -e ".[examples,torch]"
PACKAGES_test := $(TORCH) -e ".[test]"
PACKAGES_oldest := -e ".[test]" "torch==2.11.*" "numpy==2.0.*" "ml_dtypes==0.5.*" "click==8.1.*" "rich==13.*" \
	"safetensors==0.5.*" "jax==0.10.0" "keras==3.12.*" "onnx==1.17.*" "matplotlib==3.8.*"
# torchvision has no build for the other PyTorch.
VISION := torch==2.14.1 torchvision==0.29.1 timm ultralytics monai torchrl
PACKAGES_models := $(VISION) -e ".[gpu,flax,keras,bench,plot]" onnxscript
PACKAGES_ecosystem := $(VISION) -e ".[torch]" pytest hypothesis transformers accelerate lightning \
	opacus captum torchinfo fvcore torch-pruning torch-geometric torchao pytorch-tabnet \
	flax keras tensorflow-cpu dm-haiku equinox jax2onnx onnxruntime
PACKAGES_bench := $(TORCH) -e ".[bench]"

.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet $(PACKAGES_$*)
	touch $@
