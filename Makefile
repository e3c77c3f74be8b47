# It makes .venv, and the other environments get the same Python from there.
PYTHON ?= python3
BIN := .venv/bin
# Ray, MLflow, Weave and wandb call home by default, so the tests get a network with nothing but loopback.
OFFLINE := $(BIN)/python scripts/loopback_only.py
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# Fetched one by one, because a mirror of the hub may not list a model's files.
MODEL_FILES := config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json \
	special_tokens_map.json merges.txt vocab.json
# uv builds the environments. pip installs it, so that only Python is needed.
UV := $(BIN)/uv
# uv does not read pip's settings, so it is told of pip's mirror, if there is one, and of the system's certificates.
MIRROR := $(or $(PIP_INDEX_URL),$(shell $(PYTHON) -m pip config get global.index-url 2>/dev/null))
ifneq ($(MIRROR),)
export UV_DEFAULT_INDEX ?= $(MIRROR)
endif
export UV_SYSTEM_CERTS ?= true
export UV_HTTP_TIMEOUT ?= 300
# These install into the environment, or the plain folder, that holds the rule's stamp.
NEW_ENV = $(BIN)/python -m venv --without-pip $(@D)
INSTALL = $(UV) pip install --quiet --python $(@D)/bin/python
INSTALL_IN_FOLDER = $(UV) pip install --quiet --python $(BIN)/python --target $(@D)
THIS_PROJECT := --reinstall-package otel-rollout --editable
# For pip, since uv cannot be told to ignore the Python version that a framework asks for.
ALONE := install --quiet --no-compile --upgrade --no-deps --ignore-requires-python
# Otherwise each of the thousands of processes that the tests start would compile its modules anew.
unexport PYTHONDONTWRITEBYTECODE
# By default Ray gives up when its processes start slowly, as they do beside another test.
PATIENT_RAY := RAY_worker_register_timeout_seconds=600 RAY_agent_register_timeout_ms=600000 RAY_raylet_start_wait_time_s=300
OLD_MLFLOWS := $(patsubst %,.venv-mlflow-%/stamp,too-old oldest 3.10)
OLD_VERSIONS := $(OLD_MLFLOWS) $(patsubst %,.venv-%/stamp,verl-0.7.1 verl-0.8.0 oldest oldest-ray)
# How the names of the frameworks' environments begin, and what reads their lists. `test-newest` changes both.
export FRAMEWORK_ENVS := .venv
READ_PINS := cat
FRAMEWORKS := $(patsubst %,$(FRAMEWORK_ENVS)-%/stamp,frameworks swift unsloth verifiers)
VIEWER_TYPES := $(BIN)/python scripts/viewer_schema.py | npm --prefix frontend run --silent types
SLOW_PYTEST := $(OFFLINE) env $(PATIENT_RAY) $(BIN)/pytest -n 3 --dist loadgroup
ON_OLDEST_PYTHON := scripts/test_versions.sh 3.10 lowest-direct
NEED_NO_BACKEND := $(addprefix tests/,record payload hooks messages journal index analysis)
DELIVERY := tests/exporters/test_otlp.py::test_headers_and_compression_are_sent_and_never_stored_or_printed

.PHONY: demo test test-all peers test-slow test-old test-docker test-newest frameworks test-versions test-oldest-python docs dist lint lint-workflows frontend bench soak error-rates clean

demo: .venv/demo.stamp
	$(BIN)/otel-rollout demo

test: .venv/dev.stamp
	$(OFFLINE) $(BIN)/pytest -n 3 --dist worksteal -m "not slow" --ignore tests/slow

test-all: test test-slow test-old test-versions

frameworks: $(FRAMEWORKS)

peers: .venv/dev.stamp frameworks .venv-weave-server/stamp .venv-litellm/stamp .venv-otlp-json/stamp .peers/stamp

