# Every target sets up what it needs in $(VENV), and works offline after that.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint export check-export test-all test-models test-versions bench docs outputs

demo: $(VENV)/.has-dev
	$(BIN)/python tools/demo.py nbs/quickstart.ipynb

test: lint check-export $(VENV)/.has-test
	$(BIN)/nbdev-test
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.has-dev $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

export: $(VENV)/.has-dev
	$(BIN)/nbdev-export

check-export: $(VENV)/.has-dev
	$(BIN)/python tools/check_export.py

test-all: test test-models test-versions

test-models: $(VENV)/.has-test $(VENV)/.has-models
	$(BIN)/pytest -q -m slow

test-versions: .venv-oldest/.has-pins .venv-newest/.has-pins
	.venv-oldest/bin/pytest -q -n 2
	.venv-newest/bin/pytest -q -n 2

.venv-%/.has-pins: tests/versions/%.txt settings.ini
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --requirement $< --editable ".[test]"
	touch $@

# glibc's heap trimming can slow either side of a comparison by half, so it is pinned.
bench: $(VENV)/.has-bench
	MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_MMAP_THRESHOLD_=4000000000 PYTHONPATH=tests \
		$(BIN)/python benchmarks/run.py $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: settings.ini setup.py pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
