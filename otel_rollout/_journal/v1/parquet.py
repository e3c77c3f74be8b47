"""Compacted segments: one Parquet file each, with the payloads in a column that timing queries never read."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson

from otel_rollout._base.stored import known_fields
from otel_rollout._journal.damage import DamagedSegment, keep_count
from otel_rollout._journal.files import scratch_path
from otel_rollout._journal.layout import HostDir, Segment
from otel_rollout._journal.span_record import SpanRecord, restore_numbers
from otel_rollout._journal.sql import background_connection, file_list, in_traces, literal, select
from otel_rollout._journal.table import INPUT, OUTPUT, Staging
from otel_rollout._journal.v1.raw import RawReader

_PARQUET_OPTIONS = "FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, ROW_GROUP_SIZE 8192"
_RECORD_COLUMNS = (
    "trace_id, span_id, parent_id, name, start_ns, end_ns, attributes, resource, encode(payloads), "
    "message, details, position"
)


def _write(query: str, target: Path) -> None:
    draft = scratch_path(target)
    try:
        with background_connection() as connection:
            connection.execute(f"COPY ({query}) TO {literal(draft)} ({_PARQUET_OPTIONS})")
        # The source is about to go, so this file must be on the disk first.
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def compact(host: HostDir, segment: Segment, was_watched: bool = False) -> None:
    """`was_watched` means that it was written while this process ran, so no crash of the host can have damaged it."""
    staging = Staging(scratch_path(segment.path))
    try:
        with RawReader(segment.path, check_json=not was_watched) as reader:
            staging.add(segment.name, reader.spans())
        keep_count(host, segment, reader.damaged)
        _write(staging.query(), host.compacted / f"{segment.name}.{reader.span_count}.parquet")
    finally:
        staging.path.unlink()
    segment.path.unlink()


def drop_payloads(segment: Segment) -> None:
    mark = literal('"[payload given up: the run reached its disk limit]"')
    marks = " || chr(31) || ".join(f"if({part} IS NULL, '', {mark})" for part in (INPUT, OUTPUT))
    source = f"read_parquet({file_list([segment.path])})"
    _write(f"SELECT * REPLACE ({marks} AS payloads, 0::BIGINT AS payload_bytes) FROM {source}", segment.path)


def _record(row: Sequence[Any]) -> SpanRecord:
    trace_id, span_id, parent_id, name, start_ns, end_ns, attributes, resource, payloads, message, details, at = row
    input, _, output = payloads.partition(b"\x1f")
    return SpanRecord(
        *(trace_id, span_id, parent_id, name, start_ns, end_ns),
        attributes=restore_numbers(orjson.loads(attributes)),
        resource=orjson.loads(resource),
        input=input,
        output=output,
        message=message,
        position=at,
        **known_fields(SpanRecord, orjson.loads(details)),
    )


def _load(path: Path, condition: str) -> list[SpanRecord]:
    rows = select([path], _RECORD_COLUMNS, condition)
    try:
        return sorted(map(_record, rows), key=lambda span: span.position)
    except (ValueError, TypeError, AttributeError) as error:
        raise DamagedSegment from error


def read_from(segment: Segment, position: int, max_bytes: int) -> list[SpanRecord]:
    """The next spans in the order they ended: at least one, and about `max_bytes` of memory at most."""
    last, total = position, 0
    for at, size in sorted(select([segment.path], "position, payload_bytes", f"position >= {position}")):
        last, total = at, total + size + 3000
        if total >= max_bytes:
            break
    return _load(segment.path, f"position BETWEEN {position} AND {last}")


def read_traces(segment: Segment, trace_ids: set[str]) -> list[SpanRecord]:
    return _load(segment.path, in_traces(trace_ids))
