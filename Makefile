PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint

demo: .venv/base
	$(BIN)/tset collect starter --programs 8 -d demo -o train.parquet

test: .venv/dev
	$(BIN)/pytest -n auto

test-gpu: .venv/dev .venv/cuda
	$(BIN)/pytest --gpu tests/cuda

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev .venv/cuda: .venv/%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
