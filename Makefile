PYTHON ?= python3
BIN := .venv/bin
# .ci/run puts the programs that Debian lacks here.
export PATH := $(PATH):$(CURDIR)/build/tools/bin

.PHONY: run test lint

run: .venv/installed-run
	$(BIN)/ccformer demo

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/installed-dev build/types/ccformer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

EXTRAS_run := cpu,train,loadtest
EXTRAS_dev := dev

.venv/installed-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS_$*)]'
	touch $@

# mypy finds a package by its folder's name, and the package is the repository's root.
build/types/ccformer:
	mkdir -p build/types
	ln -s ../.. $@
