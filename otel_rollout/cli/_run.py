"""`otel-rollout run`"""

import contextlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import click

from otel_rollout._base.directories import directory_problem
from otel_rollout._base.guard import guarded
from otel_rollout._base.launch import export_env, inherited_launch, new_launch
from otel_rollout._base.log import printable
from otel_rollout._base.settings import VARIABLES, as_variable, parse_names, parse_run_id, read_settings, sdk_disabled
from otel_rollout._boot import CLIENTS
from otel_rollout._child import run_child
from otel_rollout._hooks.seen import SEEN_VARIABLE, read_seen
from otel_rollout._journal.layout import HostDir, RunDir
from otel_rollout._journal.sweeps import runs_of_script
from otel_rollout._ship.destinations import problem_with
from otel_rollout._ship.spawn import ShipperStarter
from otel_rollout._ship.wait import Delivery
from otel_rollout.cli._options import parsed_by


def exporter_names(context: object, option: object, values: Sequence[str]) -> tuple[str, ...]:
    names = parse_names(",".join(values))
    for name in names:
        if problem := problem_with(name):
            raise click.BadParameter(problem)
    return names


def _why_no_spans(seen: dict[str, str], directory: Path) -> Iterator[str]:
    if problem := directory_problem(directory):
        yield f"otel-rollout: nothing was recorded, because {directory} {problem}; choose another with --dir"
        return
    yield "otel-rollout: the command made no spans; `otel-rollout doctor` shows what would be traced"
    if sdk_disabled():
        yield "- OTEL_SDK_DISABLED switches everything off"
    elif not seen:
        yield "- it imported no framework that we know, or its Python does not have otel-rollout installed"
    for name, trouble in seen.items():
        inside = name in (*CLIENTS, "vllm")
        idle = "it is traced only inside a rollout" if inside else "none of the parts that we trace was called"
        yield f"- {name} was imported, but {trouble or idle}"


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--exporter", "exporters", multiple=True, callback=exporter_names, help="otlp, mlflow, weave, ...")
@click.option("--dir", "directory", type=click.Path(file_okay=False, path_type=Path), help="Where runs are kept.")
@click.option("--run", "run_id", type=parsed_by(parse_run_id), metavar="ID", help="The run's id. Default: a new one.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(exporters: tuple[str, ...], directory: Path | None, run_id: str | None, command: tuple[str, ...]) -> None:
    """Run COMMAND with tracing on, passing on signals and its exit status."""
    given = {"exporters": exporters, "directory": directory, "run_id": run_id}
    export_env({VARIABLES[name]: as_variable(value) for name, value in given.items() if value})
    settings = read_settings()
    launch = inherited_launch(settings) or replace(new_launch(settings), may_be_sweep=not settings.run_id)
    export_env(launch.variables())
    with tempfile.NamedTemporaryFile(prefix="otel_rollout_seen_") as notes:
        os.environ[SEEN_VARIABLE] = notes.name
        status = run_child(command)
        seen = read_seen(notes)
    runs = runs_of_script(launch)
    with contextlib.suppress(KeyboardInterrupt), guarded:
        for each in runs[-1].host().launches(launch.job_prefix):
            if 0 <= status <= 128:  # a shell adds 128 to a signal
                each.note_end(f"exit status {status}" if status else None)
            else:
                each.note_kill()
        deadline = time.monotonic() + settings.exit_timeout_s
        for host in filter(HostDir.writer_names, map(RunDir.host, runs)):
            Delivery(host, launch.job_prefix, ShipperStarter(host, None)).wait_at_exit(deadline)
        if not any(host.writer_names() for host in runs[0].hosts()):
            click.echo("\n".join(map(printable, _why_no_spans(seen, runs[0].path.parent))), err=True)
    if status < 0:  # die of the same signal, so that a shell or a scheduler sees what it would have seen
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)
