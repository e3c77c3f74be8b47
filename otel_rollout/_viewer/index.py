"""A run as it was at one moment: its index for the figures, and its own segments for the transcripts."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from otel_rollout._base import keys
from otel_rollout._journal import sql
from otel_rollout._journal.damage import Damage
from otel_rollout._journal.image_files import ImageReader
from otel_rollout._journal.layout import HostDir, RunDir, RunError, Segment
from otel_rollout._journal.reader import read_roots, read_traces
from otel_rollout._journal.span_record import SpanRecord
from otel_rollout._payload.pieces import TemplateParser
from otel_rollout.analysis._database import Row, rows_of
from otel_rollout.analysis._trace import Trace, build_trace

_numbers = itertools.count()


class NotFound(RunError):
    pass


class Stored(NamedTuple):
    """A trace, and where its root lies."""

    trace: Trace
    host: HostDir
    segment: Segment
    resource: dict[str, Any]


def connect(scratch: Path, megabytes: int) -> Any:
    """Few threads and bounded memory, since training may share the machine."""
    connection = sql.connect(temp_directory=str(scratch / "spill"), memory_limit=f"{megabytes}MB")
    ((threads,),) = connection.execute("SELECT current_setting('threads')").fetchall()
    connection.execute(f"SET threads = {min(threads, 4)}")
    with contextlib.suppress(sql.DatabaseError):  # DuckDB 1.2 has no such cache
        connection.execute("SET enable_external_file_cache = false")
    return connection


def segments_of(run: RunDir) -> dict[str, tuple[HostDir, Segment]]:
    return {segment.name: (host, segment) for host in run.hosts() for segment in host.segments()}


class Index:
    """Any thread may use it. `about` is what `write_index` returned."""

    def __init__(self, connection: Any, run_dir: RunDir, path: Path, about: Row) -> None:
        self.run_dir, self.path, self.about = run_dir, path, about
        self._connection, self._name = connection, f"index_{next(_numbers)}"
        self._segments = segments_of(run_dir)
        with connection.cursor() as cursor:
            cursor.execute(f"ATTACH {sql.literal(path)} AS {self._name} (READ_ONLY)")

    def cursor(self) -> Any:
        return self._connection.cursor().execute(f"USE {self._name}")

    def query(self, query: str, parameters: Sequence[Any] = ()) -> list[Row]:
        with self.cursor() as cursor:
            return rows_of(cursor.execute(query, parameters or None))

    def close(self) -> None:
        with contextlib.suppress(sql.DatabaseError), self._connection.cursor() as cursor:
            cursor.execute(f"DETACH {self._name}")

    def segment(self, name: str) -> Segment:
        return self._segments[name][1]

    def size_of(self, segment: str) -> int:
        return int(self.about["sizes"].get(segment, -1))

    def roots_in(self, segment: str) -> list[SpanRecord]:
        return read_roots(*self._segments[segment], Damage())

    def traces_in(self, segments: Collection[str], trace_ids: set[str], images: bool = False) -> Iterator[Trace]:
        places = [self._segments[name] for name in segments if name in self._segments]
        return (each.trace for each in self._read(places, trace_ids, images))

    def segments_holding(self, trace_ids: set[str]) -> set[str]:
        return {row["segment"] for row in self.query(f"SELECT segment FROM places WHERE {sql.in_traces(trace_ids)}")}

    def read(self, trace_id: str, is_settled: bool) -> Stored:
        """As it is now. One that may have grown since is also looked for in all that has been written since."""
        names, current = self.segments_holding({trace_id}), self._segments
        if not (is_settled and names):
            current = segments_of(self.run_dir)
            names |= {name for name, (_, segment) in current.items() if self._has_changed(segment)}
        for found in self._read([current[name] for name in names if name in current], {trace_id}, images=True):
            return found
        raise NotFound(f"Run {self.run_dir.run_id} has no trace {trace_id}, or its file is damaged or deleted.")

    def _has_changed(self, segment: Segment) -> bool:
        try:
            return segment.path.stat().st_size != self.size_of(segment.name)
        except FileNotFoundError:  # it was compacted just now
            return True

    def _read(self, places: Iterable[tuple[HostDir, Segment]], trace_ids: set[str], images: bool) -> Iterator[Stored]:
        records: dict[str, list[SpanRecord]] = defaultdict(list)
        homes, open_outcomes = {}, {}
        for host, segment in places:
            outcome = None
            for record in read_traces(host, segment, trace_ids, Damage(), include_open=True):
                # Labels come from their own table, where the latest wins.
                if (record.kind, record.name) != ("annotation", keys.LABEL_SPAN):
                    records[record.trace_id].append(record)
                    homes[record.span_id] = host, segment, record.resource
                if record.end_ns is None:
                    open_outcomes[record.span_id] = outcome = outcome or host.open_outcome(segment)
        complete = ImageReader(*self.run_dir.hosts()).complete if images else bytes
        while records:
            trace = build_trace(records.popitem()[1], open_outcomes, TemplateParser(complete))
            yield Stored(trace, *homes[trace.root.span_id])
