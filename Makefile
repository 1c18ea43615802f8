SWEEP ?= demo
DATA ?= data
OUT ?= out
LAUNCHER ?= local
PYTHON ?= python3
# More options for sweep, paper, leaderboard, test and bench, as in ARGS="--set seeds=[0]"
ARGS ?=

BIN := .venv/bin
INSTALLED := .venv/installed
# Through the environment, so that a path with spaces or quotes stays one argument.
export SWEEP DATA OUT LAUNCHER

.PHONY: sweep paper leaderboard test lint bench install docs

sweep: $(INSTALLED)
	@$(BIN)/python -m tta_bench.sweep "$$SWEEP" --data "$$DATA" --out "$$OUT" --launcher "$$LAUNCHER" $(ARGS)

paper: $(INSTALLED)
	@$(BIN)/python -m tta_bench paper --data "$$DATA" --out "$$OUT" --launcher "$$LAUNCHER" $(ARGS)

leaderboard: $(INSTALLED)
	@$(BIN)/python -m tta_bench leaderboard --data "$$DATA" --out "$$OUT" --launcher "$$LAUNCHER" $(ARGS)

# The third worker uses the core that the Slurm tests leave idle. tests/conftest.py starts the longest files first.
test: $(INSTALLED)
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	@$(BIN)/python -m benchmarks $(ARGS)

docs: $(INSTALLED)
	$(BIN)/python -m tta_bench list settings > docs/algorithms.md

install: $(INSTALLED)

# The compat mode puts the checkout on sys.path. Otherwise a clone named tta_bench hides the package from a script beside it.
$(INSTALLED): setup.cfg setup.py
	@$(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --editable ".[dev]" --config-settings editable_mode=compat >&2
	@touch $@
