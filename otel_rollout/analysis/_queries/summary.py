"""The figures of a run, step by step."""

from typing import Any

from otel_rollout._journal.layout import RunError
from otel_rollout.analysis._database import Database, Row
from otel_rollout.analysis._queries.verdicts import verdicts
from otel_rollout.analysis._views import FAILED, SCORED

StepKey = tuple[Any, Any, Any]
STEP_KEY = "experiment_name, trial, step"
_LISTED = 50


def step_key(row: Row) -> StepKey:
    return row["experiment_name"], row["trial"], row["step"]


def _figures(run: Database, chosen: str, validate: bool) -> list[Row]:
    where = f"WHERE validate = {validate} AND {chosen}"
    rows = run.query(f"""
        SELECT {STEP_KEY}, count(*) AS rollouts, count(*) {SCORED} AS scored,
               count(*) FILTER (failed_spans > 0) AS with_failures, avg(reward) {SCORED} AS reward_mean,
               stddev_samp(reward) {SCORED} AS reward_std, min(reward) {SCORED} AS reward_min,
               max(reward) {SCORED} AS reward_max, sum(input_tokens)::BIGINT AS input_tokens,
               sum(output_tokens)::BIGINT AS output_tokens
        FROM rollouts {where} GROUP BY ALL ORDER BY {STEP_KEY}""")
    by_key: dict[StepKey, Row] = {step_key(row): row | {"reward_parts": {}} for row in rows}
    if not rows:
        return []
    for row in run.query(f"""
        SELECT {STEP_KEY}, count(*) AS groups, count(*) FILTER (flat) AS zero_variance_groups
        FROM groups {where} GROUP BY ALL"""):
        by_key[step_key(row)] |= row
    for row in run.query(f"""
        SELECT {STEP_KEY}, name, avg(value) FILTER (isfinite(value)) AS mean FROM reward_parts {where}
        GROUP BY ALL ORDER BY name"""):
        if step_key(row) in by_key:
            by_key[step_key(row)]["reward_parts"][row["name"]] = row["mean"]
    return list(by_key.values())


def training_steps(run: Database, chosen: str = "true") -> list[Row]:
    run.keep_rollouts()
    timing = {step_key(row): row for row in run.query(f"FROM steps WHERE {chosen}")}
    return [timing[step_key(row)] | row for row in _figures(run, chosen, validate=False)]


def phase_times(run: Database, chosen: str = "true") -> list[Row]:
    """`outermost` is false for a phase inside another, whose time is already counted there."""
    return run.query(f"""
        WITH phases AS MATERIALIZED (
            SELECT {STEP_KEY}, name, span_id, parent_id, duration_s FROM _rare
            WHERE kind = 'phase' AND group_id IS NULL AND {chosen})
        SELECT {STEP_KEY}, name, coalesce(parent_id NOT IN (SELECT span_id FROM phases), true) AS outermost,
               coalesce(sum(duration_s), 0) AS seconds
        FROM phases GROUP BY ALL ORDER BY {STEP_KEY}, name""")


def _failures(run: Database, chosen: str) -> list[Row]:
    """Each counted where it began, not again in every span that it passed through."""
    return run.query(f"""
        WITH failed AS MATERIALIZED (
            SELECT span_id, parent_id, trace_id, kind, name, tool_name, error_type, outcome, message, start_ns
            FROM _rare
            WHERE {FAILED} AND symbolic IS NULL AND {chosen})
        SELECT kind, coalesce(tool_name, name) AS name, coalesce(error_type, outcome) AS error, count(*) AS count,
               arg_min(message, start_ns) AS first_message, arg_min(trace_id, start_ns) AS first_trace_id
        FROM failed WHERE span_id NOT IN (SELECT parent_id FROM failed WHERE parent_id IS NOT NULL)
        GROUP BY ALL ORDER BY count DESC, name LIMIT {_LISTED}""")


def summarise(run: Database, step: int | None = None) -> dict[str, Any]:
    chosen = "true" if step is None else f"step = {step:d}"
    steps = training_steps(run, chosen)
    phases: dict[str, float] = {}
    by_key = {step_key(row): row for row in steps}
    for row in phase_times(run, chosen):
        phases[row["name"]] = phases.get(row["name"], 0) + row["seconds"]
        by_key.get(step_key(row), {}).setdefault("phases", {})[row["name"]] = row["seconds"]
    validation = _figures(run, chosen, validate=True)
    if step is not None and not (steps or validation or phases):
        (known,) = run.query("SELECT min(step) AS low, max(step) AS high FROM spans")
        there = "it has no steps" if known["low"] is None else f"its steps go from {known['low']} to {known['high']}"
        raise RunError(f"run {run.run_id} has no step {step}; {there}")
    return {
        "run_id": run.run_id,
        "steps": steps,
        "validation": validation,
        "zero_variance_groups": run.query(f"""
            SELECT {STEP_KEY}, sample_index, group_id, size, reward_mean AS reward FROM groups
            WHERE flat AND NOT validate AND {chosen} ORDER BY step DESC, sample_index LIMIT {_LISTED}"""),
        "failures": _failures(run, chosen),
        "phases": dict(sorted(phases.items(), key=lambda item: -item[1])),
        "verdicts": verdicts(run, chosen, steps),
    }
