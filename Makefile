PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint wheel-check

$(INSTALLED): pyproject.toml .python-version
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/gump demo

# One thread in each of several processes is much faster than several threads in one.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses logical --maxprocesses 4 --dist loadgroup

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pyrefly check --python-interpreter-path $(BIN)/python
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tools/check_function_names.py gumpnet tests benchmarks recipes docs

# A built wheel must hold the whole package, and give a gump that runs away from the checkout.
wheel-check: $(INSTALLED)
	set -e; bin="$(abspath $(BIN))"; target="$$(mktemp -d)"; trap 'rm -r "$$target" "$(CURDIR)/build"' EXIT; \
	"$$bin/python" -m pip install --quiet --no-deps --target "$$target" .; \
	diff -r -x __pycache__ gumpnet "$$target/gumpnet"; \
	cd "$$target"; PYTHONPATH="$$target" bin/gump models
