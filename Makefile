# Each target sets up what it needs in $(VENV), and again when pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv
# Installed before the rest, so that a build can be chosen: TORCH="torch==2.13.0".
TORCH ?= torch>=2.11
# For `redline serve`, or for pytest: make serve ARGS="Qwen/Qwen3-30B-A3B-FP8 --port 8000".
ARGS ?=

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check $(PIP_FLAGS)

.PHONY: serve test test-all test-gpus lint install install-dev

serve: install
	$(BIN)/redline serve $(ARGS)

test: install-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m "not slow" $(ARGS)

test-all: install-dev
	$(BIN)/pytest $(ARGS)

test-gpus: install-dev
	$(BIN)/pytest -m gpu tests/parallel $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Redline needs Python 3.11 or later; name one with PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)"
	$(PIP) -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) -e '.[test,lint]'
	touch $@
