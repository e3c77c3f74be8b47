"""What `summary` says of every run beside its tables. None of it is a fault, so none of it is a finding."""

from collections.abc import Iterator

from otel_rollout._index.rows import FAILED
from otel_rollout._journal.sql import in_traces, literal
from otel_rollout.analysis._database import Database, Row
from otel_rollout.analysis._finding import shortened
from otel_rollout.analysis._findings.places import prefix_of, rollout_name, step_name


def _span_name(row: Row) -> str:
    return f"tool {row['tool_name']}" if row["tool_name"] else str(row["name"])


def _lowest_reward(run: Database, chosen: str, steps: list[Row]) -> Iterator[str]:
    ends = {step[end] for step in steps if step["scored"] for end in ("reward_min", "reward_max")}
    if len(ends) < 2:
        return
    for worst in run.query(f"""
        SELECT trace_id, experiment_name, trial, step, sample_index, rollout_n, reward, failed_spans,
               count(*) OVER () AS tied
        FROM _current WHERE NOT validate AND {chosen} AND reward = {literal(repr(min(ends)))}::DOUBLE
        ORDER BY failed_spans DESC, step DESC, place LIMIT 1"""):
        verdict = f"{prefix_of(run, worst)}the lowest reward, {worst['reward']:g}, "
        verdict += f"went to {step_name(worst)}, {rollout_name(worst)}"
        if worst["tied"] > 1:
            verdict += f" and to {worst['tied'] - 1} more"
        failed = f"FROM _events WHERE {in_traces({worst['trace_id']})} AND {FAILED} ORDER BY end_ns LIMIT 1"
        for cause in run.query(f"SELECT name, tool_name, message {failed}") if worst["failed_spans"] else ():
            verdict += f": {_span_name(cause)} failed with {shortened(cause['message'])}"
        yield verdict


def verdicts(run: Database, chosen: str, steps: list[Row]) -> list[str]:
    """`steps` are the figures of the chosen training steps."""
    found = list(_lowest_reward(run, chosen, steps))
    if run.query(f"SELECT 1 FROM _current WHERE batch_timed AND {chosen} LIMIT 1"):
        found.append("generation was batched: a rollout's time is its batch's, so no straggler can be named")
    return found
