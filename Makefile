PYTHON ?= python3
BIN := .venv/bin
GPU_BENCHMARKS := $(addprefix gpu-,job tag train-tagger finetune scst vlm-finetune grpo decode greedy)

.PHONY: install demo lint test gpu gpu-tests gpu-demo $(GPU_BENCHMARKS) faults schema

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/raycap demo

schema: install
	$(BIN)/raycap schema > jobs/job.schema.json
	$(BIN)/raycap schema --markdown > docs/reference.md

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

gpu: gpu-tests gpu-demo $(GPU_BENCHMARKS)

gpu-tests: install
	DS_ACCELERATOR=cuda $(BIN)/pytest tests/test_gpu.py

gpu-demo: install
	rm -rf build/gpu/demo build/gpu/demo-on-cuda
	$(BIN)/raycap demo --out build/gpu/demo
	$(BIN)/raycap demo --out build/gpu/demo-on-cuda --set device=cuda

$(GPU_BENCHMARKS): gpu-%: install
	mkdir -p build/gpu
	$(BIN)/python -m benchmarks $* --device cuda --json > build/gpu/$*.json

# A peer of the `tag` benchmark. It needs an older pyarrow, and so a folder of its own.
build/daft: | install
	$(BIN)/pip install --target $@ daft==0.7.26

# RAYCAP_FAULT_SEED draws other moments to strike at.
faults: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m 'slow or not slow' tests/faults tests/store
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow --ignore tests/faults --ignore tests/store
