"""`otel-rollout demo`"""

import importlib.util
import shlex
import shutil
import sys
import time
from pathlib import Path

import click

from otel_rollout._base.backends import MLFLOW_URI
from otel_rollout._base.settings import Settings, read_settings
from otel_rollout._demo_grpo import TOKENIZER, train
from otel_rollout._journal.layout import RunDir, RunError, find_run
from otel_rollout._messages import message_text
from otel_rollout._record import lifecycle
from otel_rollout._record.configure import configure
from otel_rollout._ship import notices
from otel_rollout._ship.watcher_process import await_last_check
from otel_rollout.analysis._queries.summary import summarise
from otel_rollout.cli._findings import print_findings
from otel_rollout.cli._output import as_text, line
from otel_rollout.cli._reading import opened
from otel_rollout.cli._report import write_report
from otel_rollout.cli._run import exporter_names
from otel_rollout.cli._summary import print_summary

# The step by whose end the policy has taken up the judge's flaw.
_HACKED_BY = 9
_LONGEST_WAIT_S = 30


def _let_the_watcher_catch_up(run: RunDir, settings: Settings) -> None:
    """A real step takes far longer than a check. These take less, and would all be over before the alert came."""
    host, deadline = run.host(), time.monotonic() + _LONGEST_WAIT_S
    for shipper in filter(None, (launch.shipper() for launch in host.launches())):
        await_last_check(shipper, settings, deadline)
        while shipper.check_request.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
    notices.relay(host)


def _program(name: str) -> str:
    """As the user can type it, also when this environment is not activated."""
    beside = Path(sys.executable).with_name(name)
    return name if not beside.exists() or shutil.which(name) == str(beside) else shlex.quote(str(beside))


@click.command()
@click.option(
    "--exporter", "exporters", multiple=True, callback=exporter_names, help="Default: the variables', else mlflow."
)
@click.option("--dir", "directory", type=click.Path(file_okay=False, path_type=Path), help="Where runs are kept.")
@click.option("--steps", type=click.IntRange(min=1), default=12, show_default=True)
def demo(exporters: tuple[str, ...], directory: Path | None, steps: int) -> None:
    """Train a tiny tool-using policy with GRPO under a flawed judge, and trace it. It needs no torch or download."""
    settings = read_settings()
    if not (exporters or settings.exporters):
        exporters = ("mlflow",) if importlib.util.find_spec("mlflow") else ("none",)
        if exporters == ("none",):
            line("MLflow is not installed, so this run stays local. `pip install mlflow` adds it.")
    configure(
        settings.project_name or "otel_rollout_demo",
        settings.experiment_name or "demo",
        exporters=exporters or None,
        tokenizer=TOKENIZER,
        directory=directory,
    )
    if (session := lifecycle.session()) is None:
        raise RunError("OTEL_SDK_DISABLED is true, so nothing would be traced: unset it")
    launch, destinations = session.plan.claim(), session.plan.destinations()
    for step, reward in enumerate(train(steps), 1):
        line(f"step {step}: mean reward {reward:.2f}", "dim")
        if step == _HACKED_BY < steps:
            _let_the_watcher_catch_up(find_run(Path(launch.directory), launch.run_id), settings)
    lifecycle.shutdown()

    with opened(find_run(Path(launch.directory), launch.run_id)) as run:
        summary = summarise(run)
        learned = next((each for each in summary["findings"] if each["check"] == "onset"), None)
        print_summary(summary | {"findings": [each for each in summary["findings"] if each is not learned]}, 2)
        pair = [run.trace(trace_id) for trace_id in learned["pair"]] if learned else []
        path = write_report(run).path
    line(f"\nReport: {path}")
    where = f" --dir {shlex.quote(launch.directory)}" if directory else ""
    line(f"The worst rollout: {_program('otel-rollout')} show --worst{where}")
    for uri in (destination.address[MLFLOW_URI] for destination in destinations if destination.name == "mlflow"):
        command = f"{_program('mlflow')} server --backend-store-uri {shlex.quote(uri)}, then http://localhost:5000"
        line(f"Open the traces: {uri if uri.startswith('http') else command}")
    if learned:
        line("\nWhat the policy really learned", "bold")
        print_findings([learned])
        for which, trace in zip(("With it", "Its sibling without it"), pair, strict=False):
            asked, *_, answer = map(message_text, trace.transcript)
            line(f"  {which}, reward {as_text(trace.reward)} ({trace.trace_id[:12]}): {asked} {answer}")
    line(f"\nRead it all in your browser: {_program('otel-rollout')} view{where}", "bold")
