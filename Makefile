PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench

demo: $(VENV)/with-test
	$(BIN)/fairveil run adult

# The test of the API reference needs numpydoc, from the docs extra.
# Each core has its own process, so the libraries' threads would only spin against each other.
# Modules are distributed in the order that tests/conftest.py sets.
test: $(VENV)/with-test $(VENV)/with-docs
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto \
		--dist loadfile --no-loadscope-reorder

# mypy cannot follow package-dir in place, so it reads an installed copy, which checks the
# packaging too.
lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/installed build/lib build/bdist.*
	$(BIN)/pip install --quiet --no-deps --target build/installed .
	cd build/installed && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml \
		--cache-dir $(CURDIR)/.mypy_cache -p fairveil

# The site is build/docs/index.html. A full rebuild reports every warning, and each one is an error.
docs: $(VENV)/with-docs
	rm -rf build/docs docs/generated
	$(BIN)/sphinx-build --fail-on-warning --quiet --conf-dir docs . build/docs

bench: $(VENV)/with-bench
	$(BIN)/python benchmarks/run.py

# with-NAME records that the package is installed with the extra NAME.
$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
