"""The figures of a run, step by step."""

import json
from typing import Any

from otel_rollout._journal.layout import RunError
from otel_rollout._journal.sql import literal
from otel_rollout.analysis._database import Database, Row
from otel_rollout.analysis._queries.verdicts import verdicts
from otel_rollout.analysis._views import FAILED, FIELDS, SCORED, SET_NAME, busy_seconds, groups

StepKey = tuple[Any, Any, Any]
STEP_KEY = "experiment_name, trial, step"
_LISTED = 50


def step_key(row: Row) -> StepKey:
    return row["experiment_name"], row["trial"], row["step"]


def _figures(run: Database, chosen: str, validate: bool, field: str | None = None) -> list[Row]:
    """A row for each step, validation set and value of `field`."""
    value, joined = "NULL", ""
    if field:
        value = f"(({FIELDS})::MAP(VARCHAR, JSON))[{literal(field)}]"
        joined = "JOIN (SELECT trace_id, attributes FROM _all WHERE kind = 'rollout') USING (trace_id)"
    source = f"""(
        SELECT _current.*, {SET_NAME} AS set_name, {value}::VARCHAR AS split FROM _current {joined}
        WHERE validate = {validate} AND {chosen})"""
    key = f"{STEP_KEY}, set_name, split"

    def key_of(row: Row) -> tuple[Any, ...]:
        return (*step_key(row), row.pop("set_name"), row.pop("split"))

    by_key: dict[tuple[Any, ...], Row] = {}
    for row in run.query(f"""
        SELECT {key}, count(*) AS rollouts, count(*) {SCORED} AS scored,
               count(*) FILTER (failed_spans > 0) AS with_failures, avg(reward) {SCORED} AS reward_mean,
               stddev_samp(reward) {SCORED} AS reward_std, min(reward) {SCORED} AS reward_min,
               max(reward) {SCORED} AS reward_max, sum(input_tokens)::BIGINT AS input_tokens,
               sum(output_tokens)::BIGINT AS output_tokens
        FROM {source} GROUP BY ALL ORDER BY {key}"""):
        labels = {"name": row["set_name"]} if validate else {}
        labels |= {"fields": {field: json.loads(row["split"] or "null")}} if field else {}
        found = key_of(row)
        by_key[found] = row | labels | {"reward_parts": {}}
    if not by_key:
        return []
    for row in run.query(f"""
        SELECT {key}, count(*) AS groups, count(*) FILTER (flat) AS zero_variance_groups
        FROM ({groups(source, ", set_name, split")}) GROUP BY ALL"""):
        by_key[key_of(row)].update(row)
    for row in run.query(f"""
        SELECT {key}, part, avg(value) FILTER (isfinite(value)) AS mean
        FROM {source} JOIN (SELECT trace_id, name AS part, value FROM reward_parts) USING (trace_id)
        GROUP BY ALL ORDER BY part"""):
        by_key[key_of(row)]["reward_parts"][row["part"]] = row["mean"]
    return list(by_key.values())


def training_steps(run: Database, chosen: str = "true") -> list[Row]:
    run.keep_rollouts()
    timing = {step_key(row): row for row in run.query(f"FROM steps WHERE {chosen}")}
    return [timing[step_key(row)] | row for row in _figures(run, chosen, validate=False)]


def phase_times(run: Database, chosen: str = "true") -> list[Row]:
    """`outermost` is false for a phase inside another, whose time is already counted there."""
    marked = "SELECT *, coalesce(parent_id NOT IN (SELECT span_id FROM phases), true) AS outermost FROM phases"
    return run.query(f"""
        WITH phases AS MATERIALIZED (FROM _current_rare WHERE kind = 'phase' AND group_id IS NULL AND {chosen})
        SELECT * REPLACE (coalesce(seconds, 0) AS seconds)
        FROM ({busy_seconds(marked, f"{STEP_KEY}, name, outermost")}) ORDER BY {STEP_KEY}, name""")


def _field_named(run: Database, typed: str) -> str:
    rows = run.query(f"SELECT DISTINCT unnest(json_keys({FIELDS})) AS name FROM _all WHERE kind = 'rollout' ORDER BY 1")
    names = [row["name"] for row in rows]
    alike = [name for name in names if name.lower() == typed.strip().lower()]
    if typed not in names and not alike:
        known = f"its fields are {', '.join(names[:30])}" if names else "give rollouts some with attributes="
        raise RunError(f"run {run.run_id} has no field {typed!r}; {known}")
    return typed if typed in names else str(alike[0])


def _failures(run: Database, chosen: str) -> list[Row]:
    """Each counted where it began, not again in every span that it passed through."""
    return run.query(f"""
        WITH failed AS MATERIALIZED (
            SELECT span_id, parent_id, trace_id, kind, name, tool_name, error_type, outcome, message, start_ns
            FROM _current_rare
            WHERE {FAILED} AND symbolic IS NULL AND {chosen})
        SELECT kind, coalesce(tool_name, name) AS name, coalesce(error_type, outcome) AS error, count(*) AS count,
               arg_min(message, start_ns) AS first_message, arg_min(trace_id, start_ns) AS first_trace_id
        FROM failed WHERE span_id NOT IN (SELECT parent_id FROM failed WHERE parent_id IS NOT NULL)
        GROUP BY ALL ORDER BY count DESC, name LIMIT {_LISTED}""")


def summarise(run: Database, step: int | None = None, by: str | None = None) -> dict[str, Any]:
    """With `by`, the steps are split by that field, and have no times: those belong to a whole step."""
    field = None if by is None else _field_named(run, by)
    chosen = "true" if step is None else f"step = {step:d}"
    steps = training_steps(run, chosen)
    phases: dict[str, float] = {}
    by_key = {step_key(row): row for row in steps}
    for row in phase_times(run, chosen):
        phases[row["name"]] = phases.get(row["name"], 0) + row["seconds"]
        by_key.get(step_key(row), {}).setdefault("phases", {})[row["name"]] = row["seconds"]
    validation = _figures(run, chosen, validate=True, field=field)
    if step is not None and not (steps or validation or phases):
        (known,) = run.query("SELECT min(step) AS low, max(step) AS high FROM spans")
        there = "it has no steps" if known["low"] is None else f"its steps go from {known['low']} to {known['high']}"
        raise RunError(f"run {run.run_id} has no step {step}; {there}")
    return {
        "run_id": run.run_id,
        "by": field,
        "steps": _figures(run, chosen, validate=False, field=field) if field else steps,
        "validation": validation,
        "zero_variance_groups": run.query(f"""
            SELECT {STEP_KEY}, sample_index, group_id, size, reward_mean AS reward FROM ({groups("_current")})
            WHERE flat AND NOT validate AND {chosen} ORDER BY step DESC, sample_index LIMIT {_LISTED}"""),
        "failures": _failures(run, chosen),
        "phases": dict(sorted(phases.items(), key=lambda item: -item[1])),
        "verdicts": verdicts(run, chosen, steps),
    }
