PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
OLDEST := .venv-oldest/bin
PYTEST := pytest --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all test-oldest lint install lerobot

demo: .venv/.core  ## Train MuZero on CartPole-v1 and leave a video
	$(BIN)/deadreckon train muzero --steps 10000

test: .venv/.dev  ## Run the quick tests
	$(BIN)/$(PYTEST) -m 'not slow'

test-all: test  ## Run those, and then the slow ones
	$(BIN)/$(PYTEST) -m slow

test-oldest: .venv-oldest/.dev  ## Run all at the lowest versions that pyproject.toml allows
	$(OLDEST)/$(PYTEST)

lint: .venv/.dev  ## Check style, types and layering
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.dev  ## Put every extra into .venv

lerobot: .venv-lerobot/.done  ## Put lerobot into .venv-lerobot, for DEADRECKON_TEST_LEROBOT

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

# lerobot needs a newer Python, and torchvision, of which conda-forge has a small CPU build.
.venv-lerobot/.done:
	micromamba create --quiet --yes --prefix ./.venv-lerobot --channel conda-forge \
		python=3.12 pip pytorch-cpu 'torchvision=*=cpu*' 'libblas=*=*openblas'
	.venv-lerobot/bin/python -m pip install --quiet --no-compile 'lerobot[dataset]==0.7.1'
	@touch $@

# pip can only prefer the newest versions. The second install keeps what the first has chosen.
.venv-oldest/.dev: export VIRTUAL_ENV := .venv-oldest
.venv-oldest/.dev: pyproject.toml
	$(PYTHON) -m venv --clear .venv-oldest
	$(OLDEST)/python -m pip install --quiet uv
	$(OLDEST)/uv pip install --quiet --resolution lowest-direct --requirements pyproject.toml --extra all
	$(OLDEST)/uv pip install --quiet --editable '.[dev]'
	$(OLDEST)/uv pip install --quiet --no-deps robosuite
	@touch $@
