"""Compacted segments: one Parquet file each, with the payloads in a column that timing queries never read."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import orjson

from otel_rollout._base import keys
from otel_rollout._journal.damage import Damage, DamagedSegment, keep_count
from otel_rollout._journal.files import scratch_path
from otel_rollout._journal.layout import HostDir, Segment
from otel_rollout._journal.v1.raw import RawReader
from otel_rollout._journal.v1.lines import SpanRecord, dump_header, restore_numbers

# Attributes that queries need often get a column, so that no query has to parse JSON for every span.
_PROMOTED = {
    "kind": (keys.KIND, "VARCHAR"),
    "step": (keys.STEP, "BIGINT"),
    "sample_key": (keys.SAMPLE_INDEX, "VARCHAR"),
    "rollout_n": (keys.ROLLOUT_N, "BIGINT"),
    "validate": (keys.VALIDATE, "BOOLEAN"),
    "experiment_name": (keys.EXPERIMENT, "VARCHAR"),
    "trial": (keys.TRIAL, "VARCHAR"),
    "group_id": (keys.GROUP_ID, "VARCHAR"),
    "reward": (keys.REWARD, "DOUBLE"),
    "advantage": (keys.ADVANTAGE, "DOUBLE"),
    "annotated_ns": (keys.ANNOTATED_NS, "BIGINT"),
    "tool_name": (keys.TOOL_NAME, "VARCHAR"),
    "error_type": (keys.ERROR_TYPE, "VARCHAR"),
    "input_tokens": (keys.INPUT_TOKENS, "BIGINT"),
    "output_tokens": (keys.OUTPUT_TOKENS, "BIGINT"),
    "drift_position": (keys.DRIFT_POSITION, "BIGINT"),
    "hit_length_limit": (keys.HIT_LENGTH_LIMIT, "BOOLEAN"),
    "policy_version": (keys.POLICY_VERSION_MIN, "BIGINT"),
    "batch_timed": (keys.BATCH_TIMED, "BOOLEAN"),
    "symbolic": (keys.SYMBOLIC, "BOOLEAN"),
}
_FIELDS = {
    "segment": "VARCHAR",
    "position": "INTEGER",
    "trace_id": "VARCHAR",
    "span_id": "VARCHAR",
    "parent_id": "VARCHAR",
    "name": "VARCHAR",
    "start_ns": "BIGINT",
    "end_ns": "BIGINT",
    "outcome": "VARCHAR",
    "message": "VARCHAR",
    "payload_bytes": "BIGINT",
}
_TEXT_COLUMNS = ("attributes", "reward_parts", "details", "resource", "payloads")
# Input and output share a column, because an output repeats the token ids of the inputs near it.
INPUT, OUTPUT = (f"nullif(split_part(payloads, chr(31), {part}), '')" for part in (1, 2))
_PARQUET_OPTIONS = "FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, ROW_GROUP_SIZE 8192"
_RECORD_COLUMNS = (
    "trace_id, span_id, parent_id, name, start_ns, end_ns, attributes, resource, encode(payloads), "
    "message, details, position"
)

DatabaseError = duckdb.Error
# Faults of a query or of this process, which say nothing about a file.
_NOT_DAMAGE = (
    duckdb.ParserException,
    duckdb.BinderException,
    duckdb.CatalogException,
    duckdb.OutOfMemoryException,
    duckdb.InterruptException,
)

# One query at a time bounds the shipper's memory.
_one_at_a_time = threading.Lock()


def literal(value: object) -> str:
    return "'" + str(value).replace("'", "''") + "'"


def file_list(paths: Iterable[Path]) -> str:
    # DuckDB expands wildcards in file names, and would read `lr=0.1/` in a path as a column.
    names = ("".join(f"[{char}]" if char in "*?[" else char for char in str(path)) for path in paths)
    return f"[{', '.join(map(literal, names))}], hive_partitioning = false"


def connect(**config: Any) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, **config})
    connection.execute("SET enable_progress_bar = false")
    return connection


@contextlib.contextmanager
def _background_connection() -> Iterator[duckdb.DuckDBPyConnection]:
    with _one_at_a_time, connect(threads=1, temp_directory="") as connection:
        yield connection


def _staged_line(segment: str, span: SpanRecord, outcome: str, resource: bytes, payloads: bool) -> bytes:
    fields = {
        "segment": segment,
        "position": span.position,
        "trace_id": span.trace_id,
        "span_id": span.span_id,
        "parent_id": span.parent_id,
        "name": span.name,
        "start_ns": span.start_ns,
        "end_ns": span.end_ns,
        "outcome": outcome,
        "message": span.message,
        "payload_bytes": span.payload_bytes,
    }
    attributes = dump_header(span.attributes)
    parts = b""
    if keys.REWARD_PART_PREFIX.encode() in attributes:
        parts = dump_header(reward_parts(span.attributes))
    details = dump_header(
        {"status": span.status, "events": span.events, "links": span.links, "span_kind": span.span_kind}
        | {"library": span.library, "exported": span.exported}
    )
    columns = b"\t".join((orjson.dumps(fields), attributes, parts, details, resource, b""))
    return b"".join((columns, span.input, b"\x1f", span.output, b"\n") if payloads else (columns, b"\x1f\n"))


def reward_parts(attributes: dict[str, Any]) -> dict[str, Any]:
    prefix = keys.REWARD_PART_PREFIX
    return {key.removeprefix(prefix): value for key, value in attributes.items() if key.startswith(prefix)}


class Staging:
    """Raw spans in a scratch file that DuckDB reads as the compacted table."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._longest_line = 1 << 16
        path.touch()

    def add(self, segment: str, reader: RawReader, payloads: bool = True, open_outcome: str | None = None) -> None:
        resource = dump_header(reader.resource)
        with open(self.path, "ab", buffering=1 << 20) as file:
            for span in reader.spans(include_open=open_outcome is not None):
                outcome = open_outcome if span.end_ns is None and open_outcome else span.outcome
                line = _staged_line(segment, span, outcome, resource, payloads)
                self._longest_line = max(self._longest_line, len(line))
                file.write(line)

    def query(self) -> str:
        columns = ", ".join(f"{name}: 'VARCHAR'" for name in ("fields", *_TEXT_COLUMNS))
        promoted_types = literal(orjson.dumps(dict(_PROMOTED.values())).decode())
        promoted = ", ".join(f'promoted."{key}" AS {name}' for name, (key, _) in _PROMOTED.items())
        return f"""
            SELECT fixed.*, {promoted}, {", ".join(_TEXT_COLUMNS)}
            FROM (
                SELECT json_transform(fields, {literal(orjson.dumps(_FIELDS).decode())}) AS fixed,
                       json_transform(attributes, {promoted_types}) AS promoted, *
                FROM read_csv({file_list([self.path])}, columns = {{{columns}}}, delim = '\t', quote = '', escape = '',
                              header = false, auto_detect = false, new_line = '\\n', parallel = false,
                              max_line_size = {self._longest_line + 16},
                              buffer_size = {max(4 * self._longest_line, 4 << 20)})
            )"""


