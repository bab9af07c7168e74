# Each target sets up what it needs: uv in .tools, and the locked packages in .venv.
UV := .tools/bin/uv
BIN := .venv/bin
SYNC := $(UV) sync --locked --inexact --quiet
IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=worksteal

# Without bytecode caches, every worker process takes many seconds longer to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install quickstart dev lint test test-fast test-long test-gpu dev-benchmark benchmark gpu-check

install: $(UV)
	$(SYNC) --no-default-groups $(if $(EXTRA),--extra $(EXTRA))

quickstart: install
	$(BIN)/grpoflow run quickstart $(ARGS)

dev: $(UV)
	$(SYNC) --all-extras

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(IN_PARALLEL) -m "not gpu and not ray and not long" $(ARGS)
	$(BIN)/pytest -m "ray and not long" $(ARGS)

test-fast: dev
	$(IN_PARALLEL) -q -m "not gpu and not slow and not long" $(ARGS)

test-long: dev
	$(BIN)/pytest -m long $(ARGS)

test-gpu: dev
	$(BIN)/pytest -m gpu $(ARGS)

dev-benchmark: $(UV)
	$(SYNC) --all-extras --group benchmark

benchmark: dev-benchmark
	$(BIN)/python -m benchmarks.step_time $(ARGS)

# This one installs nothing, since a GPU's host may have no network.
PYTHON ?= $(or $(wildcard $(BIN)/python),python3)
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

# From outside this folder, where pyenv would insist on the Python in .python-version. uv finds or fetches that one.
$(UV):
	cd / && python3 -m venv "$(CURDIR)/.tools"
	.tools/bin/pip install --quiet "uv>=0.9"
