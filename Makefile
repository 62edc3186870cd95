PYTHON ?= python3
BIN := .venv/bin
# The test packages are large, so only the modules that get used are compiled, on first import.
unexport PYTHONDONTWRITEBYTECODE

# tokenizers 1.0 cannot be installed beside transformers, so it has a folder of its own.
export TOKENIZERS_1 := $(CURDIR)/.venv/tokenizers-1
# What depends on its version: the tokenizers themselves, and the masks and quoted markers that rest on their pieces.
ON_BOTH := tests/tokenization tests/recipes/test_chat.py tests/recipes/test_masked.py

.PHONY: demo ruff lint test test-quick test-slow test-floors bench reference check-browser check-flair check-server check-trainers

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.[curate,learn]'
	touch $@

.venv/test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile -e '.[test]'
	touch $@

.venv/tokenizers-1: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ tokenizers==1.0.0

demo: .venv/core
	rm -rf data/demo
	$(BIN)/python examples/curate.py --demo --out data/demo

# The linters have a venv of their own, so that they run while the large test packages are still being installed.
.venv-lint/ready: pyproject.toml
	$(PYTHON) -m venv .venv-lint
	.venv-lint/bin/pip install --quiet --no-compile -e '.[lint,s3]'
	touch $@

ruff: .venv-lint/ready
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .

lint: ruff
	.venv-lint/bin/mypy

test:
	$(MAKE) -j2 .venv/test lint
	$(MAKE) .venv/tokenizers-1
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder
	$(BIN)/pytest -q -n 2 -p on_tokenizers_1 $(ON_BOTH)

test-quick: ruff .venv/test
	$(BIN)/pytest -q -n 2 --dist loadfile -p quick

test-slow: .venv/test .venv/tokenizers-1
	$(BIN)/pytest -q -m slow
	$(BIN)/pytest -q -m slow -p on_tokenizers_1 tests/tokenization

.venv-floors/ready: pyproject.toml tests/floors.py
	$(PYTHON) -m venv --clear .venv-floors
	.venv-floors/bin/pip install --quiet pytest
	.venv-floors/bin/python tests/floors.py > .venv-floors/requirements.txt
	.venv-floors/bin/pip install --quiet --no-compile -r .venv-floors/requirements.txt -e .
	touch $@

test-floors: .venv-floors/ready
	.venv-floors/bin/pytest -q -n 2 --dist loadfile -p floors

reference: .venv/test
	$(BIN)/python tests/reference.py

.venv/bench: .venv/test
	$(BIN)/pip install --quiet -e '.[test,bench]'
	$(BIN)/pip install --quiet --no-deps litdata tifffile obstore # litdata declares torchvision, and never imports it
	$(BIN)/pip install --quiet --no-deps dolma # its Rust part is all that runs, and the rest pins old libraries
	touch $@

bench: .venv/bench .venv/tokenizers-1 .venv-flair/ready .venv-decon/ready .venv-seaweedfs/bin/weed
	$(BIN)/python -m benchmarks $(SUITES)

# flair pins old libraries, so it lives apart from the tests.
.venv-flair/ready: pyproject.toml
	$(PYTHON) -m venv .venv-flair
	.venv-flair/bin/pip install --quiet -e . flair==0.15.1 torch==2.13.0 pytest
	touch $@

check-flair: .venv-flair/ready
	.venv-flair/bin/pytest -q --noconftest tests/integrations/flair_trainer_check.py

# torchtitan, litgpt and transformers 4.57 pin older libraries too. torchtitan's GPU kernels are left out.
.venv-trainers/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-trainers
	.venv-trainers/bin/pip install --quiet --no-compile -e . torch==2.13.0 litgpt==0.5.13 transformers==4.57.6 \
		accelerate pytest grain==0.2.18 'datasets<4.8' einops pillow tensorboard renderers==0.1.12
	.venv-trainers/bin/pip install --quiet --no-compile --no-deps torchtitan==0.4.0 spmd_types==0.3.1 \
		attn-gym==0.0.17 torch_remat==0.2.2 torch_checkpointing==0.1.1
	touch $@

check-trainers: .venv-trainers/ready
	.venv-trainers/bin/pytest -q --noconftest tests/integrations/pinned_trainers_check.py

.venv/server: .venv/test
	$(BIN)/pip install --quiet --no-compile fastapi openai uvicorn
	touch $@

check-server: .venv/server
	$(BIN)/pytest -q tests/prompting/server_check.py

.venv/browser: .venv/test
	$(BIN)/pip install --quiet --no-compile playwright
	touch $@

check-browser: .venv/browser
	$(BIN)/pytest -q tests/inspection/browser_check.py

# The S3 server of the scaling benchmark. This step needs micromamba.
.venv-seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-seaweedfs --channel conda-forge seaweedfs

# allenai/decon, the peer of `leaks`, needs Python 3.12. This step needs micromamba too.
.venv-decon/ready:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-decon --channel conda-forge python=3.12 pip
	.venv-decon/bin/python -m pip install --quiet decontaminate
	touch $@
