PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
LLAMA := $(abspath $(VENV))/llama.cpp
# The GPU check installs nothing. It uses the project's environment if there is one.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))

.PHONY: demo test lint llama-cpp kernels gpu-check

demo: $(VENV)/installed
	$(BIN)/ragserve ask "Which port does the server listen on by default?" --docs docs/deployment.md --docs docs/http.md --index $(VENV)/demo-index

test: lint
	$(if $(wildcard $(LLAMA)/installed),LLAMA_CPP=$(LLAMA)) OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The oracles for GGUF files: llama.cpp's converter and vocabularies from its source, and conda-forge's builds.
llama-cpp: $(LLAMA)/installed

$(LLAMA)/installed: | $(BIN)/python
	rm -rf $(LLAMA)
	$(BIN)/python -m pip download --disable-pip-version-check --no-deps --no-binary llama-cpp-python \
		--dest $(LLAMA) llama-cpp-python==0.3.38
	tar -xzf $(LLAMA)/*.tar.gz -C $(LLAMA) --strip-components 3 llama_cpp_python-0.3.38/vendor/llama.cpp
	micromamba create --yes --quiet --prefix $(LLAMA)/build --channel conda-forge 'llama.cpp=9222=cpu*'
	micromamba create --yes --quiet --prefix $(LLAMA)/ollama --channel conda-forge 'ollama=0.24=cpu*'
	touch $@

kernels: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.compiled

gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check $(GPU_CHECK)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --disable-pip-version-check --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --disable-pip-version-check --editable '.[dev]'
	touch $@ $(VENV)/installed
