"""This process's part in one run: its journal writer, and the thread that keeps a shipper alive."""

import os
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from otel_rollout._base import keys
from otel_rollout._base.guard import guarded, say, warn_once
from otel_rollout._base.launch import COMMAND_DIGITS, host_name
from otel_rollout._base.interruptions import ignoring, reraise_interruption
from otel_rollout._journal.files import make_folder, read_json, write_json_if_first
from otel_rollout._journal.layout import LaunchDir, RunDir, RunError
from otel_rollout._journal.v1.writer import Writer
from otel_rollout._delivery import notices
from otel_rollout._delivery.destinations import MLFLOW_URI, registered_destinations
from otel_rollout._delivery.disk_limits import reason_to_pause
from otel_rollout._delivery.spawn import ShipperStarter
from otel_rollout._delivery.progress import Ledger
from otel_rollout._delivery.wait import Delivery

if TYPE_CHECKING:
    from otel_rollout._runtime.session import Session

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
    """`project` is given for an earlier run, whose annotations must join its traces in the project that has them."""

    def __init__(self, session: "Session", run: RunDir, project: str | None = None) -> None:
        self.run = run
        self.host = run.host()
        self.launch = LaunchDir(self.host, session.claim_run().id)
        self.writer: Writer | None = None
        self.dropped = 0
        self._deleted_spans = 0
        self._session = session
        self._project = project
        self._starter = ShipperStarter(self.host, self.launch.id)
        self._lock = threading.RLock()
        self._retry_at = 0.0
        self._is_paused = False
        self._cursors: dict[Path, dict[str, object]] = {}
        self._watcher: threading.Thread | None = None
        self._stopping = threading.Event()

    def open(self) -> Writer | None:
        with self._lock:
            if self.writer is None and time.monotonic() >= self._retry_at:
                try:
                    self._open()
                except (OSError, RunError, UnicodeError) as error:
                    reraise_interruption(error)
                    self._retry_at = time.monotonic() + _RETRY_OPEN_S
                    self._warn_of_drops(error)
            return self.writer

    def _open(self) -> None:
        session = self._session
        first = self._create_folders()
        resource = {keys.RUN_ID: self.run.run_id, keys.HOST_NAME: host_name(), keys.PID: os.getpid()}
        resource = session.resource_attributes() | resource
        self.writer = Writer(self.launch, resource, session.settings.max_disk_bytes, self._before_segment)
        if session.ships:
            with guarded:  # the span that is starting must not be lost to what follows
                self.watch()
                if first:
                    self._announce()
                self._starter.keep_running(self.launch)
                self._warn_of_shared_sqlite()

    def _create_folders(self) -> bool:
        """True for the one process that began the run."""
        first = self.run.create()
        self.host.create()
        make_folder(self.launch.exporters)
        self.name_project()
        self.register_destinations()
        return first

    def register_destinations(self) -> None:
        for destination in self._session.destinations():
            destination.register(self.launch)

    def name_project(self) -> None:
        if (name := self._project or self._session.project_name) and os.access(self.run.path, os.F_OK):
            with ignoring(OSError):
                self.run.name_project(self.launch.id, name)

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

    def _before_segment(self) -> None:
        self._restore_if_deleted()
        if self._session.ships:
            self._check_disk(measure=True)

    def _check_disk(self, measure: bool) -> None:
        reason = reason_to_pause(self.host, self._session.settings, measure or self._is_paused)
        if reason and not self._is_paused:
            notices.post(
                self.host,
                f"{self.run.path}: {reason}. New inputs and outputs are left out until there is room; "
                "identity, timing and reward are still recorded",
            )
        self._is_paused = reason is not None
        self._session.set_low_disk(self._is_paused)

    def _remember_cursors(self) -> None:
        """So that spans which are restored after a deletion are not sent a second time."""
        if (writer := self.writer) and not writer.was_deleted():
            ledgers = [Ledger(self.host, destination) for destination in registered_destinations(self.launch)]
            files = [ledger.cursor_file(name) for ledger in ledgers for name in writer.open_segments()]
            self._cursors = {file: read_json(file) or self._cursors.get(file, {}) for file in files}

    def _restore_if_deleted(self) -> None:
        if (writer := self.writer) is None:
            return
        with writer.lock:
            if not writer.was_deleted():
                return
            self._create_folders()
            for file, cursor in self._cursors.items():
                make_folder(file.parent)
                write_json_if_first(file, cursor)
            self._deleted_spans += writer.restore()
            writer.show_life(self.dropped)
        notices.post(
            self.host,
            f"{self.run.path} was deleted during training and is made again. Spans in files that were still open are "
            "restored. Earlier ones are gone from the run, and backends have only those that had been delivered",
        )
        notices.relay(self.host)
        if self._session.ships:
            self._starter.keep_running(self.launch)

    def watch(self) -> None:
        with self._lock:
            if self._watcher is None:
                self._stopping = threading.Event()
                watcher = threading.Thread(
                    target=self._watch, args=(self._stopping,), name="otel_rollout watcher", daemon=True
                )
                with ignoring(RuntimeError):  # Python is exiting
                    watcher.start()
                self._watcher = watcher

    def _watch(self, stopping: threading.Event) -> None:
        was_deleted = False
        while not stopping.wait(_WATCH_S):
            with guarded, ignoring(OSError):
                writer = self.writer
                # Not at first sight: new files would make a deletion that is still under way fail.
                if writer and not was_deleted and (was_deleted := writer.was_deleted()):
                    continue
                was_deleted = False
                if writer:
                    self._restore_if_deleted()
                    writer.show_life(self.dropped)
                    self._starter.keep_running(self.launch)
                    self._remember_cursors()
                    self._check_disk(measure=False)
                shipper = self.launch.shipper()
                notices.relay(self.host, [shipper.id] if shipper else [])

    def flush(self, deadline: float) -> bool:
        with ignoring(OSError):
            self._restore_if_deleted()
        if self.writer and self.writer.was_deleted():
            return False
        command = self.launch.id[:COMMAND_DIGITS]
        is_sent = True
        if self._session.ships and any(map(registered_destinations, self.host.launches(command))):
            is_sent = Delivery(self.host, command, self._starter, self.writer).flush(deadline)
            self._remember_cursors()
        return is_sent and not (self.dropped or self._deleted_spans or self.host.dropped_spans(command))

    def close(self) -> None:
        with ignoring(OSError):
            self._restore_if_deleted()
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

    def wait_at_exit(self, deadline: float) -> None:
        with ignoring(FileNotFoundError):  # the user removed the run
            Delivery(self.host, self.launch.id[:COMMAND_DIGITS], self._starter).wait_at_exit(deadline)
