"""The checks on what went wrong around the learning: failures, odd rollouts, restarts and lost spans."""

from collections.abc import Iterator

from otel_rollout._index.rows import FAILED, SET_NAME
from otel_rollout.analysis._database import Database, Row
from otel_rollout.analysis._finding import EXAMPLES, Finding, Severity, counted, shortened
from otel_rollout.analysis._findings.places import finding_at, rollout_name, step_name
from otel_rollout.analysis._views import HAS_ENDED, STEP_KEY

_FAILURES_LISTED, _FAILURES_TOLD = 50, 5
# The share of rollouts from which failures are worth a look today.
_MANY_FAILURES = 0.02
# A surge is so many failures in the last steps, and so many times as many for each rollout as in the whole run.
_LAST_STEPS, _FEWEST_IN_SURGE, _SURGE = 3, 10, 3

# Each with its condition, what it means and how grave it is.
_STATES: dict[str, tuple[str, str, Severity]] = {
    "stale_weights": ("staleness > 0", "used stale weights", "note"),
    "invalid_reward": (
        "NOT isfinite(reward)",
        "had a reward of NaN or infinity, which is left out of the means",
        "warning",
    ),
    "no_reward": (
        f"reward IS NULL AND {HAS_ENDED} AND outcome <> 'interrupted'",
        "had no reward, and so no part in the means",
        "note",
    ),
    "interrupted": ("outcome = 'interrupted'", "got interrupted by the end of a process", "note"),
    "open": (f"NOT {HAS_ENDED}", "had not ended; `otel-rollout status` says where they are", "note"),
}
_COUNTS = f"""
    SELECT {STEP_KEY}, count(*) FILTER (redone) AS redone_rollouts, count(*) FILTER (retried) AS retried_rollouts,
           count(*) FILTER (NOT superseded) AS rollouts, count(*) FILTER (NOT (superseded OR has_text)) AS unread,
           {", ".join(f'count(*) FILTER (NOT superseded AND {each[0]}) AS "{name}"' for name, each in _STATES.items())}
    FROM these GROUP BY ALL"""


def _totals(run: Database, chosen: str) -> dict[str, int]:
    (row,) = run.query(f"SELECT sum(COLUMNS(* EXCLUDE ({STEP_KEY}))) FROM {run.by_step(_COUNTS)} WHERE {chosen}")
    return dict(
        zip(("redone", "retried", "rollouts", "unread", *_STATES), (each or 0 for each in row.values()), strict=True)
    )


def failure_kinds(run: Database, chosen: str) -> list[Row]:
    """Each failure is counted where it began, not again in every span that it passed through."""
    return run.query(f"""
        WITH failed AS MATERIALIZED (
            SELECT span_id, parent_id, trace_id, kind, name, tool_name, error_type, outcome, message, start_ns,
                   {STEP_KEY}, validate
            FROM _current_events
            WHERE {FAILED} AND NOT symbolic AND {chosen})
        SELECT kind, coalesce(tool_name, name) AS name, coalesce(error_type, outcome) AS error, count(*) AS count,
               arg_min(message, start_ns) AS first_message, arg_min(trace_id, start_ns) AS first_trace_id,
               min(step) AS first_step, count(*) FILTER (validate) AS in_validation, experiment_name, trial,
               bool_and(outcome = 'error') AS is_error
        FROM failed WHERE span_id NOT IN (SELECT parent_id FROM failed WHERE parent_id IS NOT NULL)
        GROUP BY ALL ORDER BY count DESC, name LIMIT {_FAILURES_LISTED}""")


def _kind(row: Row) -> tuple[object, ...]:
    return tuple(row[name] for name in ("kind", "name", "error", "experiment_name", "trial"))


def _surges(run: Database, chosen: str, kinds: list[Row], rollouts: int) -> dict[tuple[object, ...], str]:
    """In words, for the kinds that are common now. A long run's total would hide them."""
    last = run.tuples(f"""
        SELECT step, sum(rollouts)::BIGINT FROM {run.by_step(_COUNTS)} WHERE {chosen} AND step IS NOT NULL
        GROUP BY step ORDER BY step DESC LIMIT {_LAST_STEPS}""")
    if not 0 < _SURGE * (size := sum(count for _, count in last)) <= rollouts:
        return {}
    since, rates = last[-1][0], {_kind(row): row["count"] / rollouts for row in kinds}
    return {
        _kind(row): f", and {row['count']:,} times in the {size:,} rollouts from step {since}"
        for row in failure_kinds(run, f"{chosen} AND step >= {since}")
        if row["count"] >= max(_FEWEST_IN_SURGE, size * max(_MANY_FAILURES, _SURGE * rates.get(_kind(row), 1)))
    }


def failures(run: Database, chosen: str) -> Iterator[Finding]:
    # What the end of a process cut off is told as `died` or `interrupted`.
    kinds = [row for row in failure_kinds(run, chosen) if row["error"] != "interrupted"][:_FAILURES_TOLD]
    if not kinds:
        return
    rollouts = _totals(run, chosen)["rollouts"]
    many, surges = max(_MANY_FAILURES * rollouts, 2), _surges(run, chosen, kinds, rollouts)
    for row in kinds:
        surge = surges.get(_kind(row), "")
        what = f"{row['kind']} {row['name']}" if row["kind"] in ("tool", "phase") else row["name"]
        headline = f"{what} failed {'once' if row['count'] == 1 else format(row['count'], ',') + ' times'}"
        text = headline + (f" ({row['in_validation']} in validation)" if row["in_validation"] else "")
        text += "" if row["first_step"] is None else f", first in step {row['first_step']}"
        yield finding_at(
            run,
            row | {"step": row["first_step"]},
            "failure",
            "warning" if (surge or row["count"] >= many) and row["is_error"] else "note",
            headline,
            f"{text}{surge}: {shortened(row['first_message'] or row['error'])}",
            count=row["count"],
            trace_ids=(row["first_trace_id"],),
            cause=f"{what}: {row['error']}",
            weight=1,
        )


