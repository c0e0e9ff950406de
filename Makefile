# Each target installs what it needs, into this folder.
PYTHON ?= python3
BIN := .venv/bin
UV := .tools/uv/bin/uv
GPU_VLLM := $(shell sed -n 's/^vllm==//p' requirements/gpu.txt)

# uv does not read pip's settings.
export UV_DEFAULT_INDEX ?= $(or $(PIP_INDEX_URL),$(shell $(PYTHON) -m pip config get global.index-url 2>/dev/null))
ifeq ($(UV_DEFAULT_INDEX),)
unexport UV_DEFAULT_INDEX
endif
export UV_COMPILE_BYTECODE = 1
# Hundreds of the tests' processes would each compile the package anew.
unexport PYTHONDONTWRITEBYTECODE
export UV_HTTP_TIMEOUT ?= 300

# The CPU build of torch comes from pip's local wheels if one fits, else from PyTorch's own index.
PYTHON_TAG := $(shell $(PYTHON) -c 'import sys; print("cp%d%d" % sys.version_info[:2])')
LOCAL_TORCH := $(if $(PIP_FIND_LINKS),$(wildcard $(PIP_FIND_LINKS)/torch-2.13.0+cpu-$(PYTHON_TAG)-*))
CPU_BUILD := --override requirements/cpu-overrides.txt \
	$(if $(LOCAL_TORCH),--find-links $(PIP_FIND_LINKS),--torch-backend cpu)
PINNED := -c requirements/constraints.txt

.PHONY: quickstart test test-fast test-real lint wheel-check schemas pins

ifeq ($(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu),gpu)
QUICKSTART := .venv-gpu
else
QUICKSTART := .venv
endif

quickstart: $(QUICKSTART)/.vllm
	$(QUICKSTART)/bin/batchgen submit jobs/quickstart.yaml
	@$(QUICKSTART)/bin/python jobs/show_answers.py out/quickstart

test: lint wheel-check .venv-airflow/.done .tools/vllm-gpu/.done .tools/minio/.done
	$(BIN)/python -m tests.support.offline
	$(BIN)/python -m compileall -q batchgen benchmarks tests # hundreds of processes import them
	$(BIN)/pytest --durations 10 -n 3 --dist loadgroup --no-loadscope-reorder

test-fast: .venv/.dev
	$(BIN)/pytest -q -m "not slow" -n auto --maxprocesses 4 --dist worksteal

# Each of these files installs one real system, and adds its target to REAL_SYSTEMS.
include $(wildcard tests/real/*.mk)

test-real: .venv/.dev $(REAL_SYSTEMS)
	$(BIN)/python -m tests.support.offline
	$(BIN)/pytest --durations 10 tests/real

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# A built wheel, installed outside the checkout with no extras, runs a job.
wheel-check: .venv/.dev
	$(BIN)/python -m tests.support.wheel_check $(UV) $(PYTHON)

schemas: .venv/.dev
	$(BIN)/python -m tests.support.generated

pins: $(UV)
	$(UV) pip compile -q --no-header --no-annotate $(CPU_BUILD) \
		pyproject.toml requirements/cpu.in requirements/dev.in -o requirements/constraints.txt

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install -q uv

.venv/.vllm: pyproject.toml requirements/constraints.txt | $(UV)
	$(UV) venv -q --allow-existing --python $(PYTHON) .venv
	$(UV) pip install -q --python .venv $(CPU_BUILD) $(PINNED) -e . -r requirements/cpu.in
	@touch $@

.venv/.dev: .venv/.vllm
	$(UV) pip install -q --python .venv $(CPU_BUILD) $(PINNED) -r requirements/dev.in
	@touch $@

.venv-gpu/.vllm: pyproject.toml | $(UV)
	$(UV) venv -q --allow-existing --python $(PYTHON) .venv-gpu
	$(UV) pip install -q --python .venv-gpu -e '.[vllm]' vllm==$(GPU_VLLM)
	@touch $@

.venv-airflow/.done: pyproject.toml | $(UV)
	$(UV) venv -q --allow-existing --python $(PYTHON) .venv-airflow
	$(UV) pip install -q --python .venv-airflow -e . apache-airflow==3.3.2 \
		$(shell grep '^ray==' requirements/constraints.txt)
	@touch $@

# The tests run its Python code over a simulated accelerator, and check the names that it has.
.tools/vllm-gpu/.done: requirements/gpu.txt | .venv/.vllm
	$(UV) pip install -q --python .venv --no-deps --python-version 3.12 \
		--python-platform x86_64-manylinux_2_35 --only-binary :all: --target $(@D) vllm==$(GPU_VLLM)
	@touch $@

.tools/minio/.done:
	if command -v micromamba >/dev/null; then \
		rm -rf $(@D) && micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge minio-server && touch $@; \
	else echo "No micromamba: the MinIO tests need minio on the PATH."; fi
