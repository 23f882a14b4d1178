PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow lint format openapi

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# The SDK by itself, beside Flower, whose pins the server's packages need not meet. It borrows
# torch from .venv, to save a second copy of several gigabytes.
.venv-flower/.installed: sdk/pyproject.toml .venv/.installed
	rm -rf .venv-flower
	$(PYTHON) -m venv .venv-flower
	.venv-flower/bin/pip install --quiet --editable sdk "flwr~=1.42.0"
	.venv-flower/bin/pip check
	echo $(CURDIR)/.venv/lib/python3*/site-packages \
		> "$$(echo .venv-flower/lib/python3*/site-packages)/zz-borrowed.pth"
	touch $@

demo: install
	$(BIN)/fedforget demo

# The tests start hundreds of processes, which should not each compile the source.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2

test: .venv-flower/.installed
	$(PYTEST) --dist loadfile --no-loadscope-reorder -m "not slow"

test-slow: .venv-flower/.installed
	$(PYTEST) --dist worksteal -m slow

lint: .venv-flower/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --python-executable .venv-flower/bin/python
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

openapi: install
	$(BIN)/python -m fedforget_server.openapi > openapi/openapi.json
