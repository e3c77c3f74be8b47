"""Chooses the code for a segment by the format in its file's name. Nothing else imports a format's package.

The choice is made for each segment, because `annotate` appends to old runs and hosts may have different versions.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from otel_rollout._journal.layout import HostDir, Segment
from otel_rollout._journal.span_record import SpanRecord
from otel_rollout._journal.v1 import raw
from otel_rollout._journal.v1.raw import RawReader
from otel_rollout._journal.v1.writer import OpenSegment, Writer, segment_bytes

# Writer and its parts are those of the format that this version writes.
__all__ = ["OpenSegment", "RawReader", "Writer", "close_open_spans", "compacted_format", "open_raw", "segment_bytes"]


class CompactedFormat(Protocol):
    def compact(self, host: HostDir, segment: Segment, was_watched: bool = False) -> None: ...

    def drop_payloads(self, segment: Segment) -> None: ...

    def read_from(self, segment: Segment, position: int, max_bytes: int) -> list[SpanRecord]: ...

    def read_traces(self, segment: Segment, trace_ids: set[str]) -> list[SpanRecord]: ...


@dataclass(frozen=True)
class _Format:
    raw_reader: Callable[[Path, bool], RawReader]
    close_open_spans: Callable[[Path, Path, bool], int]
    # By name, because it imports DuckDB, which a training process must not load.
    compacted_module: str


_FORMATS = {1: _Format(RawReader, raw.close_open_spans, "otel_rollout._journal.v1.parquet")}


def open_raw(segment: Segment, check_json: bool = True) -> RawReader:
    return _FORMATS[segment.format].raw_reader(segment.path, check_json)


def close_open_spans(host: HostDir, segment: Segment, seal: bool) -> int:
    """End a dead writer's open spans as interrupted, and return how many there were."""
    return _FORMATS[segment.format].close_open_spans(segment.path, host.writer_file(segment.writer), seal)


def compacted_format(segment: Segment) -> CompactedFormat:
    return importlib.import_module(_FORMATS[segment.format].compacted_module)
