"""`otel-rollout runs`"""

from pathlib import Path

import click
from rich import filesize

from otel_rollout._journal.layout import find_run, list_runs
from otel_rollout.analysis._queries.runs import describe_run
from otel_rollout.cli._options import directory_option, json_option
from otel_rollout.cli._output import print_json, table_of


@click.command()
@directory_option
@json_option
def runs(directory: Path, as_json: bool) -> None:
    """List the runs, oldest first, with their sizes."""
    rows = [describe_run(run) for run in list_runs(directory)]
    if as_json:
        print_json(rows)
        return
    if not rows:
        rows = [describe_run(find_run(directory, None))]  # the directory is a run itself, or this says what to do
    columns = {"run": "run_id", **{name: name for name in ("project", "started", "state", "hosts", "spans", "size")}}
    table_of("", columns, [row | {"size": filesize.decimal(row["size_bytes"])} for row in rows])
