"""The rollouts that belong together: a group, a prompt across training, and a step."""

from otel_rollout._journal.sql import literal
from otel_rollout._viewer.index import Index, NotFound
from otel_rollout._viewer.queries.rows import rows_numbered
from otel_rollout.analysis._database import Row

_MOST_OF_A_PROMPT = 4000
_MOST_CALLS, _MOST_CALLS_IN_A_STEP = 200, 100_000


def _rollout(index: Index, trace_id: str) -> Row:
    for row in index.query(f"SELECT grp, prompt_key, series FROM rollouts WHERE trace_id = {literal(trace_id)}"):
        return row
    raise NotFound(f"Run {index.run_dir.run_id} has no rollout {trace_id}. One that has just begun takes a moment.")


def _latest(index: Index, condition: str, labels: str) -> Row:
    found = index.query(f"""
        SELECT row, count(*) OVER () AS total FROM rollouts WHERE {condition}
        ORDER BY row DESC LIMIT {_MOST_OF_A_PROMPT}""")
    rows = rows_numbered(index, sorted(row["row"] for row in found), labels)
    return {"rows": rows, "total": found[0]["total"] if found else 0}


def group_of(index: Index, trace_id: str, labels: str = "labels") -> Row:
    return _latest(index, f"grp = {_rollout(index, trace_id)['grp']}", labels)


def prompt_of(index: Index, trace_id: str, labels: str = "labels") -> Row:
    own = _rollout(index, trace_id)
    chosen = f"prompt_key = {own['prompt_key']} AND series = {literal(own['series'])} AND NOT superseded"
    return _latest(index, chosen, labels)


def step_timeline(index: Index, series: str, step: int | None) -> Row:
    """Times are in seconds from the step's beginning. Of a rollout's many calls, the failed and longest are kept."""
    in_step = "step IS NULL" if step is None else f"step = {step:d}"
    chosen = f"series = {literal(series)} AND {in_step}"
    current = f"rollouts WHERE {chosen} AND NOT superseded"
    (whole,) = index.query(f"""
        SELECT min(start_ns) AS origin, count(*) AS spans
        FROM (SELECT start_ns FROM {current} UNION ALL SELECT start_ns FROM phases WHERE {chosen})""")
    if not whole["spans"]:
        missing = "rollouts without a step" if step is None else f"step {step}"
        raise NotFound(f"Run {index.run_dir.run_id} has no {missing}. The overview lists its steps.")
    origin, most = whole["origin"] or 0, min(max(_MOST_CALLS_IN_A_STEP // whole["spans"], 3), _MOST_CALLS)
    times = f"round((start_ns - {origin}) / 1e9, 6) AS start, round((end_ns - {origin}) / 1e9, 6) AS end"
    rollouts = index.query(f"""
        WITH own AS MATERIALIZED (
            SELECT hash(trace_id) AS trace, row, trace_id, sample_index::VARCHAR AS sample, rollout_n, validate, reward,
                   outcome, failed_spans, batch_timed, {times} FROM {current}),
        drawn AS (
            SELECT trace, list((kind, name, start, "end", outcome) ORDER BY start) AS calls, max(total) AS call_count
            FROM (SELECT trace, kind, name, outcome, {times}, count(*) OVER (PARTITION BY trace) AS total
                  FROM calls WHERE {in_step} AND trace IN (SELECT trace FROM own)
                  QUALIFY row_number() OVER (
                      PARTITION BY trace ORDER BY outcome = 'ok', end_ns - start_ns DESC) <= {most})
            GROUP BY trace)
        SELECT own.* EXCLUDE (trace, row), coalesce(calls, []) AS calls, coalesce(call_count, 0) AS call_count
        FROM own LEFT JOIN drawn USING (trace) ORDER BY row""")
    return {
        "series": series,
        "step": step,
        "origin_s": origin / 1e9 if origin else None,
        "as_of_s": index.about["opened_ns"] / 1e9,
        "phases": index.query(f"SELECT name, kind, outcome, {times} FROM phases WHERE {chosen} ORDER BY start_ns"),
        "rollouts": rollouts,
    }
