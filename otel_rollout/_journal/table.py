"""The table of spans that queries see, whatever a segment's format."""

from collections.abc import Sequence
from pathlib import Path

import orjson

from otel_rollout._base import keys
from otel_rollout._journal.layout import Segment
from otel_rollout._journal.sql import file_list, literal

# Attributes that queries need often get a column, so that no query has to parse JSON for every span.
PROMOTED = {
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
    "checksum": "BIGINT",
    "payloads_at": "INTEGER",
}
_TEXT_COLUMNS = ("attributes", "reward_parts", "details", "resource", "payloads")
# What format 2 added. One row of a long trace carries its pieces, and a copy of each row whose payloads are a template
# among them. SQL can so put the payloads together as it reads, where a join would have to hold a whole run's pieces.
SHARING_COLUMNS = {
    "checksum": "BIGINT",
    "payloads_at": "INTEGER",
    "pieces": "VARCHAR[]",
    "piece_checksums": "BIGINT[]",
    "sharing_rows": "VARCHAR",
}
# The copies take these from the row that carries them, so that a filter on one can still skip files.
CARRIED = ("step", "sample_key", "rollout_n", "validate", "experiment_name", "trial", "group_id")
ITEM_SEPARATOR, FIELD_SEPARATOR = b"\x1d", b"\x1c"
# Input and output share a column, because an output repeats the token ids of the inputs near it.
INPUT, OUTPUT = (f"nullif(split_part(payloads, chr(31), {part}), '')" for part in (1, 2))


def _parsed(fields: str, attributes: str, names: Sequence[str]) -> str:
    types = (literal(orjson.dumps(each).decode()) for each in (_FIELDS, dict(PROMOTED[name] for name in names)))
    return f"json_transform({fields}, {next(types)}) AS fixed, json_transform({attributes}, {next(types)}) AS promoted"


def _promoted(names: Sequence[str]) -> str:
    return ", ".join(f'promoted."{PROMOTED[name][0]}" AS {name}' for name in names)


def from_staged_file(path: Path, longest_line: int) -> str:
    names = ("fields", *_TEXT_COLUMNS, "pieces", "piece_checksums", "sharing_rows")
    return f"""
        SELECT fixed.*, {_promoted([*PROMOTED])}, {", ".join(_TEXT_COLUMNS)}, string_split(pieces, chr(29)) AS pieces,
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
    return f"{query} UNION ALL BY NAME FROM read_parquet({file_list(files[1])})" if files[1] else query


def sharing_rows(stored: str) -> str:
    """The rows whose payloads are templates, with those made whole."""
    own = [name for name in PROMOTED if name not in CARRIED]
    fixed = ", ".join(f"fixed.{name}" for name in _FIELDS if name not in ("segment", "trace_id"))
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
