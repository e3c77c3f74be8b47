PYTHON ?= python3
BIN := .venv/bin
# Ray, MLflow, Weave and wandb call home by default, so the tests get a network with nothing but loopback.
OFFLINE := $(BIN)/python scripts/loopback_only.py
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# Fetched one by one, because a mirror of the hub may not list a model's files.
MODEL_FILES := config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json \
	special_tokens_map.json merges.txt vocab.json
# Tests import few of the peers' modules, and compiling them all would double the time to install them.
INSTALL := install --quiet --no-compile
# Otherwise each of the thousands of processes that the tests start would compile its modules anew.
unexport PYTHONDONTWRITEBYTECODE
OLD_MLFLOWS := .venv-mlflow-too-old/stamp .venv-mlflow-oldest/stamp .venv-mlflow-3.10/stamp

.PHONY: demo test test-all test-slow test-versions lint bench soak clean

demo: .venv/demo.stamp
	$(BIN)/otel-rollout demo

test: .venv/dev.stamp
	$(OFFLINE) $(BIN)/pytest -n 3 -m "not slow"

test-all: test test-slow

test-slow: .venv/dev.stamp .venv-frameworks/stamp .venv-weave-server/stamp .venv-litellm/stamp .peers/stamp $(OLD_MLFLOWS)
	$(BIN)/python -m build --wheel --outdir dist .
	$(BIN)/pip wheel --quiet --wheel-dir dist/dependencies dist/*.whl hatchling
	$(OFFLINE) $(BIN)/pytest -m slow

# The tests that need no backend, on conda-forge's oldest and newest Python, the oldest with the oldest dependencies.
test-versions: .venv/dev.stamp
	$(BIN)/pip install --quiet uv
	scripts/test_versions.sh

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.stamp .venv-frameworks/stamp .venv-logfire/stamp
	$(OFFLINE) $(BIN)/python -m benchmarks

soak: .venv/dev.stamp .venv-frameworks/stamp
	$(OFFLINE) $(BIN)/python -m benchmarks.soak

clean:
	rm -rf .venv .venv-* .peers dist

.venv/demo.stamp: pyproject.toml otel_rollout_autoload.pth
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[mlflow]"
	touch $@

.venv/dev.stamp: pyproject.toml otel_rollout_autoload.pth
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/demo.stamp

.venv-frameworks/stamp: pyproject.toml tests/slow/frameworks.txt
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/pip $(INSTALL) torch==2.13.0
	.venv-frameworks/bin/pip $(INSTALL) --requirement tests/slow/frameworks.txt --editable ".[mlflow]"
	.venv-frameworks/bin/pip $(INSTALL) --no-deps verl==0.9.1 sglang==0.5.2 finetrainers==0.2.0
	for file in $(MODEL_FILES); do .venv-frameworks/bin/hf download --quiet $(MODEL) $$file || exit 1; done
	touch $@

# The last release that ships W&B's in-memory trace server.
.venv-weave-server/stamp:
	$(PYTHON) -m venv .venv-weave-server
	.venv-weave-server/bin/pip $(INSTALL) 'weave[trace-server]==0.53.12'
	touch $@

# LiteLLM pins its own openai, so it is kept apart, and its test puts this folder first on a child's path.
.venv-litellm/stamp: .venv/dev.stamp
	$(BIN)/pip $(INSTALL) --upgrade --target .venv-litellm litellm==1.114.2
	touch $@

# The last MLflow server that takes no OTLP, the first that does, and one that makes no tags from spans.
.venv-mlflow-too-old/stamp: MLFLOW_VERSION := 3.3.2
.venv-mlflow-oldest/stamp: MLFLOW_VERSION := 3.4.0
.venv-mlflow-3.10/stamp: MLFLOW_VERSION := 3.10.1
$(OLD_MLFLOWS):
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) mlflow==$(MLFLOW_VERSION) 'sqlalchemy<2.1'
	touch $@

.venv-logfire/stamp:
	$(PYTHON) -m venv .venv-logfire
	.venv-logfire/bin/pip $(INSTALL) logfire
	touch $@

.peers/stamp:
	micromamba create --quiet --yes --prefix $(CURDIR)/.peers --channel conda-forge otel-tui docker-compose
	touch $@
