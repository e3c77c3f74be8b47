"""DuckDB over compacted segments, and telling a damaged file from a faulty query."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb

from otel_rollout._base.log import warn_once
from otel_rollout._journal import checksums
from otel_rollout._journal.columns import column_types
from otel_rollout._journal.damage import Damage, DamagedSegment
from otel_rollout._journal.files import scratch_path
from otel_rollout._journal.layout import Segment

DatabaseError = duckdb.Error
UnknownName = duckdb.CatalogException
FileError = duckdb.IOException
# Faults of a query or of this process, which say nothing about a file.
_NOT_DAMAGE = (
    duckdb.ParserException,
    duckdb.BinderException,
    duckdb.CatalogException,
    duckdb.OutOfMemoryException,
    duckdb.InterruptException,
)

_FEW_TRACES = 20
_PARQUET_OPTIONS = "FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 2, ROW_GROUP_SIZE 8192"
# One query at a time bounds the shipper's memory.
_one_at_a_time = threading.Lock()


def literal(value: object) -> str:
    return "'" + str(value).replace("'", "''") + "'"


def any_text(value: str) -> str:
    """For text that may hold characters which a literal cannot."""
    return f"decode(unhex('{value.encode().hex()}'))"


def shortened(text: str, characters: int) -> str:
    return f"if(length({text}) > {characters}, left({text}, {characters - 1}) || '…', {text})"


def _as_pattern(path: Path) -> str:
    """DuckDB expands wildcards in file names."""
    return literal("".join(f"[{char}]" if char in "*?[" else char for char in str(path)))


def file_list(paths: Iterable[Path]) -> str:
    # DuckDB would read `lr=0.1/` in a path as a column.
    return f"[{', '.join(map(_as_pattern, paths))}], hive_partitioning = false"


def connect(**config: Any) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, **config})
    connection.execute("SET enable_progress_bar = false")
    # Older versions take a whole query for empty if one of its MATERIALIZED parts is.
    if duckdb.__version__.startswith(("1.2.", "1.3.")):
        connection.execute("SET disabled_optimizers = 'empty_result_pullup'")
    # From DuckDB 1.3 on, files would stay in memory, and a damaged one would read as it was before.
    with contextlib.suppress(duckdb.Error):
        connection.execute("SET enable_external_file_cache = false")
    return connection


@functools.cache
def _kept_connection() -> duckdb.DuckDBPyConnection:
    """Opening one costs more than compacting a short process's segment."""
    return connect(threads=1, temp_directory="")


os.register_at_fork(after_in_child=_kept_connection.cache_clear)


@contextlib.contextmanager
def background_connection() -> Iterator[duckdb.DuckDBPyConnection]:
    with _one_at_a_time:
        try:
            yield _kept_connection()
        except BaseException:
            _kept_connection.cache_clear()  # some errors leave a database unusable
            raise


def _payload_ranges(connection: duckdb.DuckDBPyConnection, path: Path) -> list[tuple[int, int]]:
    return connection.execute(f"""
        SELECT coalesce(nullif(dictionary_page_offset, 0), data_page_offset), total_compressed_size
        FROM parquet_metadata({_as_pattern(path)})
        WHERE regexp_matches(path_in_schema, '^(payloads|checksum|pieces|piece_checksums)\\b')""").fetchall()


