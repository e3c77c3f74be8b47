"""The figures of a run, step by step."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from otel_rollout._index.merge import same
from otel_rollout._index.rows import SET_NAME
from otel_rollout._journal.layout import RunError
from otel_rollout.analysis._database import Database, Row
from otel_rollout.analysis._findings.collect import find, findings_in
from otel_rollout.analysis._findings.faults import failure_kinds
from otel_rollout.analysis._findings.times import time_outside_phases
from otel_rollout.analysis._queries.phases import phase_tree
from otel_rollout.analysis._queries.training import metrics_of_step, pushed_hardest
from otel_rollout.analysis._queries.verdicts import verdicts
from otel_rollout.analysis._views import SCORED, STEP_KEY, TRAINED, busy_seconds, field_of, groups, over_tokens

Item = TypeVar("Item")
StepKey = tuple[Any, Any, Any]
_LISTED = 50


def step_key(row: Row) -> StepKey:
    return row["experiment_name"], row["trial"], row["step"]


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of them, the first and the last among them."""
    if len(items) <= count:
        return list(items)
    return [items[round(i * (len(items) - 1) / (count - 1))] for i in range(count)]


def figures(
    run: Database, validate: bool, chosen: str = "true", field: str | None = None, split: str = ""
) -> list[Row]:
    """A row for each step, validation set and value of `field`. `split` is SQL for other JSON to take as that value."""
    key = f"{STEP_KEY}, validate, set_name, split"
    totals = run.by_step(f"""
        WITH own AS MATERIALIZED (
            SELECT run_id, {STEP_KEY}, validate, name, group_id, sample_index, attempt, redone, retried, reward, parts,
                   written_key,                   failed_spans, input_tokens, output_tokens, {SET_NAME} AS set_name,
                   fate, trained_tokens, mismatch, entropy,
                   ({split or (field_of(field) if field else "NULL")})::VARCHAR AS split
            FROM these WHERE NOT superseded),
        totals AS (
            SELECT {key}, count(*) AS rollouts, count(*) {SCORED} AS scored,
                   count(*) FILTER (failed_spans > 0) AS with_failures, avg(reward) {SCORED} AS reward_mean,
                   stddev_samp(reward) {SCORED} AS reward_std, min(reward) {SCORED} AS reward_min,
                   max(reward) {SCORED} AS reward_max, sum(input_tokens)::BIGINT AS input_tokens,
                   sum(output_tokens)::BIGINT AS output_tokens, {TRAINED} AS trained,
                   sum((fate = 'masked')::INT)::BIGINT AS masked, sum((fate = 'dropped')::INT)::BIGINT AS dropped,
                   avg(reward) FILTER (isfinite(reward) AND fate = 'trained') AS trained_reward_mean,
                   {over_tokens("mismatch")} AS mismatch, {over_tokens("entropy")} AS entropy
            FROM own GROUP BY ALL),
        grouped AS (
            SELECT {key}, count(*) AS groups, count(*) FILTER (flat) AS zero_variance_groups
            FROM ({groups("own", ", set_name, split")}) GROUP BY ALL),
        parted AS (
            SELECT {key}, list((part, mean) ORDER BY part) AS means FROM (
                SELECT {key}, entry.key AS part, avg(entry.value) FILTER (isfinite(entry.value)) AS mean
                FROM (SELECT {key}, unnest(map_entries(parts)) AS entry FROM own) GROUP BY ALL)
            GROUP BY ALL)
        SELECT totals.*, groups, zero_variance_groups, map_from_entries(means) AS reward_parts
        FROM totals JOIN grouped ON {same(key, "totals", "grouped")}
        LEFT JOIN parted ON {same(key, "totals", "parted")}""")
    rows = run.query(
        f"SELECT * EXCLUDE (validate) FROM {totals} WHERE validate = {validate} AND {chosen} ORDER BY {key}"
    )
    for row in rows:
        set_name, value, row["reward_parts"] = row.pop("set_name"), row.pop("split"), row["reward_parts"] or {}
        if validate:
            row["name"] = set_name
        if field:
            row["fields"] = {field: json.loads(value or "null")}
    return rows


def training_steps(run: Database, chosen: str = "true") -> list[Row]:
    timing = {step_key(row): row for row in run.query(f"FROM steps WHERE {chosen}")}
    return [timing[step_key(row)] | row for row in figures(run, False, chosen)]


