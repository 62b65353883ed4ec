# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
PYTHON_3_12 ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.12*/bin/python) python3.12)
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
CUDA := $(if $(shell command -v nvidia-smi),cuda)
H100_JAX := 0.11.2
COMPILER := nvidia-cuda-nvcc nvidia-cuda-runtime
EVERY_KERNEL := tests/h100/test_every_kernel.py
SHARDED := tests/sharded tests/bridge/test_ddp.py tests/bridge/test_fsdp.py
APART := $(SHARDED) tests/h100 tests/manual tests/install
WITHOUT_TORCH := $(addprefix tests/,calibration checkpoint gpu ops plan releases runtime sharded training transform)
IN_PARALLEL := OMP_NUM_THREADS=1 .venv/bin/pytest -q -n auto --maxprocesses 12 --dist worksteal

.PHONY: demo test test-slow test-sharded test-model test-manual test-install docs lint test-latest test-h100 test-memcheck bench

demo: .venv-demo/ready
	.venv-demo/bin/jaxq convert $(MODEL) build/demo --format nvfp4 --force
	.venv-demo/bin/jaxq generate build/demo "Why is the sky blue? Answer in one sentence." --max-new-tokens 64
	.venv-demo/bin/jaxq eval build/demo --reference $(MODEL) --tokens 1024

test: .venv/ready
	$(IN_PARALLEL) -m 'not network and not $(if $(CUDA),large,slow)' $(APART:%=--ignore=%)
	$(if $(CUDA),.venv/bin/pytest -q -m large tests/ops)
	.venv/bin/python -m tests.gpu_record $(if $(CUDA),--write)

# The sweeps and training runs that `make test` leaves out on a CPU, to stay under ten minutes on two cores.
test-slow: .venv/ready
	$(IN_PARALLEL) -m slow $(APART:%=--ignore=%)

# On eight CPU devices, and on two processes.
test-sharded: .venv/ready
	$(IN_PARALLEL) $(SHARDED)

# The tests that download a small language model.
test-model: .venv/ready
	.venv/bin/pytest -q -m network $(APART:%=--ignore=%)

# The examples in the README, the docs and the docstrings, and the notebooks.
test-manual: .venv/ready
	CUDA_VISIBLE_DEVICES= JAX_PLATFORMS=cpu OMP_NUM_THREADS=1 .venv/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal tests/manual

# Installs a wheel, and the last commit, into fresh environments.
test-install: .venv/ready
	.venv/bin/pytest -q tests/install

# The manual as a site, in build/site. Any warning is an error.
docs: .venv-docs/ready
	.venv-docs/bin/mkdocs build

lint: .venv/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# On the newest jax: the quick tests that need no torch, and the lowering of each Mosaic kernel.
test-latest: .venv-latest/ready
	JAX_PLATFORMS=cpu .venv-latest/bin/pytest -q -n auto --dist worksteal -m 'not slow' $(WITHOUT_TORCH) $(EVERY_KERNEL)

# Compiles every kernel for an H100, and Mosaic's again with the newest jax that has a CUDA plugin. It needs no GPU.
test-h100: .venv-h100/ready .venv-newest-cuda/ready
	JAX_PLATFORMS=cpu .venv-h100/bin/pytest -q -n auto --dist worksteal tests/h100 --ignore=$(EVERY_KERNEL)
	JAX_PLATFORMS=cpu .venv-newest-cuda/bin/pytest -q -n auto $(EVERY_KERNEL) -k compiles

# On a GPU. Only with this allocator does the sanitizer know where each array ends. It can crash if it follows subprocesses.
test-memcheck: .venv/ready
	XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async compute-sanitizer --tool memcheck --padding 4096 --error-exitcode 1 \
		--report-api-errors no --target-processes application-only .venv/bin/pytest -q tests/memcheck

bench: .venv/ready
	.venv/bin/python -m benchmarks

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q torch==2.13.0 -e '.[dev$(CUDA:%=,%)]'
	touch $@

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e '.[text$(CUDA:%=,%)]'
	touch $@

.venv-docs/ready: pyproject.toml
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/pip install -q -e '.[docs]'
	touch $@

.venv-latest/ready: pyproject.toml
	$(PYTHON_3_12) -m venv .venv-latest
	.venv-latest/bin/pip install -q --upgrade jax -e '.[test]'
	touch $@

.venv-h100/ready: pyproject.toml
	$(PYTHON_3_12) -m venv .venv-h100
	.venv-h100/bin/pip install -q -e '.[test]' $(COMPILER) \
		jax==$(H100_JAX) jax-cuda13-plugin==$(H100_JAX) jax-cuda13-pjrt==$(H100_JAX)
	touch $@

.venv-newest-cuda/ready: pyproject.toml
	$(PYTHON_3_12) -m venv .venv-newest-cuda
	.venv-newest-cuda/bin/pip install -q --upgrade 'jax[cuda13-local]' -e '.[test]' $(COMPILER)
	touch $@
