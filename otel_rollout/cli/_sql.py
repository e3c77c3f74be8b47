"""`otel-rollout sql`"""

import csv
import sys
from typing import Any

import click

from otel_rollout._base.log import printable
from otel_rollout._journal.layout import RunDir
from otel_rollout.analysis._database import Database
from otel_rollout.cli._options import json_option, reads_run
from otel_rollout.cli._output import as_text, line, print_json, table

_ROWS_SHOWN = 200
_CELL_SHOWN = 200


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. A leading apostrophe keeps it text."""
    if isinstance(value, dict | list):
        value = as_text(value)
    if not isinstance(value, str):
        return value
    is_formula = value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(("=", "+", "-", "@"))
    return ("'" if is_formula else "") + printable(value)


@click.command()
@click.argument("query")
@reads_run
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def sql(run_dir: RunDir, query: str, as_json: bool, as_csv: bool) -> None:
    """Run a DuckDB QUERY on the views spans, rollouts, reward_parts, groups, steps, metrics and messages."""
    if as_json and as_csv:
        raise click.UsageError("choose one of --json and --csv")
    # Under an ASCII locale, Python reads the UTF-8 of an argument as lone surrogates.
    query = query.encode(errors="surrogateescape").decode(errors="replace")
    with Database(run_dir, live_payloads=True) as run:
        rows = run.user_query(query)
        columns = list(rows[0]) if rows else run.last_columns()
    if as_json:
        print_json(rows)
    elif as_csv:
        csv.writer(sys.stdout).writerows(map(_cell, values) for values in (columns, *(row.values() for row in rows)))
    else:
        # Numbers in full: the query asked for them.
        shown = ([v if v is None else as_text(str(v), _CELL_SHOWN) for v in row.values()] for row in rows[:_ROWS_SHOWN])
        table("", columns, shown)
        cut = f", of which the first {_ROWS_SHOWN} are shown; --json and --csv print all" if rows[_ROWS_SHOWN:] else ""
        line(f"{len(rows)} row{'' if len(rows) == 1 else 's'}{cut}", "dim")
