# Each target sets up what it needs: uv in .tools, and the locked packages in .venv.
UV := .tools/bin/uv
BIN := .venv/bin
SYNC := $(UV) sync --locked --inexact
NEWEST := .venv-newest
INTO_NEWEST := $(UV) --directory / pip install --quiet --compile-bytecode --python "$(CURDIR)/$(NEWEST)"
ON_NEWEST := tests/test_internals.py tests/flows/test_families.py tests/checkpoints tests/grpo/test_chat.py \
	$(addprefix tests/gpu/test_,trainer.py long_trees.py router_replay.py torch_generator.py vllm_generator.py)
IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=worksteal

# Without bytecode caches, every worker process takes many seconds longer to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install quickstart dev docs lint test test-fast test-long test-gpu newest test-newest nightly-newest dev-benchmark benchmark gpu-check

install: $(UV)
	$(SYNC) --no-default-groups $(if $(EXTRA),--extra $(EXTRA))

quickstart: install
	$(BIN)/grpoflow run quickstart $(ARGS)

dev: $(UV)
	$(SYNC) --all-extras

docs: dev
	$(BIN)/mkdocs build

lint: docs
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

# From outside this folder, where the lock's versions do not bind. The last line goes past grpoflow's own caps.
newest: $(UV)
	$(UV) venv --quiet --allow-existing $(NEWEST)
	$(INTO_NEWEST) --editable "$(CURDIR)[vllm,megatron]" --group "$(CURDIR)/pyproject.toml:dev"
	$(INTO_NEWEST) --upgrade-package vllm --upgrade-package transformers vllm transformers

test-newest: newest
	OMP_NUM_THREADS=1 $(NEWEST)/bin/pytest -m "not gpu and not ray" $(ON_NEWEST) $(ARGS)

nightly-newest: newest
	$(NEWEST)/bin/python -m tests.cpu_suite --case vllm $(ARGS)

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
