PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test docs matrix lint benchmark clean

demo: $(VENV)/.has-examples
	$(BIN)/python -m examples.demo

test: $(VENV)/.has-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs build

matrix: $(VENV)/.has-dev
	$(BIN)/python tests/support/matrix.py $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.has-benchmarks
	$(BIN)/python benchmarks/speed.py $(ARGS)

clean:
	rm -rf .venv .venv-* .jax_cache output site

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One test needs Flax's layers, but not the fifty packages behind its checkpoints.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(if $(filter dev,$*),$(BIN)/python -m pip install --quiet --no-deps flax msgpack treescope)
	touch $@
