PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench bench-gpu

demo: .venv/ready
	$(BIN)/python examples/diabetes.py

test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

bench: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)

# .venv has the CPU build of torch, so set PYTHON to an interpreter with a CUDA build.
bench-gpu:
	$(PYTHON) -m benchmarks.gpu

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
