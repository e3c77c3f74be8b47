"""The tasks that open a whole run, as the commands do."""

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from otel_rollout._journal.layout import RunDir, RunError
from otel_rollout._journal.sql import OutOfMemory, file_list
from otel_rollout._viewer.index import connect
from otel_rollout._viewer.indexing import write_index
from otel_rollout._viewer.jobs import Task
from otel_rollout.analysis._database import Database, Row
from otel_rollout.analysis._datasets import Dataset
from otel_rollout.analysis._finding import counted
from otel_rollout.analysis._findings.collect import learning_findings
from otel_rollout.analysis._queries.comparison import compare_runs

Result = TypeVar("Result")

INDEX_FILE, DATASET_FILE = "index.duckdb", "dataset.jsonl"
# DuckDB spills what it can to disk. The first is enough for a million rollouts, and the others are tried if it is not.
_MEGABYTES = (700, 2000, 6000)
_MOST_PROMPTS = 2000


def open_database(
    task: Task, connection: Any, path: Path, schema: str = "run", live_payloads: bool = False
) -> Database:
    (run_dir := RunDir(path)).check_format()
    run = Database(run_dir, live_payloads=live_payloads, shared=(connection, schema))
    run.transcripts.on_progress = task.progress
    return run


def _in_little_memory(task: Task, work: Callable[[Any], Result]) -> Result:
    for megabytes in _MEGABYTES[:-1]:
        with contextlib.suppress(OutOfMemory), connect(task.folder, megabytes) as connection:
            return work(connection)
    with connect(task.folder, _MEGABYTES[-1]) as connection:
        return work(connection)


def index_run(task: Task, path: Path) -> Row:
    def index(connection: Any) -> Row:
        opened_ns = time.time_ns()
        with open_database(task, connection, path) as run:
            return write_index(run, task.folder / INDEX_FILE, opened_ns)

    return _in_little_memory(task, index)


def read_transcripts(task: Task, path: Path) -> None:
    """Fills the run's cache, from which the next index takes the findings and flags of a large run."""

    def read(connection: Any) -> None:
        with open_database(task, connection, path) as run:
            learning_findings(run)

    _in_little_memory(task, read)


def compare(task: Task, first: Path, second: Path, options: dict[str, Any]) -> Row:
    def pair_up(connection: Any) -> Row:
        with open_database(task, connection, first, "a") as a, open_database(task, connection, second, "b") as b:
            return compare_runs(a, b, **options, moved=_MOST_PROMPTS)

    found = _in_little_memory(task, pair_up)
    for pair in found["moved_most"]:
        pair["sample_index"] = None if pair["sample_index"] is None else str(pair["sample_index"])
    for split in found["splits"]:
        split["value"] = split["value"] if isinstance(split["value"], str | None) else json.dumps(split["value"])
    return found


def write_dataset(task: Task, path: Path, chosen: Path, form: str, also: list[str]) -> Row:
    """`chosen` has the trace ids. `also` names `validate` or `superseded` if the user asked for such rollouts."""
    where = " AND ".join(["trace_id IN (FROM main._chosen)", *(f"{name} IS NOT NULL" for name in also)])
    connection, written = connect(task.folder, _MEGABYTES[1]), 0
    connection.execute(f"CREATE TABLE _chosen AS FROM read_parquet({file_list([chosen])})")
    with open_database(task, connection, path) as run, (task.folder / DATASET_FILE).open("w", encoding="utf-8") as file:
        dataset = Dataset(run, where)
        for example in dataset.sft() if form == "sft" else dataset.preference():
            written += bool(file.write(json.dumps(example, ensure_ascii=False) + "\n"))
    reasons = [f"{counted(count, unit)} {reason}" for (unit, reason), count in dataset.left_out.most_common()]
    if not written:
        raise RunError(f"Nothing was written: {'; '.join(reasons) or 'no rollout matches'}.")
    return {"examples": written, "rollouts": dataset.chosen, "left_out": reasons}
