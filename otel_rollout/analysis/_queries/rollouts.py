"""Finding rollouts."""

import ast
import contextlib

import orjson

from otel_rollout._index.trace import Trace
from otel_rollout._journal.layout import RunDir, RunError
from otel_rollout._journal.sql import literal
from otel_rollout._ship.progress import all_progress
from otel_rollout.analysis._database import Database

# Tells apart the prompts that share a sample_index.
WHICH_PROMPT = "concat_ws(': ', fields ->> 'data_source', left(prompt, 30))"
_ORDERS = {
    "worst": "reward IS NOT NULL ORDER BY isfinite(reward), reward, failed_spans DESC",
    "best": "isfinite(reward) ORDER BY reward DESC, failed_spans",
    # One that is still running may be the slowest of all.
    "slowest": """NOT batch_timed AND start_ns IS NOT NULL
        ORDER BY coalesce(duration_s, (epoch_us(now()) * 1000 - start_ns) / 1e9) DESC""",
}
PICKS = tuple(_ORDERS)


def rollout_filter(**wanted: object) -> str:
    """SQL that picks the rollouts with these values; None matches any."""
    given = {
        column: ", ".join(map(literal, _spellings(value))) for column, value in wanted.items() if value is not None
    }
    return " AND ".join(f"{column}::VARCHAR IN ({values})" for column, values in given.items()) or "true"


def _spellings(value: object) -> list[str]:
    """As typed, and as it is stored if it is a tuple, a boolean or the like in Python's spelling."""
    typed = str(value)
    spellings = [typed, typed.strip()]
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if isinstance(parsed := ast.literal_eval(typed.strip()), tuple | list | dict | bool):
            spellings.append(orjson.dumps(parsed).decode())
    return spellings


def find_rollout(run: Database, pick: str | None, **wanted: object) -> str:
    """The trace id of the one rollout with these values, or of the one that `pick` chooses among them."""
    chosen = rollout_filter(**wanted)
    order = f"{_ORDERS[pick]}, start_ns LIMIT 1" if pick else "true ORDER BY start_ns LIMIT 9"
    rows = run.query(f"SELECT trace_id, rollout_n, {WHICH_PROMPT} AS which FROM _current WHERE {chosen} AND {order}")
    if not rows:
        needs = {"slowest": " with a time of its own", None: ""}.get(pick, " with a reward")
        raise RunError(f"run {run.run_id} has no such rollout{needs}; `otel-rollout summary` lists the steps")
    if len(rows) > 1:
        if len({row["rollout_n"] for row in rows}) == 1 and len({row["which"] for row in rows}) > 1:
            some = ", ".join(f"{row['trace_id'][:12]} ({row['which']})" for row in rows[:8])
            raise RunError(f"rollouts of several prompts fit, so give an id: {some}")
        some = ", ".join(f"{row['trace_id'][:12]} (rollout {row['rollout_n']})" for row in rows[:8])
        raise RunError(
            f"several rollouts match: add --sample, --rollout, --worst, --best or --slowest, or give an id: {some}"
        )
    return str(rows[0]["trace_id"])


def rollouts_where(run: Database, condition: str) -> str:
    """SQL from FROM on, for a user's condition on the rollouts view. It may name a reward part like a column."""
    taken = {name for name, *_ in run.tuples("DESCRIBE FROM rollouts")}
    named = {}
    for (name,) in run.tuples("SELECT DISTINCT unnest(map_keys(parts)) FROM _rollouts ORDER BY 1"):
        if name.lower() in condition.lower() and name.lower() not in taken:
            taken.add(name.lower())
            named['"' + name.replace('"', '""') + '"'] = name
    if not named:
        return f"FROM rollouts WHERE ({condition}\n)"
    columns = ", ".join(
        f"max(given.value) FILTER (given.name = {literal(name)}) AS {quoted}" for quoted, name in named.items()
    )
    parts = f"(SELECT trace_id, {columns} FROM reward_parts given GROUP BY trace_id) parts"
    return f"FROM rollouts LEFT JOIN {parts} USING (trace_id) WHERE ({condition}\n)"


def query_for_matching(run: Database, condition: str) -> str:
    return f"SELECT trace_id {rollouts_where(run, condition)}"


def matching_trace_ids(run: Database, condition: str) -> set[str]:
    """`condition` is a user's SQL on the rollouts view."""
    return {row["trace_id"] for row in run.user_query(query_for_matching(run, condition))}


def backend_links(run_dir: RunDir, trace: Trace) -> dict[str, str]:
    """Where a person can see the trace, by backend."""
    return {
        "jaeger" if progress.destination.name == "otlp" else progress.destination.name: link.replace(
            "{trace_id}", trace.trace_id
        ).replace("{span_id}", trace.root.span_id)
        for host in run_dir.hosts()
        for progress in all_progress(host)
        if (link := progress.state().get("link"))
    }
