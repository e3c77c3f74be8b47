"""The table of spans that queries see, whatever a segment's format."""

from collections.abc import Sequence
from pathlib import Path

import orjson

from otel_rollout._journal.columns import FIELDS, PROMOTED, TEXT_COLUMNS, column_types
from otel_rollout._journal.layout import Segment
from otel_rollout._journal.sql import file_list, literal

# The copies take these from the row that carries them, so that a filter on one can still skip files.
CARRIED = ("step", "sample_key", "rollout_n", "validate", "experiment_name", "trial", "group_id")
ITEM_SEPARATOR, FIELD_SEPARATOR = b"\x1d", b"\x1c"
# Input and output share a column, because an output repeats the token ids of the inputs near it.
INPUT, OUTPUT = (f"nullif(split_part(payloads, chr(31), {part}), '')" for part in (1, 2))


def _parsed(fields: str, attributes: str, names: Sequence[str]) -> str:
    types = (literal(orjson.dumps(each).decode()) for each in (FIELDS, dict(PROMOTED[name] for name in names)))
    return f"json_transform({fields}, {next(types)}) AS fixed, json_transform({attributes}, {next(types)}) AS promoted"


def _promoted(names: Sequence[str]) -> str:
    return ", ".join(f'promoted."{PROMOTED[name][0]}" AS {name}' for name in names)


def from_staged_file(path: Path, longest_line: int) -> str:
    names = ("fields", *TEXT_COLUMNS, "pieces", "piece_checksums", "sharing_rows")
    return f"""
        SELECT fixed.*, {_promoted([*PROMOTED])}, {", ".join(TEXT_COLUMNS)}, string_split(pieces, chr(29)) AS pieces,
               piece_checksums::BIGINT[] AS piece_checksums, sharing_rows
        FROM (
            SELECT {_parsed("fields", "attributes", [*PROMOTED])}, *
            FROM read_csv({file_list([path])}, columns = {{{", ".join(f"{name}: 'VARCHAR'" for name in names)}}},
                          delim = '\t', quote = '', escape = '', header = false, auto_detect = false, new_line = '\\n',
                          parallel = false, max_line_size = {longest_line + 16},
                          buffer_size = {max(4 * longest_line, 4 << 20)})
        )"""


def stored_rows(live: Path, compacted: Sequence[Segment]) -> str:
    """Every row, with payloads only where they are whole."""
    files = {format: [each.path for each in compacted if each.format == format] for format in (1, 2)}
    # DuckDB judges all the files' size by the first, and `live` is often empty.
    query = f"FROM read_parquet({file_list([*files[2], live])})"
    if not files[1]:
        return query
    # The columns are named, because one whose name is damaged would otherwise read as NULL.
    older = f"SELECT {', '.join(column_types(1))} FROM read_parquet({file_list(files[1])})"
    return f"{query} UNION ALL BY NAME {older}"


def sharing_rows(stored: str) -> str:
    """The rows whose payloads are templates, with those made whole."""
    own = [name for name in PROMOTED if name not in CARRIED]
    fixed = ", ".join(f"fixed.{name}" for name in FIELDS if name not in ("segment", "trace_id"))
    chosen = """flatten([pieces[split_part(run, ':', 2)::INTEGER + 1 : split_part(run, ':', 3)::INTEGER]
                         FOR run IN string_split(part[2:], ' ')])"""
    whole = f"""array_to_string([CASE
        WHEN place % 2 = 1 THEN part
        WHEN part[1] = '[' THEN '[' || array_to_string({chosen}, ',') || ']'
        ELSE '"' || array_to_string({chosen}, '') || '"' END
        FOR part, place IN string_split(pieces[fixed.payloads_at + 1], chr(1))], '')"""
    return f"""
        SELECT segment, trace_id, resource, {", ".join(CARRIED)}, {_promoted(own)}, copy[2] AS attributes,
               {fixed}, {whole} AS payloads
        FROM (
            SELECT *, {_parsed("copy[1]", "copy[2]", own)} FROM (
                SELECT segment, trace_id, resource, {", ".join(CARRIED)}, pieces,
                       string_split(unnest(string_split(sharing_rows, chr(29))), chr(28)) AS copy
                FROM {stored} WHERE sharing_rows IS NOT NULL))"""
