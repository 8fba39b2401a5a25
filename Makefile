# Every target sets up what it needs. BUILD.md describes them.
PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run test format reference notebooks test-jax test-tfds test-pretrained presets bench ptx gpu-check \
	sinusoid-tables

run: .venv/core
	$(BIN)/python -m camml_experiments.comparison

test: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --quiet --numprocesses=$(JOBS) --dist=loadfile

format: .venv/dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

reference: .venv/dev
	$(BIN)/python docs/reference.py build/reference

# Colab's Python where there is one, on the PATH or under pyenv. Its pins also install on 3.11.
COLAB_PYTHON ?= $(shell PYENV_VERSION=3.13 python3.13 -c 'import sys; print(sys.executable)' \
	2>/dev/null || echo $(PYTHON))

# From Colab's own packages each time, because each notebook installs camml-jax over them.
notebooks:
	$(COLAB_PYTHON) -m venv --clear .venv-notebooks
	.venv-notebooks/bin/python $(INSTALL) --no-compile -r notebooks/colab.txt
	rm -rf runs/notebooks
	mkdir -p runs/notebooks
	PATH="$(CURDIR)/.venv-notebooks/bin:$$PATH" .venv-notebooks/bin/python notebooks/check.py runs/notebooks

# The kernels on another JAX, as in: make test-jax JAX=0.12.2 PYTHON=python3.12
test-jax:
	$(PYTHON) -m venv .venv-jax
	.venv-jax/bin/python $(INSTALL) jax==$(JAX) pytest -e .
	.venv-jax/bin/pytest --quiet tests/kernels

test-tfds: .venv/dev .venv/tfds
	$(BIN)/pytest --quiet tests/data/test_tfds.py

# Downloads three models, and PyTorch.
test-pretrained: .venv/dev .venv/reference
	$(BIN)/pytest --quiet tests/pretrained/check_transformers.py

presets: .venv/core
	$(BIN)/python -m benchmarks.presets_check

bench: .venv/bench .venv/rl
	$(BIN)/python -m benchmarks.geometry_accuracy
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.geometry

ptx: .venv/cuda
	$(BIN)/python -m benchmarks.ptx_check

# Installs nothing, so it runs offline: it needs JAX, PyTorch and geoopt, all with CUDA.
gpu-check:
	PYTHONPATH=.:kernels:experiments:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu_check $(FLAGS)

sinusoid-tables: .venv/core
	benchmarks/sinusoid_tables.sh runs/sinusoid-tables $(JOBS)

.venv/core: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) -c constraints.txt -e .
	touch $@

.venv/%: .venv/core
	$(BIN)/python $(INSTALL) -c constraints.txt -e '.[$*]'
	touch $@
