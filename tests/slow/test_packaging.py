"""Installed as a user would, outside the checkout, with no extras. The Makefile has put the wheels in dist/."""

import sys

import pytest

from tests.support.viewer import Viewer
from tests.support.workspace import ROOT


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_works_from_an_empty_environment(work, receiver, source):
    work.call(sys.executable, "-m", "venv", "venv")
    target = next((ROOT / "dist").glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    work.call("venv/bin/pip", "install", "--no-index", "--find-links", ROOT / "dist/dependencies", target)
    assert "report.html" in work.call("venv/bin/otel-rollout", "demo", "--steps", 2).stdout
    viewer = Viewer(work.start("venv/bin/otel-rollout", "view", "--port", 0, "--no-open"))
    assert viewer.rows(viewer.ask("runs")[0]["run_id"], text="What is")
    assert "Built from frontend/" in viewer.request("/app.js").text
    assert len(receiver.of_kind("rollout")) == 64
    assert (
        "MLflow is not installed"
        in work.call("venv/bin/otel-rollout", "demo", "--steps", 1, OTEL_EXPORTER_OTLP_ENDPOINT="").stdout
    )
    assert (
        work.call("venv/bin/python", "-c", "import sys; print('otel_rollout._boot' in sys.modules)").stdout == "True\n"
    )
