PYTHON ?= python3
VENV ?= .venv
WORKERS ?= auto

# The major CUDA version that the driver supports; empty with no NVIDIA driver.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' | head -1)
CUPY := $(if $(CUDA),$(if $(filter 12,$(CUDA)),cuda12-ctk,cuda13-ctk))
# Without a GPU, Linux can still compile the kernels.
COMPILER := $(or $(CUPY),$(if $(filter Linux,$(shell uname -s)),nvrtc))
comma := ,
SANITIZED = --error-exitcode 1 $(PYTHON) -m pytest -q tests/test_kernels.py -k launched

.PHONY: demo test lint docs gpu-check gpu-report

demo: $(VENV)/demo-$(CUPY).installed
	$(VENV)/bin/python -m cuops

test: $(VENV)/test-$(COMPILER).installed
	$(VENV)/bin/python -m pytest -q -n $(WORKERS)

lint: $(VENV)/test-$(COMPILER).installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/test-$(COMPILER).installed
	$(VENV)/bin/python tools/make_reference.py

# For a GPU CI job: it uses the current Python, installs nothing, and fails without a GPU.
gpu-check: export CUOPS_DEVICE = cuda
gpu-check:
	$(PYTHON) -m pytest -q -n $(WORKERS) --thorough -m 'not huge and not host'
	$(PYTHON) -m pytest -q -m huge
	compute-sanitizer --tool memcheck $(SANITIZED)
	compute-sanitizer --tool racecheck $(SANITIZED)

# Tests, benchmarks, tuning sweeps and sanitizers on this GPU. It uses the current Python too.
gpu-report:
	$(PYTHON) -m benchmarks report

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo-$(CUPY).installed: setup.cfg | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e '.$(if $(CUPY),[$(CUPY)])'
	touch $@

$(VENV)/test-$(COMPILER).installed: setup.cfg | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e '.[test,lint,dask,examples$(if $(COMPILER),$(comma)$(COMPILER))]'
	touch $@