def _write(query: str, target: Path) -> None:
    draft = scratch_path(target)
    try:
        with _background_connection() as connection:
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
            staging.add(segment.name, reader)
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


def may_be_damage(error: Exception) -> bool:
    return not isinstance(error, _NOT_DAMAGE) and "Too many open files" not in str(error)


def is_damaged(path: Path) -> bool:
    """Reads the whole file, so it is asked only after a query has failed."""
    texts = " AND ".join(f"json_valid({name})" for name in ("attributes", "details", "resource"))
    try:
        with _background_connection() as connection:
            query = f"SELECT bool_and({texts}), max(hash(COLUMNS(*))) FROM read_parquet({file_list([path])})"
            return connection.execute(query).fetchall()[0][0] is False
    except (duckdb.Error, UnicodeError) as error:
        return may_be_damage(error) and path.exists()


def select(paths: Sequence[Path], columns: str, condition: str) -> list[Any]:
    """Raises DamagedSegment if one of the files is at fault."""
    try:
        with _background_connection() as connection:
            query = f"SELECT {columns} FROM read_parquet({file_list(paths)}) WHERE {condition}"
            return connection.execute(query).fetchall()
    except (duckdb.Error, UnicodeError) as error:
        if may_be_damage(error) and any(map(is_damaged, paths)):
            raise DamagedSegment from error
        raise


def select_undamaged(segments: Sequence[Segment], columns: str, condition: str, damage: Damage) -> list[Any]:
    try:
        return select([segment.path for segment in segments], columns, condition) if segments else []
    except DamagedSegment:
        damaged = [segment for segment in segments if is_damaged(segment.path)]
    for segment in damaged:
        damage.add_file(segment)
    paths = [segment.path for segment in segments if segment not in damaged]
    return select(paths, columns, condition) if paths else []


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
        **orjson.loads(details),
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


def in_traces(trace_ids: set[str]) -> str:
    return f"trace_id IN (SELECT unnest(string_split({literal(','.join(trace_ids))}, ',')))"


def read_traces(segment: Segment, trace_ids: set[str]) -> list[SpanRecord]:
    return _load(segment.path, in_traces(trace_ids))


def segments_holding(segments: Sequence[Segment], trace_ids: set[str], damage: Damage) -> set[str]:
    return {name for (name,) in select_undamaged(segments, "DISTINCT segment", in_traces(trace_ids), damage)}
