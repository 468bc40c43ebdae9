PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-label lint

install: .venv/installed

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/pneumonia-ct demo --output_dir runs/demo

test: install
	$(BIN)/python -m pytest

test-label: install
	$(BIN)/python -m pytest tests/label/test_server.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
