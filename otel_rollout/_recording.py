"""This process's part in one run: its journal writer, and the thread that keeps a shipper alive."""

import contextlib
import os
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING

from otel_rollout import _keys as keys
from otel_rollout._guard import guarded, say, warn_once
from otel_rollout._identity import host_name
from otel_rollout._journal.layout import RunDir, RunError
from otel_rollout._journal.writer import Writer
from otel_rollout._shipper import notices
from otel_rollout._shipper.destinations import MLFLOW_URI
from otel_rollout._shipper.launch import ensure_shipper

if TYPE_CHECKING:
    from otel_rollout._session import Session

_WATCH_S = 1
_RETRY_OPEN_S = 5
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "weka", "fuse.")


def network_file_system(path: Path) -> str | None:
    if sys.platform != "linux":
        return None
    real = path.resolve()
    mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text(errors="replace").splitlines()]
    _, kind = max(((point, kind) for point, kind in mounts if real.is_relative_to(point)), key=lambda m: len(m[0]))
    return kind if kind.startswith(_NETWORK_FILE_SYSTEMS) else None


class Recording:
    def __init__(self, session: "Session", run: RunDir) -> None:
        self.run = run
        self.host = run.host()
        self.writer: Writer | None = None
        self.dropped = 0
        self._session = session
        self._lock = threading.RLock()
        self._retry_at = 0.0
        self._watcher: threading.Thread | None = None
        self._stopping = threading.Event()
        self._restarts: deque[float] = deque(maxlen=5)

    def open(self) -> Writer | None:
        with self._lock:
            if self.writer is None and time.monotonic() >= self._retry_at:
                self._retry_at = time.monotonic() + _RETRY_OPEN_S
                try:
                    self._open()
                except (OSError, RunError) as error:
                    self._warn_of_drops(error)
            return self.writer

    def _open(self) -> None:
        session = self._session
        first = self.run.create()
        self.host.create()
        self.name_project()
        for destination in session.destinations():
            destination.register(self.host, session.claim_run().job)
        resource = {keys.RUN_ID: self.run.run_id, keys.HOST_NAME: host_name(), keys.PID: os.getpid()}
        self.writer = Writer(self.host, session.resource_attributes() | resource)
        if not session.ships:
            return
        self._keep_shipper()
        self.watch()
        if first:
            self._announce()
        self._warn_of_shared_sqlite()

    def name_project(self) -> None:
        if (name := self._session.project_name) and self.run.path.is_dir():
            with contextlib.suppress(OSError):
                self.run.name_project(name)

    def _announce(self) -> None:
        destinations = ", ".join(map(str, self._session.destinations()))
        content = "spans with inputs and outputs" if self._session.settings.capture_content else "timing and rewards"
        say(f"recording {content} in {self.run.path}" + (f", sending to {destinations}" if destinations else ""))
        if kind := network_file_system(self.run.path):
            say(f"that is a {kind} file system, whose stalls reach training; point OTEL_ROLLOUT_DIR at a local disk")

    def _warn_of_shared_sqlite(self) -> None:
        uris = [destination.address.get(MLFLOW_URI, "") for destination in self._session.destinations()]
        if any(uri.startswith("sqlite") for uri in uris) and (
            self._session.claim_run().host != self.host.name or len(self.run.hosts()) > 1
        ):
            notices.post(
                self.host, "this run has several hosts, which cannot share an SQLite file: set MLFLOW_TRACKING_URI"
            )

    def count_drop(self, error: OSError | None = None) -> None:
        self.dropped += 1
        if error:
            self._warn_of_drops(error)

    def _warn_of_drops(self, error: Exception) -> None:
        warn_once(
            f"drops {self.run.path}",
            f"cannot write to {self.run.path}: {error}. Training goes on; spans are dropped and counted. "
            "Set OTEL_ROLLOUT_DIR to a writable disk with room",
        )

    def watch(self) -> None:
        with self._lock:
            if self._watcher is None:
                self._stopping = threading.Event()
                self._watcher = threading.Thread(
                    target=self._watch, args=(self._stopping,), name="otel_rollout watcher", daemon=True
                )
                with contextlib.suppress(RuntimeError):  # Python is exiting
                    self._watcher.start()

    def _watch(self, stopping: threading.Event) -> None:
        while not stopping.wait(_WATCH_S):
            with guarded, contextlib.suppress(OSError):
                if writer := self.writer:
                    writer.show_life(self.dropped)
                    self._session.set_low_disk(self.host.low_disk_flag.exists())
                    self._keep_shipper()
                notices.relay(self.host)

    def _keep_shipper(self) -> None:
        if len(self._restarts) == self._restarts.maxlen and time.monotonic() - self._restarts[0] < 30:
            if time.monotonic() - self._restarts[-1] < 5:
                return
            if not self.host.fresh_heartbeat():
                warn_once("shipper", f"the shipper keeps stopping; see {self.host.shipper_log}. The spans are kept")
        if ensure_shipper(self.host):
            self._restarts.append(time.monotonic())

    def close(self) -> None:
        with self._lock:
            writer, self.writer, self._watcher = self.writer, None, None
            self._retry_at = 0
            self._stopping.set()
        if writer:
            writer.show_life(self.dropped)
            writer.close()
        if self.dropped:
            say(f"{self.dropped} spans were dropped because {self.run.path} could not be written")
            self.dropped = 0
