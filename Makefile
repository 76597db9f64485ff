# Every target does its own set-up. It needs only Python 3.11 or newer, and Rust.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Free-threaded Python needs NEEDS=test.
NEEDS ?= test binary
TEST_GROUPS := $(NEEDS:%=$(VENV)/%.group)
RUST := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)
export PYO3_PYTHON := $(abspath $(BIN)/python)

.PHONY: build demo test lint bench wheel clean

$(BIN)/maturin:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'pip>=25.1' 'maturin>=1.9.4,<2'

# One stamp for each dependency group of pyproject.toml.
$(VENV)/%.group: pyproject.toml | $(BIN)/maturin
	$(BIN)/python -m pip install -q --group $*
	touch $@

$(VENV)/built: pyproject.toml $(RUST) | $(BIN)/maturin
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pip install -q --no-build-isolation -e .
	touch $@

build: $(VENV)/built

demo: build
	$(BIN)/carpool demo

test: build $(TEST_GROUPS)
	cargo test -q -p carpool-core
	$(BIN)/pytest -q $(ARGS)

lint: build $(TEST_GROUPS) $(VENV)/lint.group
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest carpool._native
	$(BIN)/lint-imports
	cargo fmt --all --check
	cargo clippy -q --workspace --all-targets -- -D warnings

bench: build $(TEST_GROUPS) $(VENV)/bench.group
	$(BIN)/pytest -q benches $(ARGS)

wheel: | $(BIN)/maturin
	rm -rf dist
	$(BIN)/maturin build --release --sdist --interpreter $(BIN)/python --out dist

clean:
	rm -rf $(VENV) target dist python/carpool/_native*.so