def rollout_states(run: Database, chosen: str) -> Iterator[Finding]:
    totals = _totals(run, chosen)
    for check, (condition, meaning, severity) in _STATES.items():
        if not totals[check]:
            continue
        for count, in_validation, rows in run.tuples(f"""
            SELECT count(*), count(*) FILTER (validate),
                   arg_min(it, (coalesce(start_ns, 0), step, trace_id), {EXAMPLES})
            FROM (SELECT {STEP_KEY}, trace_id, validate, sample_index, rollout_n, staleness, start_ns FROM _current
                  WHERE {condition} AND {chosen}) it
            GROUP BY experiment_name, trial ORDER BY experiment_name, trial"""):
            first, rollouts = rows[0], counted(count, "rollout")
            among = f" ({in_validation} in validation)" if in_validation and count > 1 else ""
            text = f"{rollouts}{among} {meaning}; the first is {step_name(first)}, {rollout_name(first)}"
            text += f", {first['staleness']} behind" if check == "stale_weights" else ""
            headline = f"{rollouts} {meaning.partition(',')[0].partition(';')[0]}"
            trace_ids = tuple(row["trace_id"] for row in rows)
            yield finding_at(run, first, check, severity, headline, text, count=count, trace_ids=trace_ids)


def superseded(run: Database, chosen: str) -> Iterator[Finding]:
    redone = f"(SELECT step FROM _redone_steps UNION SELECT step FROM {run.by_step(_COUNTS)} WHERE redone_rollouts > 0)"
    if steps := [step for (step,) in run.tuples(f"FROM {redone} WHERE {chosen} ORDER BY step")]:
        which = f"step {steps[0]} was" if len(steps) == 1 else f"{len(steps)} steps from {steps[0]} to {steps[-1]} were"
        headline = f"{which} done again after a restart"
        text = f"{headline}; the earlier attempt is superseded, and only the latest counts here"
        yield Finding("superseded", "note", headline, text, step=steps[0], count=len(steps), cause="restart")
    if count := _totals(run, chosen)["retried"]:
        headline = f"{count} failed rollout{'s were' if count > 1 else ' was'} retried"
        text = f"{headline}, and only the last try counts here"
        yield Finding("superseded", "note", headline, text, count=count, cause="retry")


def mixed_groups(run: Database, chosen: str) -> Iterator[Finding]:
    mixed = run.by_step(f"""
        SELECT {STEP_KEY}, validate, any_value(sample_index) AS sample_index, [min(trace_id), max(trace_id)] AS ids,
               count(rollout_n) > count(DISTINCT rollout_n) AS repeats_a_number
        FROM these WHERE NOT superseded GROUP BY {STEP_KEY}, validate, group_id, attempt, {SET_NAME}
        HAVING repeats_a_number OR min(asked_key) <> max(asked_key)""")
    for row in run.query(f"""
        SELECT *, count(*) OVER (PARTITION BY repeats_a_number) AS count FROM {mixed} WHERE {chosen}
        ORDER BY NOT repeats_a_number, step LIMIT 1"""):
        where = f"{step_name(row)}, sample {row['sample_index']}"
        if row["repeats_a_number"]:
            headline = (
                f"{row['count']} group{'s have' if row['count'] > 1 else ' has'} the same rollout_n more than once"
            )
            text = f"{headline}, from a retry or from two jobs in one run; the first is {where}"
        else:
            headline = "a group mixes different prompts"
            text = f"the group of {where} mixes rollouts with different first user messages"
        text += ". If these are different prompts, give each its own sample_index or group_id"
        yield finding_at(
            run, row, "mixed_group", "warning", headline, text, count=row["count"], trace_ids=tuple(row["ids"])
        )


def lost_spans(run: Database, chosen: str) -> Iterator[Finding]:
    def lost(cause: str, count: int, headline: str, detail: str) -> Finding:
        return Finding("lost_spans", "warning", headline, headline + detail, count=count, cause=cause)

    if dropped := sum(host.dropped_spans() for host in run.run_dir.hosts()):
        why = " because the disk could not be written; these figures lack them"
        yield lost("dropped", dropped, f"{dropped} spans were dropped", why)
    if damaged := run.damage.count():
        names = ", ".join(path.name for path in list(run.damage.records)[:5])
        yield lost(
            "damaged", damaged, f"{damaged} records are damaged on disk", f", in {names}; these figures lack them"
        )
    if missing := run.damage.missing:
        detail = f", such as {', '.join(path.name for path in missing[:5])}; these figures lack their spans"
        yield lost("missing", len(missing), f"the run's folder lacks {counted(len(missing), 'segment')}", detail)
    totals = _totals(run, chosen)
    if (unread := totals["unread"]) and (unread < totals["rollouts"] or run.index.bare_segments):
        headline = f"{unread:,} of {counted(totals['rollouts'], 'rollout')} have no text that can be read"
        yield Finding("unread", "note", headline, f"{headline}, so checks of text leave them out", count=unread)
