"""What the figures mean, in plain words."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from otel_rollout._journal.sql import in_traces
from otel_rollout._journal.table import INPUT
from otel_rollout.analysis._database import Database, Row
from otel_rollout.analysis._finding import EXAMPLES, IS_BROKEN, NOTE, WASTES, Finding, counted, shortened
from otel_rollout.analysis._views import FAILED, SET_NAME, prompt_of, same

_STEPS_NAMED = 5
_STRAGGLERS_NAMED = 4
_MIN_WAIT_S = 0.1
_MIN_WAIT_SHARE = 0.25
_STEP = "experiment_name, trial, step, attempt"


class Wait(NamedTuple):
    trace_id: str
    seconds: float
    step: int | None


def place(row: Row) -> str:
    step = "no step" if row["step"] is None else f"step {row['step']}"
    return (
        f"{'trial ' + row['trial'] + ', ' if row['trial'] else ''}{'validation at ' * bool(row.get('validate'))}{step}"
    )


def identity(row: Row) -> str:
    known = {"sample": row["sample_index"], "rollout": row["rollout_n"]}
    return ", ".join(f"{name} {value}" for name, value in known.items() if value is not None) or "an unnumbered rollout"


def _span_name(row: Row) -> str:
    return f"tool {row['tool_name']}" if row["tool_name"] else str(row["name"])


def count_stragglers(ends: list[int], began_ns: int) -> int:
    """How many of the last rollouts the step waited for, given all ends in order.

    The widest gap in the tail decides, not the last one: two rollouts stuck on the same tool end together.
    """
    if len(ends) < 2:
        return 0
    enough = max(_MIN_WAIT_S * 1e9, _MIN_WAIT_SHARE * (ends[-1] - began_ns))
    tail = range(1, min(max(2, len(ends) // 4), len(ends) - 1) + 1)
    widest = max(tail, key=lambda count: ends[-count] - ends[-count - 1])
    tenth = len(ends) - math.ceil(0.9 * len(ends))
    return next((count for count in (widest, tenth) if count and ends[-1] - ends[-count - 1] >= enough), 0)


def _longest_own_time(spans: list[Row]) -> Row:
    covered: dict[str, float] = defaultdict(float)
    for span in spans:
        covered[span["parent_id"]] += span["duration_s"] or 0
    return max(spans, key=lambda span: (span["duration_s"] or 0) - covered[span["span_id"]])


def _waits_at_the_end(run: Database, timed: str) -> Iterator[list[Wait]]:
    # Only the steps whose last quarter is spread widely enough are brought into Python.
    for step in run.query(f"""
        WITH spread AS (
            SELECT {_STEP}, min(start_ns) AS began_ns, median(duration_s) AS usual_s, list_sort(list(end_ns)) AS ends
            FROM {timed} GROUP BY ALL
            HAVING ends[-1] - ends[greatest(1, len(ends) - greatest(2, len(ends) // 4))]
                   >= greatest({_MIN_WAIT_S * 1e9}, {_MIN_WAIT_SHARE} * (ends[-1] - began_ns)))
        SELECT spread.step, began_ns, usual_s, list_sort(list((end_ns, duration_s, trace_id))) AS rollouts
        FROM {timed} one JOIN spread ON {same(_STEP, "one", "spread")}
        GROUP BY spread.experiment_name, spread.trial, spread.step, spread.attempt, began_ns, usual_s"""):
        rollouts = step["rollouts"]
        if count := count_stragglers([end_ns for end_ns, _, _ in rollouts], step["began_ns"]):
            rest_ended_ns = rollouts[-count - 1][0]
            # One that ended last only because it started last is no straggler.
            if slow := [each for each in reversed(rollouts[-count:]) if each[1] > 1.5 * step["usual_s"]]:
                yield [Wait(trace_id, (end_ns - rest_ended_ns) / 1e9, step["step"]) for end_ns, _, trace_id in slow]


def _waits_in_the_middle(run: Database, timed: str) -> Iterator[Wait]:
    """A loop that runs its rollouts or groups one after another waits for a slow one before it begins the next."""
    for row in run.query(f"""
        WITH slowest AS (
            SELECT {_STEP}, max((duration_s, trace_id, start_ns, end_ns)) AS it, min(start_ns) AS began_ns,
                   max(end_ns) AS ended_ns
            FROM {timed} GROUP BY ALL HAVING it[1] >= 3 * median(duration_s) AND it[4] < ended_ns)
        SELECT it[2] AS trace_id, slowest.step, max(end_ns) FILTER (start_ns < it[4] AND one.trace_id <> it[2]) AS rest,
               (it[4] - greatest(it[3], rest)) / 1e9 AS alone_s
        FROM {timed} one JOIN slowest ON {same(_STEP, "one", "slowest")} GROUP BY it, slowest.step, began_ns, ended_ns
        HAVING alone_s >= greatest({_MIN_WAIT_S}, {_MIN_WAIT_SHARE} * (ended_ns - began_ns) / 1e9)"""):
        yield Wait(row["trace_id"], row["alone_s"], row["step"])


def _stragglers(run: Database, chosen: str) -> Iterator[Finding]:
    timed = f"(FROM _current WHERE NOT validate AND NOT batch_timed AND end_ns IS NOT NULL AND {chosen})"
    waits = list(_waits_at_the_end(run, timed))
    named = {wait.trace_id for late in waits for wait in late}
    waits += [[wait] for wait in _waits_in_the_middle(run, timed) if wait.trace_id not in named]
    waits.sort(key=lambda late: -late[0].seconds)
    yield from _describe_waits(run, waits[:_STEPS_NAMED])
    if len(waits) > _STEPS_NAMED:
        rest = [late[0].trace_id for late in waits[_STEPS_NAMED:]]
        text = f"{counted(len(rest), 'more step')} waited for stragglers; `summary --step N` names them"
        yield Finding("straggler", text, WASTES, None, len(rest), rest[:EXAMPLES])


def _describe_waits(run: Database, waits: list[list[Wait]]) -> Iterator[Finding]:
    spans = defaultdict(list)
    named = {wait.trace_id for late in waits for wait in late[:_STRAGGLERS_NAMED]}
    columns = "trace_id, span_id, parent_id, name, tool_name, duration_s, trial, step, sample_index, rollout_n"
    # Naming the steps lets DuckDB skip most files.
    steps = {late[0].step for late in waits}
    in_steps = "true" if None in steps else f"step IN ({', '.join(map(str, steps))})"
    for span in run.query(f"SELECT {columns} FROM _all WHERE {in_steps} AND {in_traces(named)}") if named else ():
        spans[span["trace_id"]].append(span)
    for late in waits:
        for trace_id, wait_s, _ in late[:_STRAGGLERS_NAMED]:
            cause = _longest_own_time(spans[trace_id])
            took = f"{_span_name(cause)} took {cause['duration_s']:.1f} s"
            text = f"{place(cause)} waited {wait_s:.1f} s for {identity(cause)}: {took}"
            yield Finding("straggler", text, WASTES, cause["step"], 1, [trace_id], cause=_span_name(cause))
        if len(late) > _STRAGGLERS_NAMED:
            rest = [wait.trace_id for wait in late[_STRAGGLERS_NAMED:]]
            text = f"{place(cause)} also waited for {len(rest)} more rollouts"
            yield Finding("straggler", text, WASTES, cause["step"], len(rest), rest[:EXAMPLES])


def _lowest_reward(run: Database, chosen: str) -> Iterator[Finding]:
    scored = f"FROM _current WHERE NOT validate AND isfinite(reward) AND {chosen}"
    for worst in run.query(f"""
        SELECT *, (SELECT count(*) {scored} AND reward = (SELECT min(reward) {scored})) AS tied {scored}
        AND reward < (SELECT max(reward) {scored}) ORDER BY reward, failed_spans DESC, step DESC LIMIT 1"""):
        verdict = f"the lowest reward, {worst['reward']:g}, went to {place(worst)}, {identity(worst)}"
        if worst["tied"] > 1:
            verdict += f" and to {worst['tied'] - 1} more"
        failed = f"FROM _rare WHERE {in_traces({worst['trace_id']})} AND {FAILED} ORDER BY end_ns LIMIT 1"
        for cause in run.query(f"SELECT name, tool_name, message {failed}") if worst["failed_spans"] else ():
            verdict += f": {_span_name(cause)} failed with {shortened(cause['message'])}"
        yield Finding("lowest_reward", verdict, NOTE, worst["step"], worst["tied"], [worst["trace_id"]])


_STATES = {
    "drift": (
        "drift_position IS NOT NULL",
        "had retokenisation drift (a turn did not begin with the last one's tokens)",
        IS_BROKEN,
    ),
    "truncated": ("hit_length_limit", "hit the length limit", IS_BROKEN),
    "stale_weights": ("staleness > 0", "used stale weights", NOTE),
    "invalid_reward": (
        "NOT isfinite(reward)",
        "had a reward of NaN or infinity, which is left out of the means",
        IS_BROKEN,
    ),
    "no_reward": ("reward IS NULL AND end_ns IS NOT NULL", "had no reward, and so no part in the means", NOTE),
    "interrupted": ("outcome = 'interrupted'", "got interrupted by the end of a process", IS_BROKEN),
    "open": ("end_ns IS NULL", "had not ended; `otel-rollout status` says where they are", NOTE),
}


def _states(run: Database, chosen: str) -> Iterator[Finding]:
    for check, (condition, meaning, rank) in _STATES.items():
        rows = run.query(f"""
            SELECT count(*) OVER () AS count, sum(validate::INT) OVER () AS in_validation, trace_id, trial, step,
                   validate, sample_index, rollout_n, drift_position, staleness
            FROM _current WHERE {condition} AND {chosen} ORDER BY start_ns, step LIMIT {EXAMPLES}""")
        for row in rows[:1]:
            detail = f", at token {row['drift_position']}" if check == "drift" else ""
            detail += f", {row['staleness']} behind" if check == "stale_weights" else ""
            count = f"{row['count']} rollout{'s' if row['count'] > 1 else ''}"
            count += f" ({row['in_validation']} in validation)" if row["in_validation"] and row["count"] > 1 else ""
            text = f"{count} {meaning}; the first is {place(row)}, {identity(row)}{detail}"
            yield Finding(check, text, rank, row["step"], row["count"], [each["trace_id"] for each in rows])


def _superseded(run: Database, chosen: str) -> Iterator[Finding]:
    if steps := [row["step"] for row in run.query(f"SELECT DISTINCT step FROM _redone WHERE {chosen} ORDER BY step")]:
        which = f"step {steps[0]} was" if len(steps) == 1 else f"{len(steps)} steps from {steps[0]} to {steps[-1]} were"
        text = f"{which} done again after a restart; the earlier attempt is superseded, and only the latest counts here"
        yield Finding("superseded", text, NOTE, steps[0], len(steps))
    if count := run.query(
        f"SELECT count(*) AS n FROM _rare SEMI JOIN _retried USING (trace_id) WHERE kind = 'rollout' AND {chosen}"
    )[0]["n"]:
        text = f"{count} failed rollout{'s were' if count > 1 else ' was'} retried, and only the last try counts here"
        yield Finding("superseded", text, NOTE, None, count)


def _mixed_groups(run: Database, chosen: str) -> Iterator[Finding]:
    group = f"experiment_name, trial, step, validate, group_id, attempt, {SET_NAME}"
    advice = "If these are different prompts, give each its own sample_index or group_id"
    numbered = run.query(f"""
        SELECT trial, step, validate, any_value(sample_index) AS sample_index, count(*) OVER () AS count,
               [min(trace_id), max(trace_id)] AS ids FROM _current
        WHERE {chosen} GROUP BY {group} HAVING count(rollout_n) > count(DISTINCT rollout_n) ORDER BY step LIMIT 1""")
    for row in numbered:
        text = (
            f"{row['count']} group{'s have' if row['count'] > 1 else ' has'} the same rollout_n more than once, from a "
            f"retry or from two prompts under one index; the first is {place(row)}, sample {row['sample_index']}. "
            f"{advice}"
        )
        yield Finding("mixed_group", text, IS_BROKEN, row["step"], row["count"], row["ids"])
    # Reading every prompt would be slow, and data sets that share their indices do so in most steps.
    (ends,) = run.query(f"SELECT min(step) AS first, max(step) AS last FROM _current WHERE NOT validate AND {chosen}")
    in_steps = "step IS NULL" if ends["first"] is None else f"step IN ({ends['first']}, {ends['last']})"
    for row in (
        ()
        if numbered
        else run.query(f"""
        SELECT trial, step, validate, any_value(sample_index) AS sample_index, [min(trace_id), max(trace_id)] AS ids
        FROM _all WHERE kind = 'rollout' AND {in_steps}
        GROUP BY {group} HAVING count(DISTINCT {prompt_of(INPUT, 100_000)}) > 1 ORDER BY step LIMIT 1""")
    ):
        where = f"{place(row)}, sample {row['sample_index']}"
        text = f"the group of {where} mixes rollouts with different first user messages. {advice}"
        yield Finding("mixed_group", text, IS_BROKEN, row["step"], 1, row["ids"])


def _flat_groups(run: Database, chosen: str, steps: list[Row]) -> Iterator[Finding]:
    if flat := sum(step["zero_variance_groups"] for step in steps):
        last = max((step["step"] for step in steps if step["zero_variance_groups"] and step["step"]), default=None)
        rows = run.query(f"""
            SELECT min(trace_id) AS id FROM _current WHERE NOT validate AND isfinite(reward) AND {chosen}
            AND {"true" if last is None else f"step = {last:d}"} GROUP BY {_STEP}, group_id
            HAVING count(*) > 1 AND min(reward) = max(reward) ORDER BY id LIMIT {EXAMPLES}""")
        groups = sum(step["groups"] for step in steps)
        text = f"{flat} of {groups} groups gave all their rollouts the same reward, and so taught nothing"
        rank = IS_BROKEN if flat >= groups / 2 else WASTES
        yield Finding("flat_groups", text, rank, None, flat, [row["id"] for row in rows], flat / groups)


def _gaps(run: Database, chosen: str) -> Iterator[Finding]:
    if run.query(f"SELECT 1 FROM _current WHERE batch_timed AND {chosen} LIMIT 1"):
        yield Finding(
            "batched", "generation was batched: a rollout's time is its batch's, so no straggler can be named"
        )
    if dropped := sum(host.dropped_spans() for host in run.run_dir.hosts()):
        text = f"{dropped} spans were dropped because the disk could not be written; these figures lack them"
        yield Finding("lost_spans", text, IS_BROKEN, None, dropped)
    if damaged := run.damage.count():
        names = ", ".join(path.name for path in list(run.damage.records)[:5])
        text = f"{damaged} records are damaged on disk, in {names}; these figures lack them"
        yield Finding("lost_spans", text, IS_BROKEN, None, damaged)


def verdicts(run: Database, chosen: str, steps: list[Row]) -> list[Finding]:
    found = [*_stragglers(run, chosen), *_lowest_reward(run, chosen), *_states(run, chosen), *_superseded(run, chosen)]
    return [*found, *_mixed_groups(run, chosen), *_flat_groups(run, chosen, steps), *_gaps(run, chosen)]
