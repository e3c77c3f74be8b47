"""One process's append-only segments."""

import contextlib
import errno
import json
import os
import threading
import time
from pathlib import Path
from typing import Any

from otel_rollout._journal.files import FileLock
from otel_rollout._journal.layout import HostDir
from otel_rollout._journal.records import HEAD, NO_IDS, SEAL, format_record

# New traces go to a new segment past the first size. A span follows its parent up to the second, which keeps a
# rollout in one file, where its repeated tokens compress.
SEGMENT_BYTES = 16 << 20
SEGMENT_HARD_BYTES = 64 << 20


class OpenSegment:
    """Stays open until every span that started in it has ended, so no span is split between files."""

    __slots__ = ("_ends", "fd", "holds", "size", "span_count")

    def __init__(self, path: Path) -> None:
        self.fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self.size = 0
        self.holds = 0
        self.span_count = 0
        self._ends = threading.RLock()

    def append(self, record: bytes) -> None:
        self.size += len(record)
        if os.write(self.fd, record) < len(record):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def count_end(self) -> None:
        with self._ends:
            self.span_count += 1

    def seal(self) -> None:
        with contextlib.suppress(OSError):  # the shipper seals it once this process is gone
            self.append(format_record(SEAL, NO_IDS, {}))
        fd, self.fd = self.fd, -1
        os.close(fd)


class Writer:
    """Holds its file's lock for as long as it lives; the file's modification time is its last sign of life."""

    def __init__(self, host: HostDir, resource: dict[str, Any]) -> None:
        self.name = f"{time.time_ns() // 1000:x}-{os.getpid()}-{os.urandom(2).hex()}"
        self.closed = False
        self._host = host
        self._head = format_record(HEAD, NO_IDS, {"resource": resource})
        self._segment_count = 0
        self._segments: dict[str, OpenSegment] = {}
        self._current: OpenSegment | None = None
        # Re-entrant: a signal handler or a finaliser may make a span while this thread holds it.
        self._guard = threading.RLock()
        self._alive = FileLock(host.writer_file(self.name))
        self._alive.acquire(wait=True)
        self.show_life(dropped=0)

    def show_life(self, dropped: int) -> None:
        # In place and of fixed size, so that it still works on a full disk.
        with self._guard, contextlib.suppress(OSError):
            if self._alive.fd is not None:
                os.pwrite(self._alive.fd, json.dumps({"pid": os.getpid(), "dropped": dropped}).ljust(63).encode(), 0)

    def hold(self, parents: OpenSegment | None) -> OpenSegment:
        """The segment for a new span. Give it back with `release`."""
        with self._guard:
            if parents is not None and parents.holds and parents.size < SEGMENT_HARD_BYTES:
                segment = parents
            elif self._current is not None and self._current.size < SEGMENT_BYTES:
                segment = self._current
            else:
                segment = self._rotate()
            segment.holds += 1
            return segment

    def release(self, segment: OpenSegment) -> None:
        with self._guard:
            segment.holds -= 1
            if not segment.holds and segment is not self._current and not self.closed:
                segment.seal()

    def span_counts(self) -> dict[str, int]:
        """By segment, so that `flush` need not read this process's own files."""
        with self._guard:
            return {name: segment.span_count for name, segment in self._segments.items()}

    def _rotate(self) -> OpenSegment:
        self._segment_count += 1
        path = self._host.journal / f"{self.name}-{self._segment_count:06d}.log"
        segment = OpenSegment(path)
        try:
            segment.append(self._head)
        except OSError:
            os.close(segment.fd)
            path.unlink()
            raise
        self._segments[path.stem] = segment
        self._retire(successor=segment)
        return segment

    def _retire(self, successor: OpenSegment | None) -> None:
        previous, self._current = self._current, successor
        if previous is not None and not previous.holds:
            previous.seal()

    def close(self) -> None:
        """Spans that are still open are left for the shipper, which closes them as interrupted."""
        with self._guard:
            self.closed = True
            self._retire(successor=None)
            self._alive.release()
