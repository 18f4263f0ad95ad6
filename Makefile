PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
DEVICE ?= cpu
BIN := .venv/bin
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

.PHONY: demo test test-all test-oldest bench bench-all

demo: .venv/installed
	$(BIN)/python recipes/ASR/train.py recipes/ASR/hparams/demo.yaml

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PYTEST) -m "not slow" --device $(DEVICE)

test-all: test
	$(PYTEST) -m slow --device $(DEVICE)
ifeq ($(DEVICE),cpu)
# The stand-in for a GPU is slow. `make test-all DEVICE=gpu` runs every model through every test on it.
	$(PYTEST) --device gpu --one-in 8 tests
endif

test-oldest: BIN := .venv-oldest/bin
test-oldest: .venv-oldest/installed
	$(PYTEST) --device $(DEVICE)

bench: .venv/installed
	$(BIN)/python -m benchmarks.cliffs --device $(DEVICE)
	$(BIN)/python -m benchmarks.models --device $(DEVICE) --only whole encoders --brief
	$(BIN)/python -m benchmarks.launches

bench-all: bench
	$(BIN)/python -m benchmarks.cliffs --device $(DEVICE) --shapes 8x100 0x1000 128x50 --rounds 3
	$(BIN)/python -m benchmarks.cliffs --device $(DEVICE) --bf16
	$(BIN)/python -m benchmarks.models --device $(DEVICE) --only whole encoders --brief --bf16
	$(BIN)/python -m benchmarks.models --device $(DEVICE) --only encoders skewed
	$(BIN)/python -m benchmarks.foreign
	$(BIN)/python -m benchmarks.long_audio
	$(BIN)/python -m benchmarks.layers --device $(DEVICE)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# SpeechBrain 1.0.0 imports requests without declaring it, and predates huggingface_hub 1.
.venv-oldest/installed: pyproject.toml
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --editable ".[test]" \
		speechbrain==1.0.0 torch==2.6.0 torchaudio==2.6.0 \
		requests "huggingface_hub<1"
	touch $@
