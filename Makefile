# Needs Python 3.11 or later, and make. Everything else is installed into .venv.

PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c requirements.lock

# Tests start some hundred processes, and each would otherwise compile our modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint bench lock

run: .venv/.has-kernmill
	$(BIN)/kernmill serve --demo $(ARGS)

# The solver is compiled first, so that no test waits for it. Many tests wait on servers, so four
# processes suit even two cores.
test: .venv/.has-dev
	$(BIN)/python -c 'from kernmill_solver.warmup import warm_up; warm_up()'
	$(BIN)/python -m pytest --numprocesses 4 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: .venv/.has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	DENO_NO_UPDATE_CHECK=1 $(BIN)/deno lint --quiet --ignore=app/kernmill_app/dashboard/vendor app/kernmill_app/dashboard

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks $(if $(DATA),--data $(DATA),--quick)

# Keeps the pins that still fit pyproject.toml. ARGS=--upgrade moves them all.
lock: .venv/.has-pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --group bench --universal \
		--python-version 3.11 --no-header --no-annotate --quiet -o requirements.lock $(ARGS)

# Dependency groups need pip 25.1.
.venv/.has-pip:
	@test -n "$(PYTHON)" || { echo "Kernmill needs Python 3.11 or later; set PYTHON."; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check 'pip>=25.1'
	@touch $@

.venv/.has-kernmill: .venv/.has-pip pyproject.toml requirements.lock
	$(INSTALL) --editable .
	@touch $@

.venv/.has-dev .venv/.has-bench: .venv/.has-%: .venv/.has-kernmill
	$(INSTALL) --group $*
	@touch $@
