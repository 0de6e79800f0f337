PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install train test test-slow test-real lint bench gpu lock

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# make train ARGS="--config configs/granite_recorded.yaml"
train: $(INSTALLED)
	$(BIN)/accelerate launch train.py $(ARGS)

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow $(ARGS)

test-real: $(INSTALLED)
	$(BIN)/pytest -m real_model --capture no $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

# Runs in the machine's own environment: torch, triton, transformers, accelerate, peft, einops and pytest are enough.
gpu:
	$(PYTHON) -m pytest -m gpu tests/gpu
	$(PYTHON) -m benchmarks --device cuda $(ARGS)

# Pins what is installed. The build tag is dropped, so that each machine takes its own build of torch.
lock: $(INSTALLED)
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt
