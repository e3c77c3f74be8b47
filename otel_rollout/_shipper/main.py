"""The shipper process: watches the writers, runs a courier for each destination, and leaves when the work is done."""

import contextlib
import logging
import os
import sys
import threading
import time
from pathlib import Path

from otel_rollout._journal.files import FileLock, is_locked, write_json
from otel_rollout._journal.layout import HostDir, RunDir
from otel_rollout._journal.raw import close_open_spans
from otel_rollout._journal.reading import SpanCounter
from otel_rollout._payload.secrets import redact
from otel_rollout._settings import read_settings
from otel_rollout._shipper import notices
from otel_rollout._shipper.backend import describe
from otel_rollout._shipper.courier import POLL_S, Courier
from otel_rollout._shipper.destinations import registered_destinations
from otel_rollout._shipper.upkeep import Upkeep

GIVE_UP_S = 600
_HEARTBEAT_S = 1
_MAX_LOG_BYTES = 5 << 20


class Shipper:
    def __init__(self, host: HostDir, lock: FileLock) -> None:
        self._host = host
        self._lock = lock
        self._couriers: dict[str, Courier] = {}
        self._alive: list[str] = []
        self._dead: set[str] = set()
        self._beat_at = 0.0
        self._last_writer_at = time.monotonic()
        self._upkeep = Upkeep(host, read_settings(complain=lambda message: None))
        self._counter = SpanCounter(host)
        self._tidying = threading.Lock()

    def run(self) -> None:
        threading.Thread(target=self._keep_tidy, name="upkeep", daemon=True).start()
        while self._host.writers.is_dir():
            try:
                self._watch_writers()
                if not self._follow_destinations() or (self._is_done() and self._leave()):
                    return
            except OSError as error:  # a full disk may get room again
                notices.post(self._host, f"the shipper cannot write to {self._host.path}: {error}")
                if time.monotonic() - self._last_writer_at > GIVE_UP_S:
                    return
            time.sleep(POLL_S)

    def _watch_writers(self) -> None:
        candidates = [writer for writer in self._host.writer_names() if writer not in self._dead]
        alive = [writer for writer in candidates if is_locked(self._host.writer_file(writer))]
        if candidates:
            self._last_writer_at = time.monotonic()
        gone = {writer for writer in candidates if writer not in alive and self._is_gone_for_good(writer)}
        for segment in self._host.raw_segments() if gone else ():
            if segment.writer in gone:
                with contextlib.suppress(FileNotFoundError):  # compacted meanwhile
                    close_open_spans(segment.path, self._host.writer_file(segment.writer), seal=True)
        self._dead |= gone
        if alive != self._alive or time.monotonic() - self._beat_at > _HEARTBEAT_S:
            self._alive, self._beat_at = alive, time.monotonic()
            write_json(self._host.heartbeat, {"pid": os.getpid(), "time": time.time(), "writers": alive})

    def _is_gone_for_good(self, writer: str) -> bool:
        path = self._host.writer_file(writer)
        status = path.stat()
        # An empty file may belong to a writer that has yet to lock it.
        return (status.st_size > 0 or time.time() - status.st_mtime > 5) and not is_locked(path)

    def _follow_destinations(self) -> bool:
        """False if one has changed: a shipper started by the new job has that job's credentials."""
        for destination in registered_destinations(self._host):
            if destination.name not in self._couriers:
                self._couriers[destination.name] = Courier(self._host, destination)
                self._couriers[destination.name].start()
            elif self._couriers[destination.name].destination != destination:
                return False
        return True

    def _is_done(self) -> bool:
        now = time.monotonic()
        return set(self._host.writer_names()) <= self._dead and all(
            courier.caught_up_at > self._last_writer_at + POLL_S
            or now - max(courier.progress_at, self._last_writer_at) > GIVE_UP_S
            for courier in self._couriers.values()
        )

    def _leave(self) -> bool:
        self._tidy(hurry=True)
        with self._tidying:
            self._lock.release()
            # A writer that came just now saw the lock held, and counts on this process.
            if not set(self._host.writer_names()) <= self._dead and self._lock.acquire():
                return False
            for courier in self._couriers.values():
                courier.stopping.set()
            for courier in self._couriers.values():
                courier.join(timeout=5)
            self._counter.close()
            return True

    def _keep_tidy(self) -> None:
        while True:
            began = time.thread_time()
            counts = self._tidy(hurry=False)
            for courier in list(self._couriers.values()):
                courier.check_pace(counts)
            time.sleep(min(max(1, time.thread_time() - began), 2))

    def _tidy(self, hurry: bool) -> dict[str, int]:
        with self._tidying:
            try:
                if self._lock.fd is None:
                    return {}
                counts = self._counter.count()
                sealed = {
                    segment: counts[segment.name]
                    for segment in self._host.raw_segments()
                    if segment.name in counts and segment not in self._counter.unsealed
                }
                self._upkeep.compact(sealed, hurry or self._upkeep.shortage()[0] > 0)
                self._upkeep.enforce_limits()
                return counts
            except Exception as error:
                notices.post(self._host, f"the shipper could not tidy {self._host.path}: {describe(error)}")
                return {}


class _LogFile(logging.Handler):
    """Exporters' log lines, bounded and without credentials."""

    def __init__(self, path: Path) -> None:
        super().__init__(logging.WARNING)
        self._path = path
        self.setFormatter(logging.Formatter("%(asctime)s %(name)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError), open(self._path, "a", errors="backslashreplace") as file:
            if file.tell() < _MAX_LOG_BYTES:
                file.write(redact(self.format(record)) + "\n")


def main() -> None:
    host = RunDir(Path(sys.argv[1])).host()
    lock_fd = int(sys.argv[2])
    os.set_inheritable(lock_fd, False)
    logging.getLogger().addHandler(_LogFile(host.shipper_log))
    try:
        Shipper(host, FileLock(host.shipper_lock, lock_fd)).run()
    except Exception as error:
        logging.exception("the shipper failed")
        notices.post(host, f"the shipper failed and will be started again: {describe(error)}")
    os._exit(0)  # an exporter's own threads must not keep a finished shipper alive
