"""`otel-rollout report`"""

from collections.abc import Sequence
from pathlib import Path

import click

from otel_rollout._journal.layout import RunDir
from otel_rollout._viewer.json_text import to_json
from otel_rollout._viewer.page import report_page
from otel_rollout._viewer.report import report_data
from otel_rollout.analysis._database import Database
from otel_rollout.cli._options import json_option, reads_run
from otel_rollout.cli._output import line, print_json


def write_report(run: Database, output: Path | None = None, steps: Sequence[int] = ()) -> tuple[Path, list[str]]:
    """Returns the file, and the steps that have transcripts in it."""
    data = report_data(run, steps)
    output = (output or run.run_dir.path / "report.html").absolute()
    output.write_bytes(report_page(to_json(data)).encode())
    has_several = len(data["choices"]["series"]) > 1
    detailed = sorted(data["detailed_steps"], key=lambda each: (each[0], each[1] is None, each[1]))
    return output, [
        f"{series} " * has_several + ("no step" if step is None else str(step)) for series, step in detailed
    ]


@click.command()
@reads_run
@json_option
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Default: report.html in the run."
)
@click.option("--step", "steps", type=int, multiple=True, help="Give detail to this step. May be repeated.")
def report(run_dir: RunDir, as_json: bool, output: Path | None, steps: tuple[int, ...]) -> None:
    """Write one HTML file, under 20 MB, that opens offline."""
    with Database(run_dir) as run:
        path, detailed = write_report(run, output, steps)
    if as_json:
        print_json({"path": path, "bytes": path.stat().st_size, "detailed_steps": detailed})
    else:
        line(f"Report: {path} (transcripts of steps {', '.join(detailed)})")
