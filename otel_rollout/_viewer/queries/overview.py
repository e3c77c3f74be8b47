"""The overview: findings, each step's figures, and logged metrics."""

from collections.abc import Sequence

from otel_rollout._journal.sql import in_traces, literal
from otel_rollout._viewer.index import Index, NotFound
from otel_rollout._viewer.indexing import series_of
from otel_rollout.analysis._database import Row
from otel_rollout.analysis._finding import EXAMPLES
from otel_rollout.analysis._queries.summary import figures_of
from otel_rollout.analysis._views import SET_NAME

_MOST_VALUES = 8
_FIGURES = ("step", "rollouts", "scored", "with_failures", "reward_mean", "reward_std", "reward_parts")
_TOTALS = ("groups", "zero_variance_groups", "output_tokens", "duration_s", "outside_phases_s", "phases")


def _step(row: Row, validate: bool, names: Sequence[str]) -> Row:
    place = {"series": series_of(row), "validate": validate, "set": row["name"] if validate else None}
    return place | {name: row.get(name) for name in names}


def overview(index: Index) -> Row:
    summary = index.about["summary"]
    named = {trace_id for finding in summary["findings"] for trace_id in finding["trace_ids"][:EXAMPLES]}
    rows = index.query(f"""
        SELECT trace_id, series, step, validate, sample_index::VARCHAR AS sample, rollout_n, reward FROM rollouts
        WHERE {in_traces(named)}""")
    return {
        "rollouts": index.about["rollouts"],
        "findings": summary["findings"],
        "findings_note": summary["findings_note"],
        "named": {row["trace_id"]: row for row in rows},
        "steps": [
            _step(row, validate, _FIGURES + _TOTALS)
            for validate in (False, True)
            for row in summary["validation" if validate else "steps"]
        ],
    }


def split_steps(index: Index, field: str) -> Row:
    """The steps' rewards for each of the field's commonest values. Its other values are taken together."""
    given = f"(SELECT row, value FROM fields WHERE name = {literal(field)} AND value IS NOT NULL)"
    commonest = f"""(
        SELECT *, row_number() OVER (ORDER BY value) - 1 AS place FROM (
            SELECT value, count(*) OVER () AS total FROM {given} GROUP BY value ORDER BY count(*) DESC, value
            LIMIT {_MOST_VALUES}))"""
    if not (counted := index.query(f"FROM {commonest} ORDER BY place")):
        raise NotFound(f"No rollout of this run has the field {field}.")
    values = [row["value"] for row in counted]
    # Each value's place among them, -1 for the others, and null where a rollout lacks the field.
    place = "if(value IS NULL, NULL, coalesce(place, -1))"
    steps = []
    for validate in (False, True):
        source = f"""(
            SELECT rollouts.*, {SET_NAME} AS set_name, {place}::VARCHAR AS split, false AS redone, false AS retried
            FROM rollouts LEFT JOIN {given} USING (row) LEFT JOIN {commonest} USING (value)
            WHERE validate = {validate} AND NOT superseded)"""
        for row in figures_of(index, source, validate, field):
            steps.append(_step(row, validate, _FIGURES) | {"value": row["fields"][field]})
    return {"values": values, "other_values": counted[0]["total"] - len(values), "steps": steps}


def metric(index: Index, name: str) -> list[Row]:
    """For each series. A step that logged it several times, as ranks do, has their mean."""
    return index.query(f"""
        SELECT series, list(step ORDER BY step) AS steps, list(value ORDER BY step) AS values,
               max(logged) > 1 AS is_mean
        FROM metrics WHERE name = {literal(name)} GROUP BY series ORDER BY series""")


def choices(index: Index, labels: str = "labels") -> Row:
    """What the filters can offer."""
    found = index.query(f"""
        SELECT name, coalesce(list_sort(list(DISTINCT value) FILTER (length(value) <= 60)), [])[:50] AS values
        FROM {labels} GROUP BY name ORDER BY name LIMIT 200""")
    return {**index.about["choices"], "labels": found, "has_flags": index.about["has_flags"]}


def short_status(status: Row, most: int) -> Row:
    """What `status` tells, with only the oldest of the unfinished traces."""
    shorter = dict(status)
    for name in ("open", "interrupted"):
        shorter[f"{name}_count"] = len(status[name])
        shorter[name] = [
            row | {"sample": None if row["sample_index"] is None else str(row["sample_index"])}
            for row in status[name][:most]
        ]
    return shorter
