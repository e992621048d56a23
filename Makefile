# make run [MODEL=owner/name] [PORT=8000]    start three block servers and a gateway
# make test                                  run the tests
# make lint                                  run ruff, mypy and import-linter
# make cuda-check                            on a GPU: compare with transformers, and time both
# make install                               build .venv, as the others do when they need it

# The first Python that is new enough, else python3, so that the check can say what is wrong with it.
PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11 python3.14; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && exit; done; echo python3)
BIN := .venv/bin
# These would otherwise try to build from source where no wheel fits, and fail slowly.
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --only-binary hivemind,llvmlite,numba,scipy,torch

.PHONY: run test lint install cuda-check

run: .venv/installed
	@exec $(BIN)/swarmgate up $${MODEL:+"$$MODEL"} $${PORT:+--port "$$PORT"}

test: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

cuda-check: .venv/installed-dev
	$(BIN)/python -m pytest tests/test_parity.py -k on_cuda
	$(BIN)/python benchmarks/device.py

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@command -v "$(PYTHON)" >/dev/null || { echo "$(PYTHON) was not found. Install Python 3.11 or later." >&2; exit 1; }
	@"$(PYTHON)" scripts/check_platform.py
	test -x $(BIN)/pip || "$(PYTHON)" -m venv .venv
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	@touch $@
