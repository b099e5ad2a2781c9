PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test verify docs lint benchmark clean

demo: $(VENV)/.has-examples
	@$(BIN)/python -m examples.demo

test: $(VENV)/.has-dev
	$(PYTEST) $(ARGS)

verify: $(VENV)/.has-dev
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
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(if $(filter dev,$*),$(BIN)/python -m pip install --quiet --no-deps flax msgpack treescope)
	touch $@
