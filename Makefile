# Each target creates .venv on first use. Pass overrides as: make tune ARGS="model=qwen3_8b"
PYTHON ?= python3
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install

.PHONY: tune test test-services test-gpu test-vllm test-clients soak lint tiles

tune: .venv/installed
	$(BIN)/servetune tune $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

test-services: .venv/installed-dev
	tests/with_services.sh $(MAKE) test ARGS="--services $(ARGS)"

test-gpu: .venv/installed-dev
	$(BIN)/pytest -n 4 --gpu $(ARGS)

test-vllm: .venv/installed-dev .venv/vllm/installed
	SERVETUNE_TEST_VLLM=$(CURDIR)/.venv/vllm/bin/vllm $(BIN)/pytest --vllm tests/vllm_plugin $(ARGS)

test-clients: .venv/installed-dev .venv/clients/installed
	SERVETUNE_TEST_CLIENTS=$(CURDIR)/.venv/clients/bin $(BIN)/pytest --clients tests/tuner/serve $(ARGS)

soak: .venv/installed-dev
	SERVETUNE_TEST_SOAK=20000 $(BIN)/pytest -s tests/tuner/serve/test_soak.py $(ARGS)

tiles: .venv/installed
	$(BIN)/python -m servetune.tuner.cli.ship_tiles $(ARGS)

# import-linter skips a folder without __init__.py, which kernels/ must not have, so it reads a copy.
lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	rm -rf .venv/lint && mkdir .venv/lint && cp -RL src/servetune .venv/lint
	touch .venv/lint/servetune/kernels/__init__.py
	PYTHONPATH=.venv/lint $(BIN)/lint-imports --no-cache

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch .venv/installed $@

# vLLM has a torch of its own. Those of its requirements that serve only a GPU or other media are left out.
NOT_ON_A_CPU := torchaudio|torchcodec|PyNvVideoCodec|flashinfer|tilelang|nvidia-|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming
.venv/vllm/installed: | $(BIN)/pip
	$(BIN)/pip install uv
	$(BIN)/uv venv --clear --python $(BIN)/python .venv/vllm
	$(BIN)/uv pip install --python .venv/vllm --no-deps vllm==0.36.0
	sed -n '/extra ==/d; s/^Requires-Dist: //p' .venv/vllm/lib/*/site-packages/vllm-*.dist-info/METADATA \
	  | grep -viE '^($(NOT_ON_A_CPU))' | $(BIN)/uv pip install --python .venv/vllm -r -
	touch $@

.venv/clients/installed: | $(BIN)/pip
	$(BIN)/pip install uv
	$(BIN)/uv venv --clear --python $(BIN)/python .venv/clients
	$(BIN)/uv pip install --python .venv/clients guidellm==0.8.1 'lm-eval[api,hf]==0.4.13'
	touch $@
