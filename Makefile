PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKDIR ?= runs/demo

.PHONY: demo test lint install listing

install: $(VENV)/.installed

$(VENV)/.installed: requirements.txt setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements.txt -e .
	touch $@

demo: install
	$(BIN)/softmax-lab train --config=lm_quickstart --workdir="$(WORKDIR)"

test: install
	$(BIN)/python -m pytest -n auto --maxprocesses=4 --dist=worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

listing: install
	$(BIN)/python -c 'from softmax_lab.cli.list import *; BUILT_IN.write_text(listing(), "utf-8")'
