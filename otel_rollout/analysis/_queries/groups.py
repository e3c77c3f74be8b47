"""One prompt's rollouts, and where they part ways."""

import itertools
import operator
from typing import Any

from otel_rollout._index.merge import same
from otel_rollout._index.rows import SET_NAME
from otel_rollout._index.trace import Trace
from otel_rollout._messages import message_text
from otel_rollout.analysis._database import Database
from otel_rollout.analysis._queries.rollouts import WHICH_PROMPT, rollout_filter
from otel_rollout.analysis._views import SERIES, TRAINED, over_tokens


def first_difference(one: Trace, other: Trace) -> dict[str, Any] | None:
    """The first place where `other`'s transcript differs from `one`'s, or None if they are the same."""
    absent: dict[str, Any] = {"content": ""}
    for number, (ours, theirs) in enumerate(itertools.zip_longest(one.transcript, other.transcript, fillvalue=absent)):
        our_text, their_text = message_text(ours), message_text(theirs)
        if our_text != their_text or ours.get("role") != theirs.get("role"):
            offset = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, our_text, their_text)))
            return {
                "message": number,
                "role": theirs.get("role") or ours.get("role"),
                "character": offset,
                "shared": their_text[max(offset - 30, 0) : offset],
                "then": their_text[offset : offset + 40],
                "instead_of": our_text[offset : offset + 40],
            }
    return None


def _group_of(row: dict[str, Any]) -> tuple[Any, ...]:
    return row["experiment_name"], row["trial"], row["group_id"], row["validate"] and row["name"]


def group_in_step(run: Database, sample: str, step: int, validate: bool) -> list[dict[str, Any]]:
    """One prompt's rollouts in a step, each with its transcript and where that first differs from the first one's."""
    chosen = rollout_filter(step=step, sample_index=sample, validate=validate)
    order = f"trial, {SET_NAME}, group_id, rollout_n, start_ns"
    rows = run.query(f"""
        SELECT * EXCLUDE (reply), {WHICH_PROMPT} AS which_prompt FROM rollouts
        WHERE {chosen} AND NOT superseded ORDER BY {order}""")
    traces = run.traces([row["trace_id"] for row in rows]) if rows else {}
    rows = [row for row in rows if row["trace_id"] in traces]  # the others are in a damaged file
    for row in rows:
        first = next(other for other in rows if _group_of(other) == _group_of(row))
        trace = traces[row["trace_id"]]
        row["first_difference"] = first_difference(traces[first["trace_id"]], trace)
        row["compared_with"] = None if first is row else first["rollout_n"]
        row["transcript"] = trace.transcript
    return rows


def group_across_steps(run: Database, sample: str, validate: bool) -> list[dict[str, Any]]:
    """One prompt's group in each step, with its rewards."""
    chosen = rollout_filter(sample_index=sample, validate=validate)
    return run.query(f"""
        SELECT * FROM groups, LATERAL (
            SELECT list(reward ORDER BY rollout_n) AS rewards, {TRAINED} AS trained,
                   {over_tokens("mismatch")} AS mismatch, min({WHICH_PROMPT}) AS which_prompt
            FROM _current one WHERE {chosen} AND {same(f"{SERIES}, step, group_id, attempt", "one", "groups")}
                AND (NOT one.validate OR one.name = groups.name))
        WHERE {chosen} AND NOT superseded ORDER BY trial, step, which_prompt""")