test-slow: peers dist
	$(BIN)/pip wheel --quiet --wheel-dir dist/dependencies dist/*.whl hatchling
	$(SLOW_PYTEST) -m "slow and not old_version and not docker"

test-old: peers $(OLD_VERSIONS)
	$(SLOW_PYTEST) -m old_version

# The services of docker-compose.yml. It needs a Docker engine, the network, and those services' ports.
test-docker: .venv/dev.stamp .peers/stamp
	MLFLOW_DISABLE_TELEMETRY=true $(BIN)/pytest -m docker tests/slow/test_jaeger.py

# The integrations on today's releases, in environments of their own. What verl limits to one version keeps its pin.
test-newest: .venv/dev.stamp .peers/stamp
	rm -rf .venv-newest-*
	$(MAKE) frameworks FRAMEWORK_ENVS=.venv-newest \
		READ_PINS="sed -E '/^(torch|transformers|tensordict|TransferQueue)==|# kept/!s/==.*//'"
	$(UV) pip install --quiet --python $(BIN)/python --upgrade-package openai --upgrade-package anthropic openai anthropic
	FRAMEWORK_ENVS=.venv-newest $(SLOW_PYTEST) -m "not old_version" tests/integrations \
		$(patsubst %,tests/slow/test_%.py,frameworks rl_frameworks verl ray harm)

# The tests that need no backend, on conda-forge's oldest and newest Python, the oldest with the oldest dependencies.
test-versions: .venv/dev.stamp
	$(ON_OLDEST_PYTHON) $(NEED_NO_BACKEND) $(DELIVERY)
	scripts/test_versions.sh 3.15 highest $(NEED_NO_BACKEND) $(DELIVERY)

# A short check that the package installs, traces, delivers and answers there.
test-oldest-python: .venv/dev.stamp
	$(ON_OLDEST_PYTHON) tests/record/test_ops.py tests/analysis/test_analysis.py $(DELIVERY)

# Writes docs/reference from the code, and builds the manual into site/. A broken link or anchor fails it.
docs: .venv/dev.stamp
	$(BIN)/python scripts/reference.py
	$(BIN)/python scripts/gather_manual.py
	$(BIN)/zensical build --clean --strict

# The source archive, and the wheel that is built from it.
dist: .venv/dev.stamp
	rm -rf dist
	$(UV) build --quiet --python $(BIN)/python

lint: .venv/dev.stamp frontend/node_modules/stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(VIEWER_TYPES) -- --check
	npm --prefix frontend run --silent check

