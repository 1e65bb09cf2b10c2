PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: run test lint docs install bench gpu-check

# make run ARGS="experiment=smoke seed=1"
run: $(READY)
	$(BIN)/ninefold run $(ARGS)

# Two workers share the cores, so a waiting thread must sleep rather than spin.
test: $(READY)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p ninefold
	$(BIN)/mypy benchmarks examples scripts
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python scripts/config_reference.py

# make bench ARGS="A C"
bench: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

# make gpu-check ARGS=--rehearse
gpu-check: $(READY)
	$(BIN)/python -m benchmarks.gpu.check $(ARGS)

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
