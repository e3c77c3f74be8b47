"""The figures of a run, step by step."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from otel_rollout._journal.layout import RunError
from otel_rollout._journal.sql import literal
from otel_rollout.analysis._database import Database, Row
from otel_rollout.analysis._finding import IS_BROKEN, WASTES, Finding, counted, percent, shortened
from otel_rollout.analysis._findings.collect import in_order, is_quick, kept_findings, learning_findings
from otel_rollout.analysis._findings.user_checks import Check, installed_checks, run_checks
from otel_rollout.analysis._queries.verdicts import place, verdicts
from otel_rollout.analysis._transcript_views import Reader
from otel_rollout.analysis._views import FAILED, FIELDS, SCORED, SET_NAME, busy_seconds, groups

Item = TypeVar("Item")
StepKey = tuple[Any, Any, Any]
STEP_KEY = "experiment_name, trial, step"
_LISTED = 50
_FAILURES_TOLD = 5


def step_key(row: Row) -> StepKey:
    return row["experiment_name"], row["trial"], row["step"]


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of them, the first and the last among them."""
    if len(items) <= count:
        return list(items)
    return [items[round(i * (len(items) - 1) / (count - 1))] for i in range(count)]


def _figures(run: Database, chosen: str, validate: bool, field: str | None = None) -> list[Row]:
    """A row for each step, validation set and value of `field`."""
    value, joined = "NULL", ""
    if field:
        value = f"(({FIELDS})::MAP(VARCHAR, JSON))[{literal(field)}]"
        joined = "JOIN (SELECT trace_id, attributes FROM _all WHERE kind = 'rollout') USING (trace_id)"
    source = f"""(
        SELECT _current.*, {SET_NAME} AS set_name, {value}::VARCHAR AS split FROM _current {joined}
        WHERE validate = {validate} AND {chosen})"""
    return figures_of(run, source, validate, field)


def figures_of(run: Reader, source: str, validate: bool, field: str | None) -> list[Row]:
    """`source` has the columns of `_current`, a `set_name`, and the field's value as JSON under `split`."""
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


