"""`otel-rollout run`"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from otel_rollout._guard import guarded
from otel_rollout._identity import inherited_launch, new_launch
from otel_rollout._journal.layout import RunDir
from otel_rollout._settings import VARIABLES, as_text, parse_names, parse_run_id, read_settings
from otel_rollout._shipper.destinations import problem_with
from otel_rollout._shipper.launch import ShipperStarter
from otel_rollout._shipper.waiting import Delivery

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


def exporter_names(context: object, option: object, values: Sequence[str]) -> tuple[str, ...]:
    names = parse_names(",".join(values))
    for name in names:
        if problem := problem_with(name):
            raise click.BadParameter(problem)
    return names


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _run_child(command: Sequence[str]) -> int:
    try:
        child = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        click.echo(f"otel-rollout: cannot run {command[0]}: {error.strerror}", err=True)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)

    def pass_on(number: int, frame: object) -> None:
        # The terminal has sent Ctrl-C to the child already, and a second one would cut its clean-up short.
        if number not in _FROM_THE_KEYBOARD or not _is_in_foreground():
            child.send_signal(number)

    handlers: dict[signal.Signals, Any] = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
    status = child.wait()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return status


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--exporter", "exporters", multiple=True, callback=exporter_names, help="otlp, mlflow, weave, ...")
@click.option("--dir", "directory", type=click.Path(file_okay=False, path_type=Path), help="Where runs are kept.")
@click.option("--run", "run_id", type=parse_run_id, metavar="ID", help="The run's id. Default: a new one.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(exporters: tuple[str, ...], directory: Path | None, run_id: str | None, command: tuple[str, ...]) -> None:
    """Run COMMAND with tracing on, passing on signals and its exit status."""
    given = {"exporters": exporters, "directory": directory, "run_id": run_id}
    os.environ.update({VARIABLES[name]: as_text(value) for name, value in given.items() if value})
    settings = read_settings()
    launch = inherited_launch(settings) or new_launch(settings)
    os.environ.update(launch.variables())
    status = _run_child(command)
    host = RunDir(Path(launch.directory, launch.run_id)).host()
    with guarded:
        if host.journal.is_dir():
            deadline = time.monotonic() + settings.exit_timeout_s
            Delivery(host, launch.job_prefix, ShipperStarter(host, None)).wait_at_exit(deadline)
        elif not host.run.hosts():
            click.echo(
                "otel-rollout: the command made no spans; `otel-rollout doctor` shows what would be traced", err=True
            )
    if status < 0:  # die of the same signal, so that a shell or a scheduler sees what it would have seen
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)
