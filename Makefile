# Every target does its own set-up. It needs only Python 3.11 or newer, and Rust.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Free-threaded Python needs NEEDS=test.
NEEDS ?= test binary
TEST_GROUPS := $(NEEDS:%=$(VENV)/%.group)
RUST := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)
CONVEX := tests/convex/node_modules/.package-lock.json
# Without Node, the tests of Convex are skipped.
CONVEX_IF_NODE := $(if $(shell command -v npm),$(CONVEX))
# The tests spend much of their time waiting for servers, so there are more workers than cores.
PYTEST := pytest -q --numprocesses 4 --dist loadgroup
# NumPy would start its threads in each of the many processes that the tests start.
test quick test-floors soak: export OPENBLAS_NUM_THREADS := 1
export PYO3_PYTHON := $(abspath $(BIN)/python)

.PHONY: build demo test-setup test quick floors-setup test-floors lint docs soak bench wheel clean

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

$(CONVEX): tests/convex/package-lock.json
	npm ci --prefix tests/convex --no-audit --no-fund

build: $(VENV)/built

demo: build
	$(BIN)/carpool demo

test-setup: build $(TEST_GROUPS)

test: test-setup $(CONVEX_IF_NODE)
	cargo test -q -p carpool-core
	$(BIN)/$(PYTEST) $(ARGS)

# What needs no server, and starts few processes.
QUICK := tests/core tests/batching tests/compat tests/resilience tests/test_basics.py \
  $(addprefix tests/migrations/,api kinds model undo format_2)

quick: test-setup
	$(BIN)/$(PYTEST) --without-servers $(QUICK) $(ARGS)

floors-setup: wheel
	$(PYTHON) -m venv --clear .venv-floors
	$(BIN)/python .ci/floors.py > .venv-floors/floors.txt
	$(BIN)/pip --python .venv-floors install -q -r .venv-floors/floors.txt --group test dist/*.whl polars

# The same tests, on the oldest version of each dependency that pyproject.toml allows.
test-floors: floors-setup $(CONVEX_IF_NODE)
	.venv-floors/bin/$(PYTEST) $(ARGS)

lint: test-setup $(VENV)/lint.group $(CONVEX)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest carpool._native
	$(BIN)/lint-imports
	cargo fmt --all --check
	cargo clippy -q --workspace --all-targets -- -D warnings
	@# Runs tsc, on the helper as `carpool convex init` writes it.
	$(BIN)/pytest -q tests/convex/test_helper.py -k type_check

docs: test-setup $(VENV)/docs.group
	$(BIN)/mkdocs build --strict

soak: test-setup
	$(BIN)/python -m tests.soak $(ARGS)

bench: test-setup $(VENV)/bench.group $(CONVEX_IF_NODE)
	$(BIN)/pytest -q benches $(ARGS)

wheel: | $(BIN)/maturin
	rm -rf dist
	$(BIN)/maturin build --release --sdist --interpreter $(BIN)/python --out dist

clean:
	rm -rf $(VENV) .venv-floors target dist site tests/convex/node_modules python/carpool/_native*.so
