"""`otel-rollout import`"""

import itertools
import math
from pathlib import Path

import click

from otel_rollout._base.log import printable
from otel_rollout._base.settings import parse_run_id
from otel_rollout._importing.importer import import_files
from otel_rollout._journal.layout import RunError
from otel_rollout.analysis._finding import counted
from otel_rollout.cli._options import directory_option, json_option, parsed_by
from otel_rollout.cli._output import line, print_json, progress_bar

_MOST_TOLD = 100


def _numbers(text: str) -> list[float]:
    numbers = [float(each) for each in text.strip("[]() ").replace(",", " ").split()]
    if not (numbers and all(map(math.isfinite, numbers))):
        raise ValueError("give one number for each reward function, as in 1,0.5")
    return numbers


@click.command("import")
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@directory_option
@click.option(
    "--run",
    "run_id",
    metavar="ID",
    type=parsed_by(parse_run_id),
    help="The run to make or add to. Default: one named after the files.",
)
@json_option
@click.option(
    "--validation", is_flag=True, help="The dumps hold validation rollouts, as verl's validation_data_dir does."
)
@click.option("--weights", metavar="NUMBERS", type=parsed_by(_numbers), help="TRL's reward_weights, such as 1,0.5.")
def import_(
    paths: tuple[Path, ...],
    directory: Path,
    run_id: str | None,
    as_json: bool,
    validation: bool,
    weights: list[float] | None,
) -> None:
    """Make a run from verl's rollout_data_dir, TRL's completions or a Collector's OTLP JSON. Safe to repeat."""
    told = itertools.count()

    def tell(text: str) -> None:
        if (number := next(told)) <= _MOST_TOLD:
            click.echo(printable(text) if number < _MOST_TOLD else "Further problems are only counted.", err=True)

    with progress_bar("Importing") as on_progress:
        found = import_files(paths, directory, run_id, validation, weights, tell, on_progress)
    if not found["runs"]:
        raise RunError(f"nothing was imported: {counted(found['files'], 'file')} held no usable rollout or span")
    if as_json:
        print_json(found)
        return
    for run in found["runs"]:
        again = f" {counted(run['already_there'], 'span')} had been imported before." * bool(run["already_there"])
        added = f"{counted(run['rollouts'], 'rollout')} ({counted(run['spans'], 'span')})"
        line(f"Added {added} to run {run['run_id']} in {directory}.{again}")
    if weights and any(run["already_there"] for run in found["runs"]):
        line("Rollouts that had been imported before keep their rewards. For new weights, name a new run with --run.")
    if found["skipped"]:
        line(f"Skipped {counted(found['skipped'], 'broken line')}.", "red")
    line(f"Next: otel-rollout findings --run {found['runs'][-1]['run_id']}", "dim")
