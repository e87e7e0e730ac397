# Each target sets up what it needs in .venv. For another build of torch, such as ROCm's, set TORCH
# to pip's arguments for it.
PYTHON ?= python3
TORCH ?= torch==2.16.0
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: train test test-ck lint

train: .venv/.train
	$(BIN)/python examples/train_moe.py $(ARGS)

test: .venv/.test
	$(BIN)/python -m pytest -n 2 $(ARGS)

# Builds and tests every CK instance, which takes hours; CI builds a short list.
test-ck: .venv/.test
	.ci/install-rocm-toolchain $(BIN)/python
	CK_TESTS=all $(BIN)/python -m pytest -n 2 tests/ck $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.train: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) $(TORCH)
	$(INSTALL) -e '.[plot]'
	touch $@

.venv/.test: .venv/.train
	$(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) -e '.[compilers]'
	$(INSTALL) -e '.[test,lint]'
	touch $@