def phase_times(run: Database, chosen: str = "true") -> list[Row]:
    """`outermost` is false for a phase inside another, whose time is already counted there."""
    marked = "SELECT *, coalesce(parent_id NOT IN (SELECT span_id FROM phases), true) AS outermost FROM phases"
    return run.query(f"""
        WITH phases AS MATERIALIZED (FROM _current_events WHERE kind = 'phase' AND group_id IS NULL AND {chosen})
        SELECT * REPLACE (coalesce(seconds, 0) AS seconds)
        FROM ({busy_seconds(marked, f"{STEP_KEY}, name, outermost")}) ORDER BY {STEP_KEY}, name""")


def field_named(run: Database, typed: str) -> str:
    given = run.by_step("SELECT DISTINCT unnest(json_keys(fields)) AS name FROM (SELECT DISTINCT fields FROM these)")
    names = [name for (name,) in run.tuples(f"SELECT DISTINCT name FROM {given} ORDER BY name")]
    alike = [name for name in names if name.lower() == typed.strip().lower()]
    if typed not in names and not alike:
        known = f"its fields are {', '.join(names[:30])}" if names else "give rollouts some with attributes="
        raise RunError(f"run {run.run_id} has no field {typed!r}; {known}")
    return typed if typed in names else str(alike[0])


def _latest_flat_groups(run: Database, steps: list[Row]) -> list[Row]:
    with_some = [row["step"] for row in steps if row["zero_variance_groups"] and row["step"] is not None]
    latest = ", ".join(map(str, sorted(with_some)[-_LISTED:])) or "NULL"
    has_no_step = any(row["step"] is None for row in steps)
    chosen = f"(FROM _current WHERE NOT validate AND (step IN ({latest}) {'OR step IS NULL' if has_no_step else ''}))"
    return run.query(f"""
        SELECT {STEP_KEY}, sample_index, group_id, size, reward_mean AS reward FROM ({groups(chosen)})
        WHERE flat ORDER BY step DESC, sample_index LIMIT {_LISTED}""")


def summarise(run: Database, step: int | None = None, by: str | None = None) -> dict[str, Any]:
    """With `by`, the steps are split by that field, and have no times: those belong to a whole step."""
    field = None if by is None else field_named(run, by)
    chosen = "true" if step is None else f"step = {step:d}"
    # The tables are mostly DuckDB's work and the findings mostly Python's, so they overlap well.
    with ThreadPoolExecutor(1) as pool:
        tables = pool.submit(_tables, run, step, chosen, field)
        findings = find(run) if step is None else findings_in(run, chosen)
    return tables.result() | {"findings": [each.as_json() for each in findings]}


def _tables(run: Database, step: int | None, chosen: str, field: str | None) -> dict[str, Any]:
    steps = training_steps(run, chosen)
    phases: dict[str, float] = {}
    by_key = {step_key(row): row for row in steps}
    for row in phase_times(run, chosen):
        phases[row["name"]] = phases.get(row["name"], 0) + row["seconds"]
        by_key.get(step_key(row), {}).setdefault("phases", {})[row["name"]] = row["seconds"]
    outside = {step_key(row): row["outside_s"] for row in time_outside_phases(run, chosen)}
    for key, row in by_key.items():
        row["outside_phases_s"] = outside.get(key)
    validation = figures(run, True, chosen, field)
    if step is not None and not (steps or validation or phases):
        every = "SELECT step FROM _rollouts UNION ALL SELECT step FROM _events"
        (known,) = run.query(f"SELECT min(step) AS low, max(step) AS high FROM ({every})")
        there = "it has no steps" if known["low"] is None else f"its steps go from {known['low']} to {known['high']}"
        raise RunError(f"run {run.run_id} has no step {step}; {there}")
    return {
        "run_id": run.run_id,
        "by": field,
        "steps": figures(run, False, chosen, field) if field else steps,
        "validation": validation,
        "zero_variance_groups": _latest_flat_groups(run, steps),
        "failures": failure_kinds(run, chosen),
        "phases": dict(sorted(phases.items(), key=lambda item: -item[1])),
        "phase_tree": phase_tree(run, chosen),
        "metrics": None if step is None else metrics_of_step(run, step),
        "pushed_hardest": None if step is None else pushed_hardest(run, step),
        "outside_phases_s": sum(outside.values()) if outside else None,
        "findings": [],  # holds their place in the JSON
        "verdicts": verdicts(run, chosen, steps),
    }
