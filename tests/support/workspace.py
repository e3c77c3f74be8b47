"""Runs real programs and the real command in a scratch directory."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from otel_rollout._base import log
from otel_rollout._journal.files import is_locked
from otel_rollout._journal.layout import find_run, list_runs
from otel_rollout.analysis import open_run
from otel_rollout.cli import main

ROOT = Path(__file__).parents[2]
# Without the freeze, a sixth of a short program's time goes on taking the imported modules apart at its exit.
PRELUDE = "import asyncio, gc, os, signal, sys, time\nfrom otel_rollout import *; gc.freeze()\n"
# These only read a run and print, so they need no process of their own, which would cost more than their work.
READERS = ("runs", "summary", "findings", "status", "show", "group", "grep", "compare", "sql", "prompts")
# Before 8.2, click's runner mixes stderr into stdout.
_TWO_STREAMS = {"mix_stderr": False} if hasattr(CliRunner(), "mix_stderr") else {}


def eventually(condition, timeout_s=60, pause_s=0.05):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause_s)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def notices(stderr):
    """Our lines on stderr, less the one that every run prints and the progress at exit."""
    ours = [line.partition("otel_rollout: ")[2] for line in stderr.splitlines() if "otel_rollout: " in line]
    return [line for line in ours if not line.startswith(("recording", "sending"))]


def _checked(done, status):
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-6000:]
    assert "internal error" not in done.stderr + done.stdout, done.stderr[-6000:]
    return done


class Workspace:
    def __init__(self, path):
        self.path = path
        self.traces = path / "rollout_traces"
        self.env = {"OTEL_ROLLOUT_MIN_FREE_DISK": "0"}
        self.timeout_s = 90
        self._processes = []

    def script(self, source, name="train.py"):
        (self.path / name).write_text(PRELUDE + textwrap.dedent(source))
        return name

    def add_to_path(self, folder):
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))

    def start(self, *command, **env):
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=self.path,
            env=os.environ | self.env | {name: str(value) for name, value in env.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def finish(self, process, status=0):
        stdout, stderr = process.communicate(timeout=self.timeout_s)
        return _checked(subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr), status)

    def call(self, *command, status=0, **env):
        return self.finish(self.start(*command, **env), status)

    def python(self, source, status=0, **env):
        return self.call(sys.executable, self.script(source), status=status, **env)

    def spawn(self, source, **env):
        """Returns once the program has printed its first line."""
        process = self.start(sys.executable, "-u", self.script(source), **env)
        assert process.stdout.readline(), process.stderr.read()
        return process

    def record(self, source, **env):
        return self.python(source, OTEL_ROLLOUT_DIR="rollout_traces", **env)

    def cli(self, *arguments, status=0, **env):
        if arguments and arguments[0] in READERS and not env and not self._changes_how_python_starts():
            return _checked(self._in_this_process(list(map(str, arguments))), status)
        return self.call(sys.executable, "-m", "otel_rollout", *arguments, status=status, **env)

    def _changes_how_python_starts(self):
        """By a variable that is not a tracing setting, or by a package that a test has put here."""
        has_variable = not all(name.startswith(("OTEL_", "MLFLOW_", "WANDB_", "WEAVE_")) for name in self.env)
        return has_variable or any(self.path.glob("*.dist-info"))

    def _in_this_process(self, arguments):
        env = {name: str(value) for name, value in self.env.items()}
        env[log.TOLD_VARIABLE] = os.environ.get(log.TOLD_VARIABLE)  # so that it is put back
        log.told_topics.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.path)
            result = CliRunner(**_TWO_STREAMS).invoke(
                main, arguments, env=env, prog_name="otel-rollout", catch_exceptions=False
            )
        return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)

    def json(self, *arguments, status=0, **env):
        return json.loads(self.cli(*arguments, "--json", status=status, **env).stdout)

    def sql(self, query):
        with open_run(self.traces) as run:
            return [tuple(row.values()) for row in run.sql(query)]

    def import_gives_the_same(self, path, *queries):
        """As the run that was traced. The imported one is kept apart."""
        assert self.json("import", path, "--dir", "imported")["skipped"] == 0
        with open_run(self.path / "imported") as run:
            for query in (f"FROM ({each}) ORDER BY ALL" for each in queries):
                assert [tuple(row.values()) for row in run.sql(query)] == self.sql(query) != []

    @property
    def host(self):
        return find_run(self.traces, None).host()

    def shipper_pid(self):
        return eventually(lambda: self.host.fresh_heartbeat().get("pid"))

    def settle(self):
        """Wait until the shipper has compacted everything and left."""
        eventually(lambda: not self.host.raw_segments() and not self.host.fresh_heartbeat(), 120)

    def close(self):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        # A shipper that cannot reach its backend would try for ten minutes.
        for folder in {manifest.parents[1] for manifest in self.path.glob("*/*/run.json")}:
            for run in list_runs(folder):
                for started in run.host().path.glob("shippers/*/started.json"):
                    if is_locked(started.with_name("lock")):
                        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                            os.kill(json.loads(started.read_text())["pid"], signal.SIGKILL)