def write_parquet(connection: duckdb.DuckDBPyConnection, query: str, target: Path, has_payloads: bool = False) -> None:
    """The file appears whole or not at all, and carries its checksum."""
    draft = scratch_path(target)
    try:
        connection.execute(f"COPY ({query}) TO {literal(draft)} ({_PARQUET_OPTIONS}, {checksums.FOOTER_OPTION})")
        checksums.seal(draft, _payload_ranges(connection, draft) if has_payloads else [])
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def passes_checksum(segment: Segment) -> bool:
    """Damage to the payloads alone is named, and passes: the spans' other columns are still right."""
    status = segment.path.stat()
    return _passes_checksum(segment.path, (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(maxsize=256)
def _passes_checksum(path: Path, state: tuple[int, ...]) -> bool:
    if checksums.is_sound(path):
        return True
    with contextlib.suppress(duckdb.Error, UnicodeError, TypeError), connect(threads=1) as connection:
        if checksums.is_sound(path, _payload_ranges(connection, path)):
            warn_once(f"damaged {path}", f"{path} has damaged payloads; the rest is read")
            return True
    return False


def _may_be_damage(error: Exception) -> bool:
    return not isinstance(error, _NOT_DAMAGE) and "Too many open files" not in str(error)


def _is_damaged(segment: Segment, reads_rows: bool = True) -> bool:
    """Reading the rows is dear, so it is asked only after a query has failed."""
    file = f"read_parquet({file_list([segment.path])})"
    valid = "json_valid(attributes) AND json_valid(details) AND json_valid(resource)"
    try:
        with background_connection() as connection:
            found = {(name, kind) for name, kind, *_ in connection.execute(f"DESCRIBE FROM {file}").fetchall()}
            if not column_types(segment.format).items() <= found:
                return True
            query = f"SELECT bool_and({valid}), max(hash(COLUMNS(*))) FROM {file}"
            return reads_rows and connection.execute(query).fetchall()[0][0] is False
    except (duckdb.Error, UnicodeError) as error:
        return _may_be_damage(error) and segment.path.exists()


def damaged_among(segments: Sequence[Segment], error: Exception) -> list[Segment]:
    """The files that explain why a query of these segments failed."""
    if isinstance(error, duckdb.BinderException):
        # Mostly a fault of the query. But DuckDB takes the columns from the first file, where one may be damaged.
        firsts = {segment.format: segment for segment in reversed(segments)}
        is_suspect = any(_is_damaged(segment, reads_rows=False) for segment in firsts.values())
    else:
        is_suspect = _may_be_damage(error)
    return list(filter(_is_damaged, segments)) if is_suspect else []


@contextlib.contextmanager
def _selected(segments: Sequence[Segment], columns: str, condition: str) -> Iterator[duckdb.DuckDBPyConnection]:
    files = file_list(segment.path for segment in segments)
    try:
        with background_connection() as connection:
            yield connection.execute(f"SELECT {columns} FROM read_parquet({files}) WHERE {condition}")
    except (duckdb.Error, UnicodeError) as error:
        if damaged := damaged_among(segments, error):
            raise DamagedSegment(damaged) from error
        raise


def select(segments: Sequence[Segment], columns: str, condition: str) -> list[Any]:
    """Raises DamagedSegment if one of the files is at fault."""
    with _selected(segments, columns, condition) as result:
        return result.fetchall()


def select_one_by_one(segment: Segment, columns: str, condition: str, take: Callable[[Any], None]) -> None:
    """For rows that are too large to hold together."""
    with _selected([segment], columns, condition) as result:
        while row := result.fetchone():
            take(row)


def select_undamaged(segments: Sequence[Segment], columns: str, condition: str, damage: Damage) -> list[Any]:
    try:
        return select(segments, columns, condition) if segments else []
    except DamagedSegment as error:
        damaged = error.segments
    for segment in damaged:
        damage.add_file(segment)
    whole = [segment for segment in segments if segment not in damaged]
    return select(whole, columns, condition) if whole else []


def in_traces(trace_ids: set[str]) -> str:
    if 0 < len(trace_ids) <= _FEW_TRACES:  # a plain list is checked inside the scan, but is slow to parse
        return f"trace_id IN ({', '.join(map(literal, trace_ids))})"
    return f"trace_id IN (SELECT unnest(string_split({literal(','.join(trace_ids))}, ',')))"


def segments_holding(segments: Sequence[Segment], trace_ids: set[str], damage: Damage) -> set[str]:
    return {name for (name,) in select_undamaged(segments, "DISTINCT segment", in_traces(trace_ids), damage)}
