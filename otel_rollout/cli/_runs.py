"""`otel-rollout runs`"""

from datetime import datetime
from pathlib import Path
from typing import Any

import click
from rich import filesize

from otel_rollout._journal.damage import Damage
from otel_rollout._journal.layout import RunDir, RunError, find_run, list_runs
from otel_rollout._journal.reader import SpanCounter
from otel_rollout.cli._options import directory_option, json_option
from otel_rollout.cli._output import print_json, table_of


def _describe(run: RunDir) -> dict[str, Any]:
    row = {
        "run_id": run.run_id,
        "project": run.project,
        "started": datetime.fromtimestamp(run.started_ns / 1e9).isoformat(" ", "seconds"),
        "size_bytes": run.size_bytes(),
    }
    try:
        run.check_format()
    except RunError:
        return row | {"state": "newer format"}
    spans, states = 0, set()
    for host in run.hosts():
        counter = SpanCounter(host)
        counts = counter.count()
        spans += sum(counts.get(segment.name, 0) for segment in Damage().whole_segments(host))
        states |= {host.open_outcome(segment) for segment in counter.unsealed}
    state = "running" if "open" in states else "unknown" if states else "ended"
    return row | {"state": state, "hosts": len(run.hosts()), "spans": spans}


@click.command()
@directory_option
@json_option
def runs(directory: Path, as_json: bool) -> None:
    """List the runs, oldest first, with their sizes."""
    rows = [_describe(run) for run in list_runs(directory)]
    if as_json:
        print_json(rows)
        return
    if not rows:
        rows = [_describe(find_run(directory, None))]  # the directory is a run itself, or this says what to do
    columns = {"run": "run_id", **{name: name for name in ("project", "started", "state", "hosts", "spans", "size")}}
    table_of("", columns, [row | {"size": filesize.decimal(row["size_bytes"])} for row in rows])
