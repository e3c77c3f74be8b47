import gc
import os

import pytest
from hypothesis import settings

from otel_rollout import RolloutTraceConfig, shutdown
from otel_rollout._base import guard, log
from otel_rollout.testing import capture_spans
from tests.support.receiver import Receiver
from tests.support.workspace import Workspace

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.register_profile("random", deadline=None, database=None, max_examples=1000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

SETTINGS = (
    "OTEL_",
    "_OTEL_",
    "MLFLOW_TRACKING",
    "MLFLOW_EXPERIMENT",
    "WANDB_API",
    "WANDB_BASE",
    "SLURM_",
    "TRACEPARENT",
)


def forget_settings():
    for name in [name for name in os.environ if name.startswith(SETTINGS)]:
        del os.environ[name]
    # An alert comes at a time of its own, and would upset the counts of spans and lines. Its tests switch it on.
    os.environ["OTEL_ROLLOUT_ALERTS"] = "none"


forget_settings()
os.environ["OMP_NUM_THREADS"] = "1"  # the tests fill the cores, so more threads of numpy or torch would only spin
gc.set_threshold(20_000, 20, 20)


def pytest_collection_finish():
    gc.freeze()  # or each collection would go through all the libraries that the tests import


@pytest.fixture(autouse=True)
def no_internal_errors():
    """Training never sees an error of ours, so every test looks for them."""
    yield
    RolloutTraceConfig.reset()
    shutdown()
    forget_settings()
    errors = dict(guard.internal_errors)
    guard.internal_errors.clear()
    log.told_topics.clear()
    assert not errors


@pytest.fixture
def captured():
    with capture_spans() as capture:
        yield capture


@pytest.fixture
def work(tmp_path, request):
    workspace = Workspace(tmp_path)
    if request.node.get_closest_marker("slow"):
        workspace.timeout_s = 600
        workspace.env["OTEL_ROLLOUT_EXIT_TIMEOUT"] = "5m"  # MLflow is slow beside other trainings
    yield workspace
    workspace.close()


@pytest.fixture
def receiver(work):
    """Programs in `work` send to it."""
    server = Receiver()
    work.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = server.url
    yield server
    server.stop()
