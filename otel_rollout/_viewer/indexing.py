"""Writes a run's index: one DuckDB file that answers a page's questions without opening thousands of segments."""

import time
from pathlib import Path

from otel_rollout._journal.sql import literal, shortened
from otel_rollout.analysis._database import Database, Row
from otel_rollout.analysis._findings.series import make_facts
from otel_rollout.analysis._queries.summary import phase_times, step_key, summarise
from otel_rollout.analysis._views import PROMPT_CHARACTERS, SET_NAME

# Experiments and Tune trials that share a run each count their own steps.
SERIES = "concat_ws(' / ', experiment_name, trial)"
GROUP = f"experiment_name, trial, step, validate, {SET_NAME}, group_id, attempt"
# The columns that the `rollouts` view lacks.
ADDED_COLUMNS = "row, series, grp, prompt_key, flags, tools, home"
# Flags need the transcripts. More than so many are left to a task of their own, so that the first page is not late.
_MOST_UNREAD = 20_000
_MOST_NAMES = 500


def series_of(row: Row) -> str:
    return " / ".join(each for each in (row["experiment_name"], row["trial"]) if each is not None)


def _added(has_texts: bool) -> dict[str, str]:
    """Narrow tables in the order of `viewer.plain`. One query that joined them all would need the memory for all."""

    def beside(columns: str, source: str) -> str:
        return f"SELECT {columns} FROM viewer.plain LEFT JOIN ({source}) given USING (trace_id) ORDER BY plain.rowid"

    def of_texts(query: str, column: str) -> str:
        return query if has_texts else f"SELECT '' AS trace_id, NULL::{column}"

    order = f"{SERIES}, step, validate, {SET_NAME}, attempt, sample_index, group_id, rollout_n, start_ns, rowid"
    flags = "SELECT trace_id, list_sort(list(name)) AS flags FROM flags GROUP BY ALL"
    # An open rollout's prompt is in a payload, which the views lack while its segment is being written.
    asked = f"""
        SELECT trace_id, nullif({shortened("asked", PROMPT_CHARACTERS)}, '') AS asked
        FROM _texts WHERE trace_id IN (SELECT trace_id FROM viewer.unfinished)"""
    return {
        "added_row": f"SELECT (row_number() OVER (ORDER BY {order}))::INTEGER AS row FROM viewer.plain ORDER BY rowid",
        "added_flags": beside("coalesce(flags, []) AS flags", of_texts(flags, "VARCHAR[] AS flags")),
        "added_key": beside(
            "key",
            of_texts(
                "SELECT trace_id, hash(prompt_key) AS key FROM _facts WHERE prompt_key IS NOT NULL", "UBIGINT AS key"
            ),
        ),
        "added_asked": beside("asked", of_texts(asked, "VARCHAR AS asked")),
        "added_places": beside("coalesce(tools, []) AS tools, home", "SELECT trace_id, tools, home FROM _traces"),
    }


def _tables(added: dict[str, str]) -> dict[str, str]:
    return {
        "_traces": "FROM _traces",
        "places": "SELECT DISTINCT trace_id, segment FROM _stored",
        "plain": "SELECT * EXCLUDE (ref) FROM rollouts",
        "unfinished": "SELECT trace_id FROM viewer.plain WHERE prompt IS NULL AND outcome <> 'ok'",
        **added,
        "rollouts": f"""
            SELECT * EXCLUDE (key, asked) REPLACE (coalesce(prompt, asked) AS prompt), {SERIES} AS series,
                   hash({GROUP}) AS grp,
                   coalesce(key, hash(coalesce(nullif(concat_ws(' ', sample_index, prompt), ''), trace_id)))
                       AS prompt_key
            FROM viewer.plain {" ".join(f"POSITIONAL JOIN viewer.{name}" for name in added)}""",
        "fields": """
            SELECT row, entry.key AS name, entry.value AS value FROM (
                SELECT row, unnest(map_entries(fields::JSON::MAP(VARCHAR, VARCHAR))) AS entry FROM viewer.rollouts)""",
        "reward_parts": "FROM reward_parts",
        "labels": "FROM labels",
        "metrics": f"""
            SELECT {SERIES} AS series, name, step, avg(value) AS value, count(*) AS logged
            FROM (FROM metrics WHERE step IS NOT NULL
                  QUALIFY attempt = max(attempt) OVER (PARTITION BY experiment_name, trial, name, step))
            GROUP BY ALL ORDER BY name, step""",
        "phases": f"""
            SELECT {SERIES} AS series, step, name, kind, start_ns, end_ns, outcome FROM _current_rare
            WHERE kind IN ('step', 'phase') AND group_id IS NULL""",
        "calls": """
            SELECT hash(trace_id) AS trace, step, kind, coalesce(tool_name, name) AS name, start_ns, end_ns, outcome
            FROM _with_kinds WHERE kind IN ('llm', 'tool', 'reward') AND group_id IS NOT NULL AND symbolic IS NULL""",
    }


