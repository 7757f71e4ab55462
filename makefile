# Each target first installs what it needs into $(VENV), which is made if it is not there.
PYTHON ?= python3
VENV ?= .venv
TORCH := torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench torch

demo: $(VENV)/.with-demo
	$(BIN)/python -m docs.demo

test: $(VENV)/.with-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder --device $(or $(DEVICE),cpu)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.with-docs
	$(BIN)/mkdocs build --strict --config-file .mkdocs.yml

bench: $(VENV)/.with-bench
	$(BIN)/python -m pip install --quiet --no-deps -r benchmarks/peers.txt
	$(BIN)/python -m benchmarks.compare

torch: $(VENV)/.torch

# Before anything else, or pip would take the newest release that the package accepts.
$(VENV)/.torch:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install $(TORCH)
	touch $@

$(VENV)/.with-%: pyproject.toml $(VENV)/.torch
	$(BIN)/python -m pip install --quiet -e ".[$*]"
	touch $@