lint-workflows: .peers/stamp
	.peers/bin/actionlint .github/workflows/*.yml

# Writes the viewer's types, formats its source, and builds the files that are committed in otel_rollout/_viewer/static.
frontend: .venv/dev.stamp frontend/node_modules/stamp
	$(VIEWER_TYPES)
	npm --prefix frontend run --silent format
	npm --prefix frontend run --silent build

bench: .venv/dev.stamp .venv-frameworks/stamp .venv-logfire/stamp .peers/stamp
	$(OFFLINE) $(BIN)/python -m benchmarks

soak: .venv/dev.stamp .venv-frameworks/stamp
	$(OFFLINE) $(BIN)/python -m benchmarks.soak

# The checks were tuned on seeds 1 and 2. The trainings are kept, so only the first call needs torch's five minutes.
error-rates: .venv/dev.stamp .venv-frameworks/stamp
	.venv-frameworks/bin/python -m benchmarks.real_learning.train .real_learning 3
	$(BIN)/python -m benchmarks.real_learning.judge .real_learning 3
	$(BIN)/python -m benchmarks.findings

clean:
	rm -rf .venv .venv-* .peers .cache .real_learning build dist site frontend/node_modules

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

# These two compile their packages now, so that neither the demo's wait at exit nor a test's is spent on that.
.venv/demo.stamp: pyproject.toml otel_rollout_autoload.pth | $(UV)
	$(INSTALL) --compile-bytecode $(THIS_PROJECT) ".[mlflow]"
	touch $@

.venv/dev.stamp: pyproject.toml otel_rollout_autoload.pth | $(UV)
	$(INSTALL) --compile-bytecode $(THIS_PROJECT) ".[dev]"
	touch $@ .venv/demo.stamp

frontend/node_modules/stamp: frontend/package-lock.json
	npm --prefix frontend ci --silent
	touch $@

# pip fetches torch, because a CPU build, which is gigabytes smaller, is usually named in pip's settings.
# MLflow brings scikit-learn, which no test uses and which transformers would import in every process.
$(FRAMEWORK_ENVS)-frameworks/stamp: pyproject.toml tests/slow/frameworks.txt tests/slow/frameworks-bare.txt | $(UV)
	$(BIN)/python -m venv $(@D)
	rm -rf $(@D)/wheels
	$(@D)/bin/pip download --quiet --no-deps --dest $(@D)/wheels torch==2.13.0
	$(READ_PINS) tests/slow/frameworks.txt | $(INSTALL) $(@D)/wheels/torch-*.whl --requirement - $(THIS_PROJECT) ".[mlflow]"
	$(UV) pip uninstall --quiet --python $(@D)/bin/python scikit-learn skops
	$(READ_PINS) tests/slow/frameworks-bare.txt | $(@D)/bin/pip $(ALONE) --requirement /dev/stdin
	for file in $(MODEL_FILES); do $(@D)/bin/hf download --quiet $(MODEL) $$file || exit 1; done
	touch $@

# These go first on a child's path, over the frameworks' environment.
.venv-verl-%/stamp: | $(UV)
	$(INSTALL_IN_FOLDER) --no-deps verl==$*
	touch $@

$(patsubst %,$(FRAMEWORK_ENVS)-%/stamp,swift unsloth oldest): $(FRAMEWORK_ENVS)-%/stamp: tests/slow/%.txt | $(UV)
	$(READ_PINS) tests/slow/$*.txt | $(BIN)/pip $(ALONE) --target $(@D) --requirement /dev/stdin
	touch $@

# The oldest Ray that verl allows.
.venv-oldest-ray/stamp: | $(UV)
	$(INSTALL_IN_FOLDER) --no-deps ray==2.41.0
	touch $@

# verifiers needs no torch. Its harness installs these wheels for itself with uv, and the tests have no network.
$(FRAMEWORK_ENVS)-verifiers/stamp: pyproject.toml tests/slow/verifiers.txt | $(UV)
	$(NEW_ENV)
	$(READ_PINS) tests/slow/verifiers.txt | $(INSTALL) --requirement - $(THIS_PROJECT) .
	$(BIN)/pip download --quiet --dest $(@D)/wheels openai==2.54.0 mcp==2.0.0 httpx httpx2 tenacity certifi
	touch $@

# The last release that ships W&B's in-memory trace server.
.venv-weave-server/stamp: | $(UV)
	$(NEW_ENV)
	$(INSTALL) 'weave[trace-server]==0.53.12'
	touch $@

# LiteLLM pins its own openai, so it is kept apart, and its test puts this folder first on a child's path.
.venv-litellm/stamp: | $(UV)
	$(INSTALL_IN_FOLDER) litellm==1.114.2
	touch $@

# The writer of OTLP JSON asks for an older SDK than the tests should run on, so it is kept apart too.
.venv-otlp-json/stamp: | $(UV)
	$(INSTALL_IN_FOLDER) --no-deps opentelemetry-proto-json==0.66b2 \
		opentelemetry-exporter-otlp-json-file==0.66b2 opentelemetry-exporter-otlp-json-common==0.66b2
	touch $@

# The last MLflow server that takes no OTLP, the first that does, and one that makes no tags from spans.
.venv-mlflow-too-old/stamp: MLFLOW_VERSION := 3.3.2
.venv-mlflow-oldest/stamp: MLFLOW_VERSION := 3.4.0
.venv-mlflow-3.10/stamp: MLFLOW_VERSION := 3.10.1
$(OLD_MLFLOWS): | $(UV)
	$(NEW_ENV)
	$(INSTALL) mlflow==$(MLFLOW_VERSION) 'sqlalchemy<2.1'
	touch $@

.venv-logfire/stamp: | $(UV)
	$(NEW_ENV)
	$(INSTALL) logfire
	touch $@

.peers/stamp: tests/slow/conda-forge.txt
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge --file $<
	touch $@
