"""The tasks that open a whole run, as the commands do."""

import json
import time
from pathlib import Path
from typing import Any

from otel_rollout._journal.layout import RunDir, RunError
from otel_rollout._journal.sql import file_list
from otel_rollout._viewer.index import connect
from otel_rollout._viewer.indexing import write_index
from otel_rollout._viewer.jobs import Task
from otel_rollout.analysis._database import Database, Row
from otel_rollout.analysis._datasets import Dataset
from otel_rollout.analysis._finding import counted
from otel_rollout.analysis._findings.collect import learning_findings
from otel_rollout.analysis._queries.comparison import compare_runs

INDEX_FILE, DATASET_FILE = "index.duckdb", "dataset.jsonl"
_MEGABYTES = 600
_MOST_PROMPTS = 2000


def open_database(
    task: Task, connection: Any, path: Path, schema: str = "run", live_payloads: bool = False
) -> Database:
    (run_dir := RunDir(path)).check_format()
    run = Database(run_dir, live_payloads=live_payloads, shared=(connection, schema))
    run.transcripts.on_progress = task.progress
    return run


def index_run(task: Task, path: Path) -> Row:
    opened_ns = time.time_ns()
    with open_database(task, connect(task.folder, _MEGABYTES), path) as run:
        return write_index(run, task.folder / INDEX_FILE, opened_ns)


def read_transcripts(task: Task, path: Path) -> None:
    """Fills the run's cache, from which the next index takes the findings and flags of a large run."""
    with open_database(task, connect(task.folder, _MEGABYTES), path) as run:
        learning_findings(run)


def compare(task: Task, first: Path, second: Path, options: dict[str, Any]) -> Row:
    connection = connect(task.folder, _MEGABYTES)
    with open_database(task, connection, first, "a") as a, open_database(task, connection, second, "b") as b:
        found = compare_runs(a, b, **options, moved=_MOST_PROMPTS)
    for pair in found["moved_most"]:
        pair["sample_index"] = None if pair["sample_index"] is None else str(pair["sample_index"])
    for split in found["splits"]:
        split["value"] = split["value"] if isinstance(split["value"], str | None) else json.dumps(split["value"])
    return found


def write_dataset(task: Task, path: Path, chosen: Path, form: str, also: list[str]) -> Row:
    """`chosen` has the trace ids. `also` names `validate` or `superseded` if the user asked for such rollouts."""
    where = " AND ".join(["trace_id IN (FROM main._chosen)", *(f"{name} IS NOT NULL" for name in also)])
    connection, written = connect(task.folder, _MEGABYTES), 0
    connection.execute(f"CREATE TABLE _chosen AS FROM read_parquet({file_list([chosen])})")
    with open_database(task, connection, path) as run, (task.folder / DATASET_FILE).open("w", encoding="utf-8") as file:
        dataset = Dataset(run, where)
        for example in dataset.sft() if form == "sft" else dataset.preference():
            written += bool(file.write(json.dumps(example, ensure_ascii=False) + "\n"))
    reasons = [f"{counted(count, unit)} {reason}" for (unit, reason), count in dataset.left_out.most_common()]
    if not written:
        raise RunError(f"Nothing was written: {'; '.join(reasons) or 'no rollout matches'}.")
    return {"examples": written, "rollouts": dataset.chosen, "left_out": reasons}
