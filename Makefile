PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint install

demo: .venv/.core  ## Train MuZero on CartPole-v1 and leave a video
	$(BIN)/deadreckon train muzero --steps 10000

test: .venv/.dev  ## Run the tests
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: .venv/.dev  ## Check style, types and layering
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.dev  ## Put every extra into .venv

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	@# Its own requirements would downgrade NumPy and overwrite OpenCV. The extra has what it needs.
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps robosuite
	@touch $@ .venv/.core
