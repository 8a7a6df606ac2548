# Every target sets up what it needs in $(VENV), and works offline after that.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# fastai orders a table's columns by their hashes, unless it is given `cont_names`.
NOTEBOOKS = PYTHONHASHSEED=0 OMP_NUM_THREADS=1 $(BIN)/python tools/run_notebooks.py

.PHONY: demo test test-full lint export check-export test-all test-slow test-versions bench scorecard docs manual outputs

demo: $(VENV)/.has-dev $(VENV)/.has-test
	$(BIN)/python tools/demo.py nbs/quickstart.ipynb

# `test` runs the source notebooks, the fault pages, which trigger every code, and a few quick tests of each feature.
# `test-full` runs whatever is not named here.
QUICK_NOTEBOOKS = nbs/core nbs/faults
QUICK_TESTS = $(addprefix tests/, base/test_notebooks.py base/test_registry.py base/test_released.py base/test_upstream.py \
	checkpoint/test_formats.py checks/test_fixes.py checks/test_no_false_alarms.py diagnosis guard/test_numerics.py \
	recovery/test_bad_data.py recovery/test_differential.py state/test_snapshots.py sweep/test_sweep.py)

test: lint check-export $(VENV)/.has-test
	$(NOTEBOOKS) $(QUICK_NOTEBOOKS)
	$(BIN)/pytest -q -n 2 $(QUICK_TESTS)

test-full: $(VENV)/.has-dev $(VENV)/.has-test
	$(NOTEBOOKS) $(filter-out $(QUICK_NOTEBOOKS), $(wildcard nbs/*))
	$(BIN)/pytest -q -n 2 $(addprefix --ignore=, $(QUICK_TESTS))

lint: $(VENV)/.has-dev $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

export: $(VENV)/.has-dev
	$(BIN)/nbdev-export

check-export: $(VENV)/.has-dev
	$(BIN)/python tools/check_export.py

test-all: test test-full test-slow test-versions

test-slow: $(VENV)/.has-dev $(VENV)/.has-test $(VENV)/.has-models
	$(BIN)/pytest -q -n 2 -m slow

test-versions: .venv-oldest/.has-pins .venv-newest/.has-pins
	.venv-oldest/bin/pytest -q -n 2
	.venv-newest/bin/pytest -q -n 2

.venv-%/.has-pins: tests/versions/%.txt settings.ini
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --requirement $< --editable ".[test]"
	touch $@

# glibc's heap trimming can slow either side of a comparison by half, so it is pinned.
# recovery.py reads the best rates that regret.py finds.
ONLY ?= costs fits sweeps checkpoints data regret recovery stuck fixes copies shifts review
bench: $(VENV)/.has-bench
	for script in $(ONLY); do \
		MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_MMAP_THRESHOLD_=4000000000 PYTHONPATH=tests \
			$(BIN)/python benchmarks/$$script.py || exit 1; \
	done

# False alarms and named faults. `make scorecard ARGS=--help` lists its options.
ARGS ?= --recover
scorecard: $(VENV)/.has-bench
	@PYTHONPATH=benchmarks $(BIN)/python -m scorecard $(ARGS)

# Run every notebook, and save what it shows. The site is built from these outputs.
outputs: $(VENV)/.has-dev $(VENV)/.has-test
	PYTHONWARNINGS=ignore::FutureWarning $(NOTEBOOKS) --save
	$(BIN)/python tools/tidy_outputs.py

# The site goes to _docs/. The README's links lead to the notebooks.
# `manual` leaves out the pages of the source, which take four fifths of the time.
manual: PAGES = --skip-folder-re '^core$$|^[_.]'
docs manual: $(VENV)/.has-dev $(VENV)/.has-test $(if $(shell command -v quarto),,$(VENV)/bin/quarto)
	$(BIN)/nbdev-docs $(PAGES)
	$(BIN)/nbdev-readme
	perl -pi -e 's,\]\(([\w/]+\.ipynb),](nbs/$$1,g' README.md

# Where Quarto is not installed, take conda-forge's build, which has to run inside its environment.
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
$(VENV)/bin/quarto: | $(BIN)/python
	@test -n "$(CONDA)" || { echo "The docs need Quarto (https://quarto.org), or micromamba to fetch it."; exit 1; }
	$(CONDA) create --quiet --yes --prefix $(abspath $(VENV))/quarto --override-channels --channel conda-forge quarto
	printf '#!/bin/sh\nexec "%s" run --prefix "%s" quarto "$$@"\n' "$(CONDA)" "$(abspath $(VENV))/quarto" > $@
	chmod +x $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: settings.ini setup.py pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
