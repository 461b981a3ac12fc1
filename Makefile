PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
LOWEST_VENV ?= .venv-lowest
COMPRESSOR_VENV ?= .venv-compressor
BIN := $(VENV)/bin
WHEELS ?= build/wheels
GPU_RELEASE ?= 0.36.0
BUNDLE := build/gpu/vllm-$(GPU_RELEASE).tar.xz
TORCH := torch==2.13.0

.PHONY: architectures sweep record gpu gpu-bundle gpu-offline
.PHONY: demo test lint docs bench conformance fuzz readers differential lowest caches plan-example

demo: $(VENV)/.installed
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m tools.demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --every-rule

lowest:
	$(PYTHON) -m venv --clear $(LOWEST_VENV)
	$(PYTHON) tools/lowest_versions.py > $(LOWEST_VENV)/floors.txt
	$(LOWEST_VENV)/bin/pip install --quiet $(TORCH)
	$(LOWEST_VENV)/bin/pip install --quiet --constraint $(LOWEST_VENV)/floors.txt --editable ".[dev]"
	$(LOWEST_VENV)/bin/pytest -n auto

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python -m tools.rule_reference > docs/rules.md
	$(BIN)/python -m tools.architectures.coverage > docs/coverage.md

bench: $(VENV)/.installed-dev $(VLLM_VENV)/.installed
	$(BIN)/python -m benchmarks.speed --vllm $(VLLM_VENV)/bin/python $(ARGS)
	$(BIN)/python -m benchmarks.probe
	$(BIN)/python -m benchmarks.floors
	$(BIN)/python -m benchmarks.webhook

conformance: $(VENV)/.installed-dev $(VLLM_VENV)/.installed
	$(BIN)/python -m tools.engines.conformance $(VLLM_VENV)/bin/python $(ARGS)

record: $(VENV)/.installed-dev $(VLLM_VENV)/.installed
	$(BIN)/python -m tools.engines.record $(VLLM_VENV)/bin/python $(RELEASE) $(ARGS)

# On a host with an H100. PYTHON must have repack's dependencies and vLLM, or else a bundle of it.
gpu:
	rm -rf build/gpu-run && mkdir -p build/gpu-run
	$(PYTHON) -m tools.gpu.cases $(GPU_RELEASE) build/gpu-run/work $(ARGS) > build/gpu-run/cases.jsonl
	$(PYTHON) -m tools.gpu.run build/gpu-run/logs < build/gpu-run/cases.jsonl > build/gpu-run/results.jsonl
	$(PYTHON) -m tools.gpu.summary < build/gpu-run/results.jsonl

gpu-bundle: $(BUNDLE)

gpu-offline: build/gpu-site
	PYTHONPATH=$(abspath $<) $(MAKE) gpu

$(BUNDLE):
	$(PYTHON) -m tools.gpu.bundle build $(GPU_RELEASE) $@

build/gpu-site: | $(BUNDLE)
	$(PYTHON) -m tools.gpu.bundle unpack $(BUNDLE) $@

fuzz: $(VENV)/.installed-dev
	REPACK_FUZZ_INPUTS=300000 REPACK_TEST_EXAMPLES=2000 $(BIN)/pytest -n auto -k "fuzz or properties"

readers: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/python -m tools.readers.config_classes
	$(VLLM_VENV)/bin/python -m tools.readers.shapes
	$(VLLM_VENV)/bin/python -m tools.readers.releases $(WHEELS)

architectures: $(VENV)/.installed-dev $(VLLM_VENV)/.installed
	$(BIN)/python -m tools.architectures $(VLLM_VENV)/bin/python $(ARGS)
	$(MAKE) docs

sweep: $(VENV)/.installed-dev $(VLLM_VENV)/.installed
	$(BIN)/python -m tools.architectures.sweep $(VLLM_VENV)/bin/python $(ARGS)

caches: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/python -m tools.engines.caches

plan-example: $(VENV)/.installed-dev $(VLLM_VENV)/.installed $(COMPRESSOR_VENV)/.installed
	$(BIN)/python -m tools.plan_example $(COMPRESSOR_VENV)/bin/python $(VLLM_VENV)/bin/python

differential: $(VENV)/.installed-dev $(VLLM_VENV)/.installed
	$(BIN)/python -m tools.differential $(VLLM_VENV)/bin/python $(ARGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q repack
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(VLLM_VENV)/.installed: tools/oracle-requirements.txt
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet $(TORCH)
	$(VLLM_VENV)/bin/pip install --quiet --requirement $<
	$(VLLM_VENV)/bin/pip install --quiet --no-deps vllm==0.36.0 humming-kernels==0.1.20 xgrammar==0.2.9
	touch $@

$(COMPRESSOR_VENV)/.installed:
	$(PYTHON) -m venv $(COMPRESSOR_VENV)
	$(COMPRESSOR_VENV)/bin/pip install --quiet $(TORCH)
	$(COMPRESSOR_VENV)/bin/pip install --quiet llmcompressor==0.15.0
	touch $@
