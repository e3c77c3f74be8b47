"""Runs a condition that was typed into the page. It can read the run's views, and nothing else.

Three things hold it in: its parse tree may name only views, DuckDB is locked out of all files but the run's data, and
the server ends the process if it takes too much time or memory.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from otel_rollout._journal import sql
from otel_rollout._journal.layout import RunDir, RunError
from otel_rollout._viewer.index import connect
from otel_rollout._viewer.indexing import ADDED_COLUMNS
from otel_rollout._viewer.jobs import Limits, Task
from otel_rollout._viewer.tasks.reading import open_database
from otel_rollout.analysis._views import VIEWS

_MEGABYTES = 500
_TABLE_FUNCTIONS = ("unnest", "range", "generate_series", "json_each", "json_tree")
_REFUSAL = f"A condition can read only the views {', '.join(VIEWS)}"
# The index has these, so the run's own files need not be opened. Labels are too often newer than it.
_INDEXED = {
    "rollouts": f"SELECT * EXCLUDE ({ADDED_COLUMNS}) FROM viewer.rollouts",
    "reward_parts": "FROM viewer.reward_parts",
}


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    pending = [tree]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            pending += node.values()
        elif isinstance(node, list):
            pending += node


def views_named(connection: Any, query: str) -> set[str]:
    """The views that it reads, and "ref" if it names that column, which the index lacks."""
    try:
        tree = json.loads(connection.execute("SELECT json_serialize_sql(?::VARCHAR)", [query]).fetchone()[0])
    except RecursionError:
        raise RunError("This condition is nested too deeply.") from None
    if tree["error"] and tree["error_type"] == "parser":
        raise RunError(f"This is no SQL condition: {tree['error_message']}. An example is: reward < 0 AND turns > 2")
    if tree["error"] or len(tree["statements"]) != 1:
        raise RunError("Write one condition on the rollouts view, with no other statement.")
    nodes, names = list(_nodes(tree)), set()
    own = {each["key"].lower() for node in nodes for each in node.get("cte_map", {}).get("map", ())}
    for node in nodes:
        if node.get("type") == "TABLE_FUNCTION" and (name := node["function"]["function_name"]) not in _TABLE_FUNCTIONS:
            raise RunError(f"{_REFUSAL}, and cannot call {name}.")
        if node.get("type") == "SHOW_REF":
            raise RunError(f"{_REFUSAL}.")
        if node.get("type") == "BASE_TABLE":
            name = node["table_name"].lower()
            # DuckDB takes a name with a dot or a slash in it for a file's.
            if node.get("schema_name") or not (name in VIEWS or (name in own and name.isidentifier())):
                raise RunError(f"{_REFUSAL}, and not {node['table_name']}.")
            names |= {name} & {*VIEWS}
        names |= {"ref"} & {name.lower() for name in node.get("column_names", ()) if isinstance(name, str)}
    return names


def filter_by_sql(task: Task, run: Path, index: Path, condition: str, limits: Limits) -> None:
    query = f"SELECT trace_id FROM rollouts WHERE ({condition}\n)"
    connection = connect(task.folder, _MEGABYTES)
    connection.execute(f"ATTACH {sql.literal(index)} AS viewer (READ_ONLY)")
    names, folders = views_named(connection, query), [task.folder]
    with contextlib.ExitStack() as stack:
        if names <= _INDEXED.keys():
            for name, view in _INDEXED.items():
                connection.execute(f"CREATE VIEW {name} AS {view}")
        else:
            database = stack.enter_context(open_database(task, connection, run, live_payloads=True))
            for name in names - {"ref"}:
                database.query(f'FROM "{name}" LIMIT 0')
            connection.execute("USE run")
            folders += [RunDir(run).cache, *(host.compacted for host in RunDir(run).hosts())]
        connection.execute(f"""
            SET allowed_directories = [{", ".join(map(sql.literal, folders))}];
            SET max_temp_directory_size = '4GB'; SET autoload_known_extensions = false;
            SET enable_external_access = false; SET lock_configuration = true""")
        task.limit(limits)
        try:
            connection.execute(f"CREATE TEMP TABLE _matching AS {query}")
        except sql.DatabaseError as error:
            raise RunError(str(error).split("\n\nLINE")[0]) from None
        connection.execute(f"""
            COPY (SELECT row, true AS is_match FROM viewer.rollouts SEMI JOIN _matching USING (trace_id))
            TO {sql.literal(target := task.folder / "matching.parquet")} (FORMAT parquet)""")
    task.add_file(target)
