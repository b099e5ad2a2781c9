PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

# Most installed modules are never imported, so each is compiled to bytecode at its first import.
INSTALL = $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test verify lowest docs lint benchmark clean

demo: $(VENV)/.has-examples
	@$(BIN)/python -m examples.demo

test: $(VENV)/.has-test
	$(PYTEST) $(ARGS)

verify: $(VENV)/.has-test
	$(PYTEST) --verify $(if $(NAME),-k "$(NAME)") $(ARGS)

# Between them, these call every dependency. Old packages use what their own dependencies have
# since deprecated, so that is no error here.
LOWEST = .venv-lowest
LOWEST_TESTS = ppl_bandits tests/system tests/logs/test_logs.py tests/modeling/test_primitives.py \
	tests/agent/test_saving.py tests/agent/test_store.py tests/agent/test_crafted_files.py \
	tests/agent/test_databases.py tests/agent/test_migration.py \
	tests/inputs/test_containers.py tests/inputs/test_spans.py tests/inputs/test_times.py \
	tests/simulation/test_sweeps.py tests/service \
	tests/tracing/test_cache.py tests/tracing/test_devices.py tests/tracing/test_sameness.py
UV_INSTALL = $(LOWEST)/bin/uv pip install --quiet --python $(LOWEST)

lowest: PYTHON = python3.11
lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(UV_INSTALL) --resolution lowest-direct --only-binary :all: --requirements pyproject.toml \
		--extra dask --extra examples --extra parquet --extra postgres --extra serve
	$(UV_INSTALL) --editable ".[test]"
	$(LOWEST)/bin/python -m pytest -q -W ignore::DeprecationWarning $(LOWEST_TESTS) $(ARGS)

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
