PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow bench check-flair

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.[test]'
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

bench: .venv/bench .venv-flair/ready
	$(BIN)/python -m benchmarks $(SUITES)

# flair pins old libraries, so it lives apart from the tests.
.venv-flair/ready: pyproject.toml
	$(PYTHON) -m venv .venv-flair
	.venv-flair/bin/pip install --quiet -e . flair==0.15.1 torch==2.13.0 pytest
	touch $@

check-flair: .venv-flair/ready
	.venv-flair/bin/pytest -q --noconftest tests/flair_trainer_check.py
