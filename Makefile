PYTHON ?= python3
BIN := .venv/bin

# Unless PYTHON= is passed, .venv gets the version in .python-version if that is installed.
PINNED_VERSION := $(shell cat .python-version)
PINNED_PYTHON = $(shell python$(PINNED_VERSION) -c 'import sys; print(sys.executable)' 2> /dev/null)
VENV_PYTHON = $(or $(if $(filter file,$(origin PYTHON)),$(PINNED_PYTHON)),$(PYTHON))

.PHONY: demo examples test lint docs check-extras check-python-version

$(BIN)/python:
	$(VENV_PYTHON) -m venv .venv

# The tests and the peers need packages that have no build for a later Python.
.venv/has-test .venv/has-test-cuda .venv/has-peers: | check-python-version
check-python-version: | $(BIN)/python
	@$(BIN)/python --version | grep -qF ' $(PINNED_VERSION).' || { \
		echo "This target needs Python $(PINNED_VERSION): install it and delete .venv." >&2; exit 1; }

# `.venv/has-NAME` installs the project with its extra NAME.
.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

demo: .venv/has-examples
	$(BIN)/python examples/demo.py

examples: .venv/has-examples
	$(BIN)/python examples/label_pixels.py
	$(BIN)/python examples/sharing.py
	$(BIN)/python examples/autoencoder.py
	$(BIN)/python examples/deblur.py

test: .venv/has-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

docs: .venv/has-docs
	$(BIN)/python -m mkdocs build

lint: .venv/has-lint .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The docs tell users to combine these extras, and PyTorch pins CUDA libraries of its own.
check-extras: .venv/has-test
	$(BIN)/python -m pip install --quiet --dry-run ".[torch,cuda12]"
	$(BIN)/python -m pip install --quiet --dry-run ".[torch,cuda13]"

include benchmarks/benchmarks.mk
include tests/cuda/cuda.mk

# The Numba kernels are generated for the host's vector width, so check the other widths too.
.PHONY: test-vector-widths
test-vector-widths: .venv/has-test
	CONVDISPATCH_VECTOR_BITS=128 $(BIN)/convdispatch conform --backend numba
	CONVDISPATCH_VECTOR_BITS=512 $(BIN)/convdispatch conform --backend numba
