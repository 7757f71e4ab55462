# Each target first installs what it needs into $(VENV), which is made if it is not there.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
DEVICE ?= cpu
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench torch

demo: $(VENV)/.with-demo
	$(BIN)/python -m docs.demo

test: $(VENV)/.with-test
	$(BIN)/python -m pip install --quiet --no-deps -r test/peers.txt
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder --device $(DEVICE)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.with-docs
	$(BIN)/mkdocs build --strict --config-file .mkdocs.yml

bench: $(VENV)/.with-bench
	$(BIN)/python -m pip install --quiet --no-deps -r benchmarks/peers.txt
	$(BIN)/python -m benchmarks.compare --device $(DEVICE)

# Another TORCH gives another stamp, so that it is installed.
WITH_TORCH := $(VENV)/.$(subst =,-,$(TORCH))

torch: $(WITH_TORCH)

# Before anything else, or pip would take the newest release that the package accepts.
$(WITH_TORCH):
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install $(TORCH)
	rm -f $(VENV)/.torch*
	touch $@

$(VENV)/.with-%: pyproject.toml $(WITH_TORCH)
	$(BIN)/python -m pip install --quiet -e ".[$*]"
	touch $@
