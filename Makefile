PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
STOCK := .venv-stock
NEWEST := .venv-newest
STOCK_TESTS ?= $(addprefix tests/,test_architecture.py runtime objectives checkpoint/test_resume.py checkpoint/test_stored.py \
	export/test_export.py export/test_source.py model/test_fast_paths.py model/test_loading.py model/test_revision.py \
	model/lora/test_fused_layer.py model/lora/test_token_rows.py training/test_equalities.py)
# A file's tests share fixtures, so each file stays with one worker.
WORKERS ?= --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# Or each process of the tests would compile torch and transformers anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-ci test-all test-slow test-stock test-fp8 test-bitsandbytes test-trl test-newest lint lock

setup: $(READY)

# --no-deps: the lock is complete, and goes beyond Composer's own pins on purpose.
$(READY): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 13) else "llmft needs Python 3.11 or 3.12; name one, as in: make PYTHON=python3.12")'
	if command -v uv >/dev/null; then \
		uv venv --quiet --allow-existing --python $(PYTHON) .venv && install="uv pip install --quiet --python .venv"; \
	else \
		$(PYTHON) -m venv .venv && install="$(BIN)/python -m pip install --quiet"; \
	fi && $$install --no-deps -r requirements.lock && $$install --no-deps --no-build-isolation --editable .
	touch $@

demo: $(READY)
	$(BIN)/composer train.py yamls/quickstart.yaml

test: $(READY)
	$(BIN)/pytest $(WORKERS) -m quick

# One end-to-end case of each slow kind, and the stock stack's smoke tests.
test-ci: $(READY) $(STOCK)/.ready
	$(BIN)/pytest $(WORKERS) -m ci
	$(STOCK)/bin/pytest $(WORKERS) -m quick tests/runtime tests/checkpoint/test_stored.py

test-all: test test-slow test-stock test-fp8 test-bitsandbytes test-trl

test-slow: $(READY) $(STOCK)/.ready
	$(BIN)/pytest $(WORKERS) -m "not quick"

# What a plain `pip install .` resolves: --no-config leaves out the overrides in pyproject.toml.
$(STOCK)/.ready: pyproject.toml | $(READY)
	$(BIN)/uv venv --quiet --no-config --clear --python $(BIN)/python $(STOCK)
	$(BIN)/uv pip install --quiet --no-config --python $(STOCK) --editable . pytest pytest-timeout pytest-xdist flask flask-cors 'moto[s3]'
	touch $@

test-stock: $(STOCK)/.ready
	$(STOCK)/bin/pytest $(WORKERS) -m "not slow" $(STOCK_TESTS)

# torchao stays out of .venv, where transformers would import it in every run.
test-fp8: $(READY)
	$(BIN)/uv pip install --quiet --python .venv --no-deps --target .venv/torchao torchao==0.18.0
	PYTHONPATH=$(CURDIR)/.venv/torchao $(BIN)/pytest tests/kernels/test_fp8.py

# peft would import it in every run.
test-bitsandbytes: $(READY)
	$(BIN)/uv pip install --quiet --python .venv --no-deps --target .venv/bitsandbytes bitsandbytes==0.51.0
	PYTHONPATH=$(CURDIR)/.venv/bitsandbytes $(BIN)/pytest tests/model/test_quantized_sources.py -k bitsandbytes

test-trl: $(READY)
	$(BIN)/uv pip install --quiet --python .venv --no-deps --target .venv/trl trl==1.20.0
	PYTHONPATH=$(CURDIR)/.venv/trl $(BIN)/pytest tests/objectives/test_against_trl.py

# The current stack, but for the newest torch.
test-newest: $(READY)
	$(BIN)/uv venv --quiet --no-config --clear --python $(BIN)/python $(NEWEST)
	$(BIN)/uv pip install --quiet --no-config --python $(NEWEST) --no-deps -r requirements.lock --editable .
	$(BIN)/uv pip install --quiet --no-config --python $(NEWEST) --upgrade-package torch --upgrade-package torchvision torch torchvision
	$(NEWEST)/bin/pytest tests/runtime

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lock: $(READY)
	$(BIN)/uv pip compile pyproject.toml --quiet --extra dev --universal --python-version 3.11 --no-header --no-annotate --output-file requirements.lock
