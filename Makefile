PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench

demo: .venv/.ready
	$(BIN)/spirula demo

test: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

# REFERENCE is a folder whose published_code.py loads the authors' code: see docs/results.md.
bench: .venv/.ready
	@test -n "$(REFERENCE)" || { echo "Usage: make bench REFERENCE=folder"; exit 2; }
	$(BIN)/pip install -q -c constraints.txt -e ".[bench]"
	for file in benchmarks/[!c]*.py; do $(BIN)/python $$file --reference $(REFERENCE) || exit; done

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
