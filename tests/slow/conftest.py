"""The real peers. One that is missing fails its tests; none is skipped."""

import contextlib
import glob
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.workspace import ROOT, eventually, free_port

PROGRAMS = Path(__file__).parent / "programs"
# `make test-newest` has environments of its own.
FRAMEWORKS, SWIFT, UNSLOTH, VERIFIERS_BIN = (
    ROOT / f"{os.environ.get('FRAMEWORK_ENVS', '.venv')}-{name}"
    for name in ("frameworks/bin", "swift", "unsloth", "verifiers/bin")
)
OLDEST, OLDEST_RAY = ROOT / ".venv-oldest", ROOT / ".venv-oldest-ray"
PEERS = ROOT / ".peers/bin"
QUIET_CHROMIUM = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
WEAVE_KEY = "k" * 40


# These files' tests share no fixture, so they spread over the workers. Each other file stays on one, and starts first.
# The longest tests lead and the shortest come last, so that the workers end together.
SPREAD = ("test_verl", "test_rl_frameworks", "test_frameworks", "test_packaging", "test_harm")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.slow)
            if item.path.stem not in SPREAD:
                item.add_marker(pytest.mark.xdist_group(item.path.stem))
    places = {Path(__file__).with_stem(name): place for place, name in enumerate(SPREAD)}
    items.sort(key=lambda item: places.get(item.path, -1))


@pytest.fixture(scope="session", autouse=True)
def thrifty_peers():
    """The peers spend most of their time on starting, and they share the cores with other tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")), prepend=os.pathsep)
        # Ray would start a worker for each CPU that a program claims, whether or not it gets any work.
        patch.setenv("RAY_enable_worker_prestart", "0")
        patch.setenv("RAY_prestart_worker_first_driver", "0")
        yield


@contextlib.contextmanager
def serving(command, port, **options):
    log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115  (closed below)
    options = {"stdout": log, "stderr": log, **options}
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)

    def is_listening():
        if process.poll() is not None:
            log.seek(0)
            raise RuntimeError(f"{command} ended:\n{log.read()[-4000:]}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(is_listening, 240)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        log.close()


@contextlib.contextmanager
def mlflow_serving(folder, *options, python=sys.executable, store=None, **env):
    import requests

    port = free_port()
    command = [python, "-m", "mlflow", "server", "--workers", 1, "--port", port, *options]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | env
    store = store or f"sqlite:///{folder}/mlflow.db"
    with serving([*command, "--backend-store-uri", store], port, cwd=folder, env=env) as url:
        requests.get(f"{url}/health", timeout=120)
        yield url


@contextlib.contextmanager
def postgres_serving():
    (programs, *_) = glob.glob("/usr/lib/postgresql/*/bin")
    port, as_user = free_port(), {"user": "nobody"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        initdb = [
            f"{programs}/initdb",
            "-D",
            "data",
            "-U",
            "me",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-locale",
            "--no-sync",
        ]
        subprocess.run(initdb, cwd=folder, check=True, capture_output=True, **as_user)
        with serving([f"{programs}/postgres", "-D", "data", "-p", port, "-k", folder], port, cwd=folder, **as_user):
            eventually(
                lambda: subprocess.run([f"{programs}/pg_isready", "-qh", "127.0.0.1", "-p", str(port)]).returncode == 0
            )
            yield f"postgresql+psycopg2://me:hunter2@127.0.0.1:{port}/postgres"


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    with mlflow_serving(tmp_path_factory.mktemp("mlflow")) as url:
        yield url


@pytest.fixture(scope="session")
def weave_server():
    """The variables that point a client at it."""
    port = free_port()
    with serving([ROOT / ".venv-weave-server/bin/python", PROGRAMS / "weave_server.py", port, WEAVE_KEY], port) as url:
        yield {"WANDB_BASE_URL": url, "WANDB_API_KEY": WEAVE_KEY, "WEAVE_USE_SERVER_CACHE": "false"}


@contextlib.contextmanager
def browser_page():
    from playwright.sync_api import sync_playwright

    assert shutil.which("chromium"), "install chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_CHROMIUM)
        yield browser.new_page(viewport={"width": 1400, "height": 1000})
        browser.close()
