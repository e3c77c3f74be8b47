"""A rollout's line in a list."""

from collections.abc import Collection

from otel_rollout._journal.sql import in_traces
from otel_rollout._viewer.index import Index
from otel_rollout.analysis._database import Row

UNFINISHED = ("open", "unknown", "interrupted")
# JavaScript's numbers cannot hold nanoseconds, hashes or every sample_index.
_COLUMNS = """
    row, trace_id, series, step, validate, name, sample_index::VARCHAR AS sample, rollout_n, reward, advantage, outcome,
    failed_spans, duration_s, start_ns / 1e9 AS start_s, llm_s, tool_s, turns, input_tokens, output_tokens, staleness,
    batch_timed, attempt, superseded, prompt, flags, tools, grp::VARCHAR AS "group", prompt_key::VARCHAR AS prompt_key,
    fields::JSON::MAP(VARCHAR, VARCHAR) AS fields"""
_FEW = 300


def rows_where(index: Index, condition: str, labels: str = "labels") -> list[Row]:
    """`labels` is SQL for that table, to which the server adds those set since the index was written."""
    rows = index.query(f"SELECT {_COLUMNS} FROM rollouts WHERE {condition} ORDER BY row")
    by_id: dict[str, Row] = {row["trace_id"]: row | {"labels": {}} for row in rows}
    for label in index.query(f"FROM {labels} WHERE {in_traces(set(by_id))} ORDER BY name"):
        by_id[label["trace_id"]]["labels"][label["name"]] = label["value"]
    return list(by_id.values())


def rows_numbered(index: Index, numbers: Collection[int], labels: str = "labels") -> list[Row]:
    """In the order given."""
    listed = ", ".join(map(str, numbers)) or "NULL"
    chosen = f"row IN ({listed})" if len(numbers) <= _FEW else f"row IN (SELECT unnest([{listed}]))"
    found = {row["row"]: row for row in rows_where(index, chosen, labels)}
    return [found[number] for number in numbers]


def rows_of_traces(index: Index, trace_ids: set[str], labels: str = "labels") -> list[Row]:
    numbers = [row["row"] for row in index.query(f"SELECT row FROM rollouts WHERE {in_traces(trace_ids)} ORDER BY row")]
    return rows_numbered(index, numbers, labels)
