"""Processes, scratch directories and readings from /proc, for the benchmarks."""

import array
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from otel_rollout._journal.layout import find_run
from tests.slow.conftest import FRAMEWORKS, serving
from tests.support.workspace import ROOT, eventually, free_port

PYTHON = FRAMEWORKS / "python"
_scratch = tempfile.TemporaryDirectory(prefix="otel_rollout_bench_", ignore_cleanup_errors=True)
losses = []
RELEASE = "245e2c1"


def scratch():
    return Path(tempfile.mkdtemp(dir=_scratch.name))


def prepare():
    os.environ |= {"BENCH_TOKENS": str(scratch() / "tokens"), "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT}/exporters"}
    subprocess.run([PYTHON, "-m", "benchmarks.tokens", os.environ["BENCH_TOKENS"]], check=True, capture_output=True)


@functools.cache
def released_path():
    """A PYTHONPATH that has the last release's packages, and these benchmarks."""
    folder, archive = scratch(), ["git", "archive", RELEASE, "otel_rollout", "exporters"]
    subprocess.run(["tar", "-x"], input=subprocess.check_output(archive, cwd=ROOT), cwd=folder, check=True)
    return os.pathsep.join(map(str, (folder, folder / "exporters", ROOT)))


def start(module, *arguments, python=PYTHON, cwd=None, **env):
    return subprocess.Popen(
        list(map(str, [python, "-m", f"benchmarks.{module}", *arguments])),
        env=os.environ | {name: str(value) for name, value in env.items()},
        cwd=cwd or scratch(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )


def result_of(process):
    output = process.communicate("\n")[0]
    assert process.returncode == 0, process.args
    return json.loads(output.splitlines()[-1])


class Sink:
    def __init__(self):
        self.port, self._ids = free_port(), scratch() / "ids"
        self.url = f"http://127.0.0.1:{self.port}"
        self._ids.touch()

    def running(self):
        return serving([sys.executable, "-m", "benchmarks.sink", self.port, self._ids], self.port, cwd=ROOT)

    def counts(self):
        """Distinct spans, and all that were taken."""
        ids = array.array("Q", self._ids.read_bytes())
        return len(set(ids)), len(ids)


def resident_mb(pid="self", peak=False):
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields["VmHWM" if peak else "VmRSS"].split()[0]) / 1000


class ShipperWatch(threading.Thread):
    """Follows a run's shipper until it leaves."""

    def __init__(self, directory):
        super().__init__(daemon=True)
        eventually(lambda: list(directory.glob("*/hosts/*/heartbeat.json")))
        self.host = find_run(directory, None).host()
        self.pid = eventually(lambda: self.host.fresh_heartbeat().get("pid"))
        self.cpu_s, self.peak_mb, self.resident = 0, 0, []
        self._read()
        self.cpu_at_start_s = self.cpu_s
        self.start()

    def _read(self):
        ticks = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        seconds = [int(each) / os.sysconf("SC_CLK_TCK") for each in ticks]
        # The watcher is its child, and counts once it has ended.
        self.cpu_s, self.watcher_s = sum(seconds[:2]), sum(seconds[2:])
        self.peak_mb = resident_mb(self.pid, peak=True)
        self.resident.append(resident_mb(self.pid))

    def run(self):
        with contextlib.suppress(OSError, KeyError):
            while True:
                self._read()
                time.sleep(0.02)


def report(figure, value):
    print(f"| {figure} | {value} |", flush=True)


def check_delivery(what, made, delivered, is_ours=True):
    """A peer's loss is shown, and ours also fails the run."""
    if delivered != made:
        report(what, f"**{delivered:,} of {made:,} spans delivered**")
        losses.extend([what] * is_ours)
