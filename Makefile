PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 3 --dist loadfile
KILLS ?= 1000
SEED ?= 1
GPU ?= gpu
MINUTES ?= 30
TOOLS := conda-pack etcd fish grpcurl kubernetes-client kubernetes-server prometheus zsh

.PHONY: serve check test bytecode tools test-gpu lint bench bench-gpu chaos soak fuzz clean

serve: .venv/.base
	$(BIN)/stubd serve models --watch

# Lint, and every test that tests/slow.txt does not list. This needs no torch.
check: lint .venv/.check bytecode
	$(PYTEST) --fast

test: .venv/.test bytecode
	$(PYTEST)

# Under PYTHONDONTWRITEBYTECODE, every server that a test or the benchmark starts would compile stubd anew.
bytecode: | $(BIN)/python
	$(BIN)/python -m compileall -q proxy shm stub

# Programs that some tests run, and skip without. This needs micromamba.
tools: .venv/.tools

test-gpu: .venv/.test .venv/.$(GPU)
	$(BIN)/python -m pip install --quiet 'tritonclient[cuda]'
	STUBD_TEST_GPU=1 $(BIN)/pytest $$(find tests -name 'test_gpu_*.py')

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench bytecode
	$(BIN)/python -m bench $(ARGS)

bench-gpu: .venv/.test .venv/.$(GPU)
	$(BIN)/python -m bench.gpu $(ARGS)
	$(BIN)/python -m bench.gpu_models

chaos: .venv/.base
	$(BIN)/python -m chaos --kills $(KILLS) --seed $(SEED) --front-ends 0
	$(BIN)/python -m chaos --kills $(KILLS) --seed $(SEED) --front-ends 2

soak: .venv/.base
	$(BIN)/python -m chaos.soak --minutes $(MINUTES) --seed $(SEED)

fuzz: .venv/.fuzz
	$(BIN)/python -m fuzz $(ARGS)

clean:
	rm -rf .venv

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.tools: Makefile | $(BIN)/python
	rm -rf .venv/tools
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/tools" --channel conda-forge $(TOOLS)
	touch $@

.venv/.$(GPU) .venv/.check .venv/.test .venv/.lint .venv/.bench .venv/.fuzz: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
