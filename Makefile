PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install train collapse test test-slow test-real test-verl test-oldest lint bench wheels gpu lock

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# make train ARGS="--config configs/granite_recorded.yaml"
train: $(INSTALLED)
	$(BIN)/accelerate launch train.py $(ARGS)

# Trains against a sampler whose weights are off, without and with the corrections, and overlays the two in a report.
COLLAPSE := $(BIN)/python train.py --config configs/collapse.yaml resume=true
collapse: $(INSTALLED)
	test -e runs/cipher/model || $(BIN)/python -m trainers.tasks.cipher runs/cipher
	$(COLLAPSE) output_dir=runs/uncorrected loss.weight=none loss.centering=false replay.routes=false
	$(COLLAPSE) output_dir=runs/corrected
	$(BIN)/replay report runs/uncorrected runs/corrected --output runs/collapse.html

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow $(ARGS)

test-real: $(INSTALLED)
	$(BIN)/pytest -m real_model --capture no $(ARGS)

# verl needs an older transformers than the rest of the project.
VERL := build/verl
$(VERL)/.installed: tests/integrations/verl/requirements.txt
	test -x $(VERL)/bin/python || $(PYTHON) -m venv $(VERL)
	$(VERL)/bin/python -m pip install --quiet --requirement $<
	$(VERL)/bin/python -m pip install --quiet --no-deps .
	touch $@

test-verl: $(VERL)/.installed
	$(VERL)/bin/pytest tests/integrations/verl $(ARGS)

# The oldest torch, transformers and TRL that the project accepts. GPU images lag behind, and often hold these.
OLDEST := build/oldest
$(OLDEST)/.installed: pyproject.toml Makefile
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --editable '.[dev]' \
		'torch==2.11.*' 'transformers==5.17.*' 'accelerate==1.15.*' 'trl==1.20.*'
	touch $@

test-oldest: $(OLDEST)/.installed
	OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

# Downloads what a GPU image lacks into .wheels/, to be copied there with the tree.
wheels: $(INSTALLED)
	$(BIN)/python -m benchmarks.wheels download $(ARGS)

# The most valuable first. What has run is not run again, so the later names stand for the rest of each benchmark.
GPU_RUNS ?= checks:test-shapes,test-score-one_flash gpus:layout-experts training:recorded head:dense step:short,long \
	training:throughput-granite-full,throughput-qwen-LoRA sampler:generate checks gpus \
	training head step sampler:continuous operations size_rule scaling sampler
GPU_OPTIONS := $(if $(REHEARSE),--device cpu --rehearse,--device cuda --minutes 8.5 --row-seconds 150)

# Runs in the machine's own Python, with no network. REHEARSE=1 runs it all on the CPU at toy sizes.
gpu:
	$(PYTHON) -m benchmarks.wheels install
	PYTHONPATH=$(CURDIR)/build/gpu/site-packages$${PYTHONPATH:+:$$PYTHONPATH} HF_HUB_OFFLINE=1 \
		$(PYTHON) -m benchmarks $(GPU_RUNS) $(GPU_OPTIONS) --output runs/gpu.md $(ARGS)

# Pins what is installed. The build tag is dropped, so that each machine takes its own build of torch.
lock: $(INSTALLED)
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt
