PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow bench

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile -e '.[test]'
	touch $@

demo: .venv/core
	$(BIN)/python examples/demo.py

test: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist loadfile

test-slow: .venv/test
	$(BIN)/pytest -q -m slow

.venv/bench: .venv/test
	$(BIN)/pip install --quiet -e '.[test,bench]'
	touch $@

bench: .venv/bench
	$(BIN)/python -m benchmarks $(SUITES)
