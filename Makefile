# Every target sets up what it needs. BUILD.md describes them.
PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run test format notebooks test-jax test-tfds presets bench ptx gpu-check sinusoid-tables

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

# In an environment of their own, because each notebook installs the package itself.
notebooks:
	$(PYTHON) -m venv .venv-notebooks
	.venv-notebooks/bin/python $(INSTALL) nbclient ipykernel
	rm -rf runs/notebooks
	mkdir -p runs && cp -r notebooks runs/notebooks
	PATH="$(CURDIR)/.venv-notebooks/bin:$$PATH" PIP_CONSTRAINT="$(CURDIR)/constraints.txt" \
	CAMML_PACKAGE="$(CURDIR)" CAMML_SMALL=1 .venv-notebooks/bin/jupyter execute --inplace runs/notebooks/*.ipynb

# The kernels on another JAX, as in: make test-jax JAX=0.12.2 PYTHON=python3.12
test-jax:
	$(PYTHON) -m venv .venv-jax
	.venv-jax/bin/python $(INSTALL) jax==$(JAX) pytest -e .
	.venv-jax/bin/pytest --quiet tests/kernels

test-tfds: .venv/dev .venv/tfds
	$(BIN)/pytest --quiet tests/data/test_tfds.py

presets: .venv/core
	$(BIN)/python -m benchmarks.presets_check

bench: .venv/bench .venv/rl
	$(BIN)/python -m benchmarks.geometry_accuracy
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.commands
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
