"""The overview: findings, each step's figures, and logged metrics."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from otel_rollout._alerts.history import stored_alerts
from otel_rollout._journal.layout import RunDir
from otel_rollout._journal.sql import any_text, literal
from otel_rollout._viewer import shapes
from otel_rollout._viewer.open_run import SERIES, rollout_count, series_name, shaped
from otel_rollout._viewer.queries.choices import FIELD_TEXTS, field_counts
from otel_rollout._viewer.queries.findings import shown_findings
from otel_rollout._viewer.queries.step_times import step_times
from otel_rollout.analysis._database import Database, NotFound, Row
from otel_rollout.analysis._finding import Finding
from otel_rollout.analysis._queries.summary import figures

_MOST_VALUES = 8


def _steps(run: Database, **options: Any) -> list[Row]:
    """Training's, and then validation's."""
    return [
        row | {"series": series_name(row["experiment_name"], row["trial"]), "validate": each, "set": row.get("name")}
        for each in (False, True)
        for row in figures(run, each, **options)
    ]


def overview(run: Database, find: Callable[[], Sequence[Finding]]) -> shapes.Overview:
    """The steps are queried while `find` works."""
    with ThreadPoolExecutor(1) as pool:
        steps, times = pool.submit(_steps, run), pool.submit(step_times, run)
        findings = shown_findings(run, find())
    return {
        "version": str(run.opened_ns),
        "as_of_s": run.opened_ns / 1e9,
        "rollouts": rollout_count(run),
        "findings": findings,
        "steps": [shaped(shapes.StepFigures, row) for row in steps.result()],
        "times": times.result(),
    }


def split_steps(run: Database, field: str) -> shapes.Split:
    """The steps' rewards for each of the field's commonest values. Its other values are taken together."""
    commonest = run.query(f"""
        SELECT value, count(*) OVER () AS total FROM {field_counts(run)} WHERE name = {literal(field)}
        ORDER BY count DESC, value LIMIT {_MOST_VALUES}""")
    if not commonest:
        raise NotFound(f"No rollout of this run has the field {field}.")
    values, given = sorted(row["value"] for row in commonest), f"({FIELD_TEXTS})[{literal(field)}]"
    # Each value's place among them, -1 for the others, and null where a rollout lacks the field.
    found = f"nullif(list_position([{', '.join(map(any_text, values))}], {given}), 0)"
    place = f"if({given} IS NULL, NULL, coalesce({found}, 0) - 1)"
    steps = [shaped(shapes.SplitStep, row, value=row["fields"][field]) for row in _steps(run, field=field, split=place)]
    return {"values": values, "other_values": commonest[0]["total"] - len(values), "steps": steps}


def metric(run: Database, name: str) -> list[shapes.Metric]:
    """For each series. A step that logged it several times, as ranks do, has their mean."""
    rows = run.query(f"""
        WITH latest AS (
            FROM metrics WHERE name = {literal(name)} AND step IS NOT NULL
            QUALIFY attempt = max(attempt) OVER (PARTITION BY experiment_name, trial, step))
        SELECT series, list(step ORDER BY step) AS steps, list(value ORDER BY step) AS values,
               max(logged) > 1 AS is_mean
        FROM (SELECT {SERIES} AS series, step, avg(value) AS value, count(*) AS logged FROM latest GROUP BY ALL)
        GROUP BY series ORDER BY series""")
    return [shaped(shapes.Metric, row) for row in rows]


def _alerts(run_dir: RunDir) -> Iterator[shapes.Alert]:
    for each in stored_alerts(run_dir):
        series = series_name(each["experiment"], each["trial"]) or None
        yield shaped(shapes.Alert, each, series=series, step=each["at_step"], time_s=each["time_ns"] / 1e9)


def short_status(run_dir: RunDir, status: Row, most: int) -> shapes.Status:
    """What `status` tells, with only the oldest of the unfinished traces, and the run's alerts."""

    def oldest(rows: list[Row]) -> list[shapes.Unfinished]:
        samples = (None if row["sample_index"] is None else str(row["sample_index"]) for row in rows)
        return [
            shaped(shapes.Unfinished, row, sample=sample) for row, sample in zip(rows[:most], samples, strict=False)
        ]

    return {
        "alerts": list(_alerts(run_dir)),
        "open": oldest(status["open"]),
        "open_count": len(status["open"]),
        "interrupted": oldest(status["interrupted"]),
        "interrupted_count": len(status["interrupted"]),
        "exporters": [shaped(shapes.Exporter, row) for row in status["exporters"]],
        "hosts": [shaped(shapes.Host, row) for row in status["hosts"]],
    }