def _choices(run: Database) -> Row:
    """What the filters can offer."""

    def names(query: str) -> list[str]:
        return [name for (name,) in run.tuples(f"SELECT DISTINCT * FROM ({query}) ORDER BY 1 LIMIT {_MOST_NAMES}")]

    fields = run.query(f"""
        SELECT name, count(*) AS distinct_values,
               coalesce(list(value ORDER BY place) FILTER (place <= 50 AND length(value) <= 200), []) AS values
        FROM (SELECT name, value, row_number() OVER (PARTITION BY name ORDER BY count(*) DESC, value) AS place
              FROM viewer.fields WHERE value IS NOT NULL GROUP BY name, value)
        GROUP BY name ORDER BY name LIMIT {_MOST_NAMES}""")
    return {
        "series": names("SELECT series FROM viewer.rollouts UNION SELECT series FROM viewer.metrics"),
        "outcomes": names("SELECT outcome FROM viewer.rollouts"),
        "flags": names("SELECT unnest(flags) FROM viewer.rollouts"),
        "tools": names("SELECT unnest(tools) FROM viewer.rollouts"),
        "metrics": names("SELECT name FROM viewer.metrics"),
        "fields": fields,
    }


def _write(run: Database, path: Path) -> Row:
    summary = summarise(run)
    outermost: dict[object, dict[str, float]] = {}
    for row in phase_times(run):
        if row["outermost"]:
            outermost.setdefault(step_key(row), {})[row["name"]] = row["seconds"]
    for row in summary["steps"]:
        row["phases"] = outermost.get(step_key(row), {})
    if has_texts := run.transcripts.unread_rollouts() <= _MOST_UNREAD:
        make_facts(run)
    # Each time, because meeting a damaged file begins a new connection.
    attach = f"ATTACH IF NOT EXISTS {literal(path)} AS viewer"
    for name, query in _tables(_added(has_texts)).items():
        run.query(f"{attach}; CREATE OR REPLACE TABLE viewer.{name} AS {query}")
    choices = _choices(run)
    (counts,) = run.query("SELECT count(*) FILTER (NOT superseded) AS rollouts, count(*) AS rows FROM viewer.rollouts")
    sizes = {name: run.size_of(name) for (name,) in run.tuples("SELECT DISTINCT segment FROM viewer.places")}
    # The latest first, as the list has them, for a search to go through.
    latest = dict(run.tuples("SELECT home, max(row) FROM viewer.rollouts GROUP BY home"))
    parts = sorted(run.transcripts.parts(), key=lambda part: -latest.get(part.segment, 0))
    run.query("DROP TABLE viewer.plain; DETACH viewer")
    return {"summary": summary, "choices": choices, "has_flags": has_texts, "sizes": sizes, "parts": parts, **counts}


def write_index(run: Database, path: Path, opened_ns: int | None = None) -> Row:
    """Returns what `Index` needs beside the file. `opened_ns` is a time before the run was opened."""
    return {"opened_ns": opened_ns or time.time_ns()} | run.in_steps(lambda: _write(run, path))
