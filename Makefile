PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo lint test

setup: .venv/.installed

# torch goes first and alone, so that no other package's requirement chooses its build.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch==2.13.0
	$(BIN)/pip install -q -c constraints.txt -e '.[dev,events,nixl,plot,ray]'
	touch $@

demo: setup
	$(BIN)/kvferry generate HuggingFaceTB/SmolLM2-135M-Instruct --max-tokens 48 \
		--prompt "What is the capital of France?" \
		--prompt "Explain in one sentence what a ferry does."

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n 2 --dist loadfile
