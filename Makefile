# Every target sets up what it needs in .venv. TORCH picks the version; any from 2.11 to 2.16 works.
PYTHON ?= python3
TORCH ?= 2.13.0
# "tensorrt" or "rtx": what `make demo` and `make bench` install when there is a GPU.
EXTRA ?= tensorrt
BIN := .venv/bin
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
# The demo uses the Torch-TensorRT that is already there, if any.
READY := $(if $(and $(GPU),$(filter demo,$(or $(MAKECMDGOALS),demo))),$(shell \
	$(PYTHON) -c 'import torch_tensorrt, trt_minimize.hunt.pipeline' >/dev/null 2>&1 && echo yes))

.PHONY: demo test test-promises test-slow agreement random onnx-node-tests upstream lint install-check bench schema

demo: $(if $(READY),,.venv/base $(if $(GPU),.venv/$(EXTRA)))
	$(if $(READY),$(PYTHON),$(BIN)/python) -m fixtures.demo

test: .venv/dev
	$(BIN)/pytest -q -n auto --maxprocesses 4

test-promises: .venv/dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow $(addprefix --ignore tests/test_,agreement.py manual.py) -k 'not pretrained'

test-slow: .venv/dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow --ignore tests/test_agreement.py

agreement: .venv/dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m '' tests/test_agreement.py

random: .venv/dev
	$(BIN)/python tests/random_graphs.py 1000
	$(BIN)/python tests/random_onnx.py 300

onnx-node-tests: .venv/dev
	$(BIN)/python tests/onnx_node_tests.py $(if $(GPU),onnx-tensorrt 200,onnxruntime)

upstream: .venv/base
	$(BIN)/python tests/upstream.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install-check: .venv/base
	.ci/install-check $(BIN)/python

bench: .venv/dev $(if $(GPU),.venv/$(EXTRA) .venv/peers)
	$(BIN)/python -m benchmarks.scale
	$(if $(GPU),$(BIN)/python -m benchmarks.speed,@echo "No GPU: the TensorRT benchmarks were not run.")
	$(if $(GPU),$(BIN)/python -m benchmarks.onnx_speed)
	$(if $(GPU),$(BIN)/python -m benchmarks.stock)

schema: .venv/base
	$(BIN)/python -c 'import json, trt_minimize.report.files as f; print(json.dumps(f.schema(), indent=1))' \
		> trt_minimize/report/schema.json

.venv/base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==$(TORCH)
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev .venv/tensorrt .venv/rtx: .venv/base
	$(BIN)/pip install -q -e '.[$(@F)]' torch==$(TORCH)
	touch $@

.venv/peers: .venv/base
	$(BIN)/pip install -q torchvision timm transformers polygraphy onnx onnx-graphsurgeon onnxruntime torch==$(TORCH)
	touch $@
