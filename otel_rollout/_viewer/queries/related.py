"""The rollouts that belong together: a group, a prompt across training, and a step."""

from otel_rollout._journal.sql import literal
from otel_rollout._viewer import shapes
from otel_rollout._viewer.open_run import SERIES, shaped
from otel_rollout._viewer.queries.rows import rows_of
from otel_rollout.analysis._database import Database, NotFound, Row

_MOST_OF_A_PROMPT = 4000
_MOST_CALLS, _MOST_CALLS_IN_A_STEP = 200, 100_000


def in_step(step: int | None) -> str:
    return "step IS NULL" if step is None else f"step = {step:d}"


def _rollout(run: Database, trace_id: str) -> Row:
    for row in run.query(f"SELECT grp, prompt_id, series, step FROM listed WHERE trace_id = {literal(trace_id)}"):
        return row
    raise NotFound(f"Run {run.run_id} has no rollout {trace_id}. One that has just begun takes a moment.")


def _latest(run: Database, condition: str, labels: str) -> shapes.Related:
    found = run.tuples(f"""
        SELECT trace_id, step, count(*) OVER () FROM listed WHERE {condition}
        ORDER BY series DESC, step DESC NULLS FIRST, place DESC LIMIT {_MOST_OF_A_PROMPT}""")
    rows = rows_of(run, [(trace_id, step) for trace_id, step, _ in reversed(found)], labels)
    return {"rows": rows, "total": found[0][2] if found else 0}


def group_of(run: Database, trace_id: str, labels: str = "labels") -> shapes.Related:
    own = _rollout(run, trace_id)
    return _latest(run, f"{in_step(own['step'])} AND grp = {own['grp']}", labels)


def prompt_of(run: Database, trace_id: str, labels: str = "labels") -> shapes.Related:
    own = _rollout(run, trace_id)
    chosen = f"prompt_id = {own['prompt_id']} AND series = {literal(own['series'])} AND NOT superseded"
    return _latest(run, chosen, labels)


def step_timeline(run: Database, series: str, step: int | None) -> shapes.Timeline:
    """Times are in seconds from the step's beginning. Of a rollout's many calls, the failed and longest are kept."""
    chosen = f"{SERIES} = {literal(series)} AND {in_step(step)}"
    current = f"listed WHERE {chosen} AND NOT superseded"
    phases = f"_current_events WHERE kind IN ('step', 'phase') AND group_id IS NULL AND {chosen}"
    (whole,) = run.query(f"""
        SELECT min(start_ns) AS origin, count(*) AS spans
        FROM (SELECT start_ns FROM {current} UNION ALL SELECT start_ns FROM {phases})""")
    if not whole["spans"]:
        missing = "rollouts without a step" if step is None else f"step {step}"
        raise NotFound(f"Run {run.run_id} has no {missing}. The overview lists its steps.")
    origin, most = whole["origin"] or 0, min(max(_MOST_CALLS_IN_A_STEP // whole["spans"], 3), _MOST_CALLS)
    times = f"round((start_ns - {origin}) / 1e9, 6) AS start, round((end_ns - {origin}) / 1e9, 6) AS end"
    stored = run.stored_spans([name for (name,) in run.tuples(f"SELECT DISTINCT unnest(segments) FROM {current}")])
    rollouts = run.query(f"""
        WITH own AS MATERIALIZED (
            SELECT place, trace_id, sample_key AS sample, rollout_n, validate, set_name AS "set", reward, outcome,
                   failed_spans, batch_timed, {times} FROM {current}),
        drawn AS (
            SELECT trace_id, list((kind, name, start, "end", outcome) ORDER BY start) AS calls, max(total) AS call_count
            FROM (SELECT trace_id, kind, coalesce(tool_name, name) AS name, outcome, {times},
                         count(*) OVER (PARTITION BY trace_id) AS total
                  FROM {stored} SEMI JOIN own USING (trace_id)
                  WHERE kind IN ('llm', 'tool', 'reward') AND symbolic IS NULL
                  QUALIFY row_number() OVER (
                      PARTITION BY trace_id ORDER BY outcome = 'ok', end_ns - start_ns DESC) <= {most})
            GROUP BY trace_id)
        SELECT own.* EXCLUDE (place), coalesce(calls, []) AS calls, coalesce(call_count, 0) AS call_count
        FROM own LEFT JOIN drawn USING (trace_id) ORDER BY place""")
    spans = run.query(f"""
        SELECT span_id, parent_id, name, kind, outcome, message AS error, {times} FROM {phases}
        ORDER BY start_ns, end_ns DESC NULLS FIRST""")
    depths: dict[str, int] = {}
    for span in spans:
        span["depth"] = depths[span["span_id"]] = depths.get(span["parent_id"], -1) + 1
    return {
        "series": series,
        "step": step,
        "origin_s": origin / 1e9 if origin else None,
        "as_of_s": run.opened_ns / 1e9,
        "phases": [shaped(shapes.Phase, row) for row in spans],
        "rollouts": [shaped(shapes.Lane, row) for row in rollouts],
    }
