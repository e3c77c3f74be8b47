"""Reads spans whether their segment is raw, compacted, or compacted under the reader's feet."""

import contextlib
from collections.abc import Iterator

from otel_rollout._journal.layout import HostDir, Segment
from otel_rollout._journal.raw import RawReader
from otel_rollout._journal.records import SpanRecord


def read_traces(host: HostDir, segment: Segment, trace_ids: set[str], include_open: bool = False) -> list[SpanRecord]:
    if not segment.compacted:
        with contextlib.suppress(FileNotFoundError), RawReader(segment.path) as reader:
            return list(reader.spans(trace_ids, include_open))
        segment = host.segment(segment.name)
    from otel_rollout._journal import parquet

    return parquet.read_traces(segment, trace_ids)


def find_traces(host: HostDir, trace_ids: set[str]) -> Iterator[tuple[Segment, list[SpanRecord]]]:
    """The ended spans of some traces, segment by segment."""
    from otel_rollout._journal import parquet

    segments = host.segments()
    holding = parquet.segments_holding([segment for segment in segments if segment.compacted], trace_ids)
    for segment in segments:
        if (segment.name in holding or not segment.compacted) and (spans := read_traces(host, segment, trace_ids)):
            yield segment, spans


class SpanCounter:
    """Counts each segment's ended spans, reading only what is new since the last count."""

    def __init__(self, host: HostDir, known_counts: dict[str, int] | None = None) -> None:
        self._host = host
        self._readers: dict[str, RawReader] = {}
        self._known_counts = known_counts or {}
        self.unsealed: list[Segment] = []

    def count(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        self.unsealed = []
        for segment in self._host.segments():
            try:
                counts[segment.name] = self._count(segment)
            except FileNotFoundError:
                counts[segment.name] = self._count(self._host.segment(segment.name))
        return counts

    def _count(self, segment: Segment) -> int:
        count = self._known_counts.get(segment.name, segment.span_count)
        if count is None:
            reader = self._readers.get(segment.name) or self._readers.setdefault(segment.name, RawReader(segment.path))
            reader.scan()
            reader.ended.clear()
            if not reader.sealed:
                self.unsealed.append(segment)
                return reader.span_count
            count = self._known_counts[segment.name] = reader.span_count
        if segment.name in self._readers:
            self._readers.pop(segment.name).close()
        return count

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()
