PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
STOCK := .venv-stock
STOCK_TESTS ?= $(patsubst %,tests/test_%.py,architecture equalities export export_source fast_paths loading lora_layer resume revision stored token_rows)
# A file's tests share fixtures, so each file stays with one worker.
WORKERS ?= --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: setup demo test test-all test-slow test-stock test-fp8 lint lock

setup: $(READY)

# --no-deps: the lock is complete, and goes beyond Composer's own pins on purpose.
$(READY): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 13) else "llmft needs Python 3.11 or 3.12; name one, as in: make PYTHON=python3.12")'
	if command -v uv >/dev/null; then \
		uv venv --quiet --allow-existing --python $(PYTHON) .venv && install="uv pip install --python .venv --compile-bytecode"; \
	else \
		$(PYTHON) -m venv .venv && install="$(BIN)/python -m pip install --quiet"; \
	fi && $$install --no-deps -r requirements.lock && $$install --no-deps --no-build-isolation --editable .
	touch $@

demo: $(READY)
	$(BIN)/composer train.py yamls/quickstart.yaml

test: $(READY)
	$(BIN)/pytest $(WORKERS) -m "not slow and not sweep"

test-all: test test-slow test-stock test-fp8

test-slow: $(READY)
	$(BIN)/pytest $(WORKERS) -m "slow or sweep"

# What a plain `pip install .` resolves: --no-config leaves out the overrides in pyproject.toml.
$(STOCK)/.ready: pyproject.toml | $(READY)
	$(BIN)/uv venv --quiet --no-config --clear --python $(BIN)/python $(STOCK)
	$(BIN)/uv pip install --quiet --no-config --compile-bytecode --python $(STOCK) --editable . pytest pytest-timeout pytest-xdist flask flask-cors 'moto[s3]'
	touch $@

test-stock: $(STOCK)/.ready
	$(STOCK)/bin/pytest $(WORKERS) -m "not slow" $(STOCK_TESTS)

# torchao stays out of .venv, where transformers would import it in every run.
test-fp8: $(READY)
	$(BIN)/uv pip install --quiet --python .venv --no-deps --target .venv/torchao torchao==0.18.0
	PYTHONPATH=$(CURDIR)/.venv/torchao $(BIN)/pytest tests/test_fp8.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lock: $(READY)
	$(BIN)/uv pip compile pyproject.toml --quiet --extra dev --universal --python-version 3.11 --no-header --no-annotate --output-file requirements.lock
