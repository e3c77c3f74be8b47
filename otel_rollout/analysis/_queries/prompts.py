"""Each prompt of a run, and how often it was solved."""

import json
from typing import Any, NamedTuple

from otel_rollout._journal.layout import RunError
from otel_rollout._journal.sql import in_traces
from otel_rollout.analysis._database import Database
from otel_rollout.analysis._findings.parts import outcome_among, part_names
from otel_rollout.analysis._findings.weak_rewards import scale_of
from otel_rollout.analysis._views import FIELD_ENTRIES, part_of


class Prompt(NamedTuple):
    prompt: str | None
    sample_index: int | str | None
    # Those that are the same in all its rollouts.
    fields: dict[str, Any]
    experiment_name: str | None
    trial: str | None
    rollouts: int
    steps: int
    solve_rate: float
    # In the first half of the steps that had it, and in the second half. A prompt that came once has no second.
    solve_rate_early: float
    solve_rate_late: float | None
    # Its latest rollout.
    trace_id: str


class Prompts(NamedTuple):
    # None if the whole reward decides.
    part: str | None
    # A rollout solved its prompt if it scored above this.
    threshold: float | None
    prompts: list[Prompt]


def _part_named(run: Database, typed: str) -> str:
    names = part_names(run)
    alike = [name for name in names if name == typed] or [
        name for name in names if name.lower() == typed.strip().lower()
    ]
    if not alike:
        known = f"its parts are {', '.join(names[:30])}" if names else "give rewards some with set_reward(parts=)"
        raise RunError(f"run {run.run_id} has no reward part {typed!r}; {known}")
    return alike[0]


class Scale(NamedTuple):
    """What failing and solving score in a run."""

    low: float
    high: float

    @property
    def threshold(self) -> float:
        return (self.low + self.high) / 2 if self.high > self.low else 0


def scale_in(run: Database, scored: str) -> Scale | None:
    """`scored` is SQL for rows that have a `score`."""
    ((ends,),) = run.tuples(f"SELECT quantile_disc(score, [0.005, 0.995]) FROM {scored}")
    return ends and Scale(*scale_of(*ends))


def solve_rates(run: Database, part: str | None = None) -> Prompts:
    """The training prompts, the least solved first. Without `part`, one that is named like an outcome decides."""
    part = outcome_among(part_names(run)) if part is None else _part_named(run, part)
    score = "reward" if part is None else part_of(part)
    scored = f"""(
        SELECT *, {score} AS score FROM _current WHERE NOT validate AND prompt_key IS NOT NULL AND isfinite({score}))"""
    if (scale := scale_in(run, scored)) is None:
        return Prompts(part, None, [])
    threshold = scale.threshold
    key = "experiment_name, trial, prompt_key"
    rows = run.query(f"""
        WITH visits AS (
            SELECT {key}, step, count(*) AS size, count(*) FILTER (score > {threshold!r}) AS solved,
                   min(sample_index) AS sample_index, min(trace_id) AS trace_id,
                   2 * row_number() OVER (PARTITION BY {key} ORDER BY step)
                       <= count(*) OVER (PARTITION BY {key}) + 1 AS is_early
            FROM {scored} GROUP BY {key}, step)
        SELECT {key}, min(sample_index) AS sample_index, sum(size)::BIGINT AS rollouts, count(*) AS steps,
               sum(solved) / sum(size) AS solve_rate,
               sum(solved) FILTER (is_early) / sum(size) FILTER (is_early) AS solve_rate_early,
               sum(solved) FILTER (NOT is_early) / sum(size) FILTER (NOT is_early) AS solve_rate_late,
               arg_max(trace_id, coalesce(step, 0)) AS trace_id
        FROM visits GROUP BY {key} ORDER BY solve_rate, experiment_name, trial, sample_index, prompt_key""")
    fields = dict(
        run.tuples(f"""
        SELECT prompt_key, json_group_object(name, value::JSON) FROM (
            SELECT prompt_key, entry.key AS name, min(entry.value::VARCHAR) AS value
            FROM (SELECT prompt_key, {FIELD_ENTRIES} AS entry FROM (SELECT DISTINCT prompt_key, fields FROM {scored}))
            GROUP BY ALL HAVING value = max(entry.value::VARCHAR) ORDER BY name)
        GROUP BY prompt_key""")
    )
    latest = f"(FROM _current WHERE {in_traces({row['trace_id'] for row in rows})})"
    asked = dict(run.tuples(f"SELECT trace_id, nullif(asked, '') FROM {run.texts_of(latest)}"))
    for row in rows:
        row |= {"prompt": asked.get(row["trace_id"]), "fields": json.loads(fields.get(row.pop("prompt_key"), "{}"))}
    return Prompts(part, threshold, [Prompt(**row) for row in rows])
