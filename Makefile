PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

# Most installed modules are never imported, so each is compiled to bytecode at its first import.
INSTALL = $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test verify docs lint benchmark clean

demo: $(VENV)/.has-examples
	@$(BIN)/python -m examples.demo

test: $(VENV)/.has-test
	$(PYTEST) $(ARGS)

verify: $(VENV)/.has-test
	$(PYTEST) --verify $(if $(NAME),-k "$(NAME)") $(ARGS)

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs build

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.has-benchmarks
	PPL_BANDITS_CACHE=off $(BIN)/python benchmarks/speed.py $(ARGS)

clean:
	rm -rf .venv .venv-* .compiled output site

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One test needs Flax's layers, but not the fifty packages behind its checkpoints.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	$(if $(filter test,$*),$(INSTALL) --no-deps flax msgpack treescope)
	touch $@
