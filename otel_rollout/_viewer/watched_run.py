"""Keeps a run's index fresh while a page looks at it. With no page open, nothing is read."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from otel_rollout._journal.layout import RunDir, RunError
from otel_rollout._viewer.index import Index, segments_of
from otel_rollout._viewer.jobs import Job
from otel_rollout._viewer.new_labels import NewLabels
from otel_rollout._viewer.snapshot import Snapshot, discard, result_of
from otel_rollout._viewer.tasks.reading import INDEX_FILE, index_run, read_transcripts
from otel_rollout.analysis._database import Row
from otel_rollout.analysis._queries.runs import describe_run
from otel_rollout.analysis._queries.status import run_status

Value = TypeVar("Value")
# Work that is repeated rests so many times as long as it took, since training may share the machine.
_REST = 3
_LEAST_REST_S, _LEAST_REST_AFTER_ERROR_S, _LEAST_REST_OF_READING_S = 1, 10, 60
_MOST_PINNED = 2


class Rested(Generic[Value]):
    """A function's answer, asked anew only after a rest."""

    def __init__(self, function: Callable[[], Value]) -> None:
        self._function = function
        self._lock = threading.Lock()
        self._due = 0.0

    def __call__(self) -> Value:
        with self._lock:
            if (began := time.monotonic()) >= self._due:
                self._value = self._function()
                self._due = (now := time.monotonic()) + max(_REST * (now - began), _LEAST_REST_S)
            return self._value


def _has_rested(job: Job, least_s: float) -> bool:
    return job.done.is_set() and time.monotonic() - job.ended >= max(_REST * (job.ended - job.began), least_s)


def _state_of(run: RunDir) -> int:
    """Differs whenever the run's spans do, or what is known of their writers."""
    found: list[Any] = []
    for name, (host, segment) in segments_of(run).items():
        with contextlib.suppress(FileNotFoundError):
            found += name, segment.path.stat().st_size, segment.compacted or host.open_outcome(segment)
    return hash(tuple(found))


class WatchedRun:
    def __init__(self, run_dir: RunDir, connection: Any, scratch: Path) -> None:
        self.run_dir = run_dir
        self.labels = NewLabels()
        self.description = Rested(lambda: describe_run(run_dir))
        self.status = Rested(lambda: run_status(run_dir))
        self._state = Rested(lambda: _state_of(run_dir))
        self._connection, self._scratch = connection, scratch
        self._lock = threading.RLock()
        self._latest: Snapshot | None = None
        # Older ones that a list still shows, so that its rows stay where they are.
        self._pinned: dict[str, Snapshot] = {}
        self._indexing: Job | None = None
        self._reading: Job | None = None
        self._indexed_state: int | None = None
        self._read_state: int | None = None

    def refresh(self) -> Job:
        """Begins whatever work is due, and returns the latest job that indexes."""
        state = self._state()
        with self._lock:
            if self._indexing is None or self._needs_index(self._indexing, state):
                self._indexed_state = state
                self._indexing = Job(self._scratch, index_run, self.run_dir.path, when_done=self._take_index)
            elif self._indexing.done.is_set() and self._needs_reading(state):
                self._read_state = state
                self._reading = Job(self._scratch, read_transcripts, self.run_dir.path, when_done=self._take_reading)
            return self._indexing

    def _needs_index(self, last: Job, state: int) -> bool:
        if self._indexed_state is None:  # the transcripts have just been read
            return last.done.is_set()
        if last.error:
            return _has_rested(last, _LEAST_REST_AFTER_ERROR_S)
        return state != self._indexed_state and _has_rested(last, _LEAST_REST_S)

    def _needs_reading(self, state: int) -> bool:
        is_behind = self._latest is not None and self._latest.index.about["summary"]["findings_note"] is not None
        is_free = self._reading is None or _has_rested(self._reading, _LEAST_REST_OF_READING_S)
        # What is read is kept in the run's cache, and would be lost if that cannot be written.
        return is_behind and is_free and state != self._read_state and os.access(self.run_dir.path, os.W_OK)

    def _take_index(self, job: Job) -> None:
        if job.error:
            shutil.rmtree(job.folder, ignore_errors=True)
            return
        snapshot = Snapshot(Index(self._connection, self.run_dir, job.folder / INDEX_FILE, job.result))
        job.result = None
        with self._lock:
            self._latest = snapshot

    def _take_reading(self, job: Job) -> None:
        shutil.rmtree(job.folder, ignore_errors=True)
        if not job.error:
            with self._lock:
                self._indexed_state = None

    def snapshot(self, version: str = "") -> Snapshot:
        """The latest, or the one of that version if it is still there."""
        indexing = self.refresh()
        if self._latest is None:
            result_of(indexing, "Reading the run")
        with self._lock:
            if self._latest is None:
                raise RunError("The run was closed meanwhile. Reload the page.")
            return self._pinned.get(version, self._latest)

    def is_current(self, snapshot: Snapshot) -> bool:
        """Whether nothing has been written since it was made."""
        last = self._indexing
        is_last = last is not None and last.folder == snapshot.index.path.parent
        return is_last and self._indexed_state == self._state()

    def pin(self, snapshot: Snapshot) -> None:
        with self._lock:
            self._pinned.pop(snapshot.version, None)
            self._pinned = dict([*self._pinned.items(), (snapshot.version, snapshot)][-_MOST_PINNED:])

    def activity(self) -> Row:
        """What a page asks every few seconds, to learn whether there is anything new."""
        indexing, latest, reading = self.refresh(), self._latest, self._reading
        is_reading = reading is not None and not reading.done.is_set()
        return {
            "version": latest and latest.version,
            "rollouts": latest and latest.index.about["rollouts"],
            "reading": {"progress": reading.progress} if reading and is_reading else None,
            "error": indexing.error or (reading and reading.error),
        }

    def close(self) -> None:
        with self._lock:
            jobs = [job for job in (self._indexing, self._reading) if job and not job.done.is_set()]
        for job in jobs:
            discard(job)
        with self._lock:
            for snapshot in filter(None, (self._latest, *self._pinned.values())):
                snapshot.jobs.close()
            self._latest, self._pinned, self._indexing, self._reading, self._read_state = None, {}, None, None, None
