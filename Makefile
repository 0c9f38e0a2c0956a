PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
H100_VENV ?= .venv-h100
WORKDIR ?= runs/demo

.PHONY: demo test test-all quick lint docs tutorial install experiments h100

install: $(VENV)/.installed

$(VENV)/.installed: requirements.txt setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements.txt -e .
	touch $@

demo: install
	$(BIN)/softmax-lab train --config=lm_quickstart --workdir="$(WORKDIR)"

test: install
	$(BIN)/python -m pytest -n auto --maxprocesses=4 --dist=worksteal

test-all: install
	$(BIN)/python -m pytest -n auto --maxprocesses=4 --dist=worksteal --all

# A few cases of each test, to run while editing.
quick: install
	$(BIN)/python -m pytest -n auto --maxprocesses=4 --dist=worksteal --quick

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.docs: docs/requirements.txt $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r docs/requirements.txt
	touch $@

# Builds the manual and the API reference into build/site.
docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build

# Writes the notebook from the tutorial's page, and runs a copy of it in an empty folder.
tutorial: $(VENV)/.docs
	$(BIN)/jupytext --quiet --update --to ipynb docs/tutorial.md
	rm -rf build/tutorial && mkdir -p build/tutorial && cp docs/tutorial.ipynb build/tutorial
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace build/tutorial/tutorial.ipynb

experiments: install
	$(BIN)/python -m experiments.checks.toy_runs

# Compiles for an H100 without one. It needs the CUDA plugin, so it has an environment of its own.
h100: $(H100_VENV)/.installed
	JAX_PLATFORMS=cpu $(H100_VENV)/bin/python -m experiments.checks.h100

$(H100_VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(H100_VENV)
	$(H100_VENV)/bin/python -m pip install --quiet --disable-pip-version-check \
		"jax[cuda12]==0.10.2" -e ".[translation]"
	touch $@
