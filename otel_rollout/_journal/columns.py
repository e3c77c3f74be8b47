"""The columns of a compacted segment."""

from otel_rollout._base import keys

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
FIELDS = {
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
TEXT_COLUMNS = ("attributes", "reward_parts", "details", "resource", "payloads")
# What format 2 added. One row of a long trace carries its pieces, and a copy of each row whose payloads are a template
# among them. SQL can so put the payloads together as it reads, where a join would have to hold a whole run's pieces.
SHARING_COLUMNS = {
    "checksum": "BIGINT",
    "payloads_at": "INTEGER",
    "pieces": "VARCHAR[]",
    "piece_checksums": "BIGINT[]",
    "sharing_rows": "VARCHAR",
}


def column_types(format: int) -> dict[str, str]:
    types = FIELDS | dict.fromkeys(TEXT_COLUMNS, "VARCHAR") | {name: kind for name, (_, kind) in PROMOTED.items()}
    if format == 1:
        return {name: kind for name, kind in types.items() if name not in SHARING_COLUMNS}
    return types | SHARING_COLUMNS