def field_named(run: Database, typed: str) -> str:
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
            SELECT span_id, parent_id, trace_id, kind, name, tool_name, error_type, outcome, message, start_ns,
                   step, validate
            FROM _current_rare
            WHERE {FAILED} AND symbolic IS NULL AND {chosen})
        SELECT kind, coalesce(tool_name, name) AS name, coalesce(error_type, outcome) AS error, count(*) AS count,
               arg_min(message, start_ns) AS first_message, arg_min(trace_id, start_ns) AS first_trace_id,
               min(step) AS first_step, count(*) FILTER (validate) AS in_validation
        FROM failed WHERE span_id NOT IN (SELECT parent_id FROM failed WHERE parent_id IS NOT NULL)
        GROUP BY ALL ORDER BY count DESC, name LIMIT {_LISTED}""")


def _failure_findings(failures: list[Row], rollouts: int) -> Iterator[Finding]:
    for row in failures[:_FAILURES_TOLD]:
        what = f"{row['kind']} {row['name']}" if row["kind"] in ("tool", "phase") else row["name"]
        times = "once" if row["count"] == 1 else f"{row['count']:,} times"
        times += f" ({row['in_validation']} in validation)" if row["in_validation"] else ""
        first = "" if row["first_step"] is None else f", first in step {row['first_step']}"
        text = f"{what} failed {times}{first}: {shortened(row['first_message'] or row['error'])}"
        rank = IS_BROKEN if row["count"] > rollouts / 50 else WASTES
        yield Finding("failure", text, rank, row["first_step"], row["count"], [row["first_trace_id"]])


def time_outside_phases(run: Database, chosen: str = "true") -> dict[StepKey, float]:
    """For the steps that were timed and have phases."""
    busy = busy_seconds(f"FROM _current_rare WHERE kind = '{{}}' AND group_id IS NULL AND {chosen}", STEP_KEY)
    whole, inside = (
        {step_key(row): row["seconds"] for row in run.query(busy.format(kind))} for kind in ("step", "phase")
    )
    return {
        key: max(seconds - inside[key], 0) for key, seconds in whole.items() if seconds and inside.get(key) is not None
    }


def _outside_finding(steps: list[Row]) -> Iterator[Finding]:
    timed = [step for step in steps if step.get("outside_phases_s") is not None and step["duration_s"]]
    outside, whole = (sum(step[name] for step in timed) for name in ("outside_phases_s", "duration_s"))
    if outside >= max(0.25 * whole, 0.1 * len(timed), 0.5):
        most = max(timed, key=lambda step: step["outside_phases_s"])
        text = (
            f"{outside:.1f} s of the {whole:.1f} s in {counted(len(timed), 'step')} ({percent(outside, whole)}) lay "
            f"outside any phase, with the most in {place(most)}: {most['outside_phases_s']:.1f} s"
        )
        yield Finding("outside_phases", text, WASTES, most["step"], len(timed))


def _learning(run: Database, step: int | None, in_full: bool) -> tuple[list[Finding] | None, str | None]:
    """The findings that take reading the whole run, and what to tell the user if they are not up to date."""
    if in_full or (step is None and is_quick(run)):
        return learning_findings(run), None
    if step is not None:
        return None, None
    if kept := kept_findings(run):
        return kept[
            0
        ], "The run has grown since its transcripts were last read. `otel-rollout findings` reads the rest."
    return None, "This run is large, so its transcripts have not been read. `otel-rollout findings` reads them."


def all_findings(run: Database, checks: Mapping[str, Check]) -> list[Row]:
    found: list[Row] = summarise(run, checks=checks, in_full=True)["findings"]
    return found


def summarise(
    run: Database,
    step: int | None = None,
    by: str | None = None,
    checks: Mapping[str, Check] | None = None,
    in_full: bool = False,
) -> dict[str, Any]:
    """With `by`, the steps are split by that field, and have no times: those belong to a whole step.

    `checks` are run beside the installed ones. Without `in_full`, a large run's transcripts are not read.
    """
    field = None if by is None else field_named(run, by)
    chosen = "true" if step is None else f"step = {step:d}"
    steps = training_steps(run, chosen)
    phases: dict[str, float] = {}
    by_key = {step_key(row): row for row in steps}
    for row in phase_times(run, chosen):
        phases[row["name"]] = phases.get(row["name"], 0) + row["seconds"]
        by_key.get(step_key(row), {}).setdefault("phases", {})[row["name"]] = row["seconds"]
    outside = time_outside_phases(run, chosen)
    for key, row in by_key.items():
        row["outside_phases_s"] = outside.get(key)
    validation = _figures(run, chosen, validate=True, field=field)
    if step is not None and not (steps or validation or phases):
        (known,) = run.query("SELECT min(step) AS low, max(step) AS high FROM spans")
        there = "it has no steps" if known["low"] is None else f"its steps go from {known['low']} to {known['high']}"
        raise RunError(f"run {run.run_id} has no step {step}; {there}")
    failures, judged = _failures(run, chosen), verdicts(run, chosen, steps)
    learning, note = _learning(run, step, in_full)
    others = [*_failure_findings(failures, sum(row["rollouts"] for row in steps)), *_outside_finding(steps)]
    if step is None and note is None:
        others += run_checks(run.run_dir, installed_checks() | dict(checks or {}))
    return {
        "run_id": run.run_id,
        "by": field,
        "steps": _figures(run, chosen, validate=False, field=field) if field else steps,
        "validation": validation,
        "zero_variance_groups": run.query(f"""
            SELECT {STEP_KEY}, sample_index, group_id, size, reward_mean AS reward FROM ({groups("_current")})
            WHERE flat AND NOT validate AND {chosen} ORDER BY step DESC, sample_index LIMIT {_LISTED}"""),
        "failures": failures,
        "phases": dict(sorted(phases.items(), key=lambda item: -item[1])),
        "outside_phases_s": sum(outside.values()) if outside else None,
        "findings": [each.as_json() for each in in_order(learning, judged, others)],
        "findings_note": note,
        "verdicts": [each.text for each in judged],
    }
