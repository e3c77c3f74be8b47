"""The table of spans that queries see, whatever a segment's format, and putting raw spans into that shape."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson

from otel_rollout._base import keys
from otel_rollout._journal.span_record import SpanRecord, dump_json
from otel_rollout._journal.sql import file_list, literal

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
    attributes = dump_json(span.attributes)
    parts = b""
    if keys.REWARD_PART_PREFIX.encode() in attributes:
        parts = dump_json(reward_parts(span.attributes))
    details = dump_json(
        {"status": span.status, "events": span.events, "links": span.links, "span_kind": span.span_kind}
        | {"library": span.library, "exported": span.exported}
        | ({"extras": span.extras} if span.extras else {})
    )
    columns = b"\t".join((orjson.dumps(fields), attributes, parts, details, resource, b""))
    # A root's input is the prompt, which even the quick queries need.
    input = span.input if payloads or span.parent_id is None else b""
    return b"".join((columns, input, b"\x1f", span.output if payloads else b"", b"\n"))


def reward_parts(attributes: dict[str, Any]) -> dict[str, Any]:
    prefix = keys.REWARD_PART_PREFIX
    return {key.removeprefix(prefix): value for key, value in attributes.items() if key.startswith(prefix)}


class Staging:
    """Raw spans in a scratch file that DuckDB reads as the compacted table."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._longest_line = 1 << 16
        path.touch()

    def add(self, segment: str, spans: Iterable[SpanRecord], payloads: bool = True, open_outcome: str = "") -> None:
        resource = b""
        with open(self.path, "ab", buffering=1 << 20) as file:
            for span in spans:
                resource = resource or dump_json(span.resource)  # the same for a whole segment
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
