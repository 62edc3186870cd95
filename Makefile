PYTHON ?= python3
BIN := .venv/bin
# The test packages are large, so only the modules that get used are compiled, on first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow bench check-flair check-server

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

bench: .venv/bench .venv-flair/ready .venv-seaweedfs/bin/weed
	$(BIN)/python -m benchmarks $(SUITES)

# flair pins old libraries, so it lives apart from the tests.
.venv-flair/ready: pyproject.toml
	$(PYTHON) -m venv .venv-flair
	.venv-flair/bin/pip install --quiet -e . flair==0.15.1 torch==2.13.0 pytest
	touch $@

check-flair: .venv-flair/ready
	.venv-flair/bin/pytest -q --noconftest tests/integrations/flair_trainer_check.py

.venv/server: .venv/test
	$(BIN)/pip install --quiet --no-compile fastapi openai uvicorn
	touch $@

check-server: .venv/server
	$(BIN)/pytest -q tests/prompting/server_check.py

# The S3 server of the scaling benchmark. This step needs micromamba.
.venv-seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-seaweedfs --channel conda-forge seaweedfs
