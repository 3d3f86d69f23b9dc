PYTHON ?= python3
VENV ?= .venv
# The version that the tests are run on. pip would otherwise fetch the newest.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test test-safety test-untimed test-stalls lint docs versions

demo: $(VENV)/.installed
	$(BIN)/gpudoctor demo

# Tests that rest on no speed run side by side, and those of stalls and tuning mostly sleep.
# The others need both cores to themselves.
UNTIMED := tests/diagnosis tests/outputs tests/traces $(wildcard tests/test_*.py tests/gpu/test_*_rules.py) \
	$(patsubst %,tests/integrations/test_%.py,run_command notebook output_places private_attributes set_at compiled life_cycle rank_rules remote_folders trackers) \
	$(patsubst %,tests/gpu/test_gpu_%.py,generated_workloads cuda_calls sharded_ranks replay field_cases)

test: lint
	$(MAKE) --jobs=3 --output-sync --no-print-directory test-safety test-stalls test-untimed
	$(BIN)/pytest $(addprefix --ignore=,tests/safety tests/stalls tests/tuning $(UNTIMED))

test-safety:
	$(BIN)/pytest tests/safety

test-stalls:
	$(BIN)/pytest tests/stalls tests/tuning

test-untimed:
	$(BIN)/pytest $(UNTIMED)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python docs/make_patches.py > docs/patches.md
	$(BIN)/python docs/make_advisories.py > docs/advisories.md

versions: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/versions

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
