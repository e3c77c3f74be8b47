"""`otel-rollout export`"""

import contextlib
import functools
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from otel_rollout._guard import warn_once
from otel_rollout._identity import new_launch
from otel_rollout._journal.layout import HEARTBEAT_STALE_S, HostDir, RunDir, RunError
from otel_rollout._journal.raw import RawReader, close_open_spans
from otel_rollout._journal.reading import SpanCounter
from otel_rollout._settings import VARIABLES, parse_names, read_settings, variable
from otel_rollout._shipper.backend import Unavailable, describe
from otel_rollout._shipper.destinations import (
    NOT_SHIPPED,
    Destination,
    address_variables,
    problem_with,
    registered_destinations,
)
from otel_rollout._shipper.lane import Lane
from otel_rollout.analysis import Run
from otel_rollout.cli._options import json_option, reads_run
from otel_rollout.cli._output import line, print_json

_ATTEMPTS = 4
_OPEN_SPANS = {
    "closed": "were closed as interrupted",
    "unknown": "are open on a silent host. If it died, add --close-open to send them",
    "open": f"are open in processes that are alive, or were {HEARTBEAT_STALE_S} s ago, and stay open",
}


def _destinations(run_dir: RunDir, names: tuple[str, ...]) -> list[Destination]:
    """Where the variables point; for an exporter with none set, where the run itself was sending."""
    settings = read_settings()
    recorded = {each.name: each for host in run_dir.hosts() for each in registered_destinations(host)}
    chosen = []
    for name in names or recorded or settings.exporters:
        destination = Destination.from_environment(name, new_launch(settings), settings.export_ratio)
        earlier = recorded.get(name)
        if earlier and (earlier.key == destination.key or not any(map(variable, address_variables(name)))):
            destination = replace(earlier, ratio=destination.ratio) if variable(VARIABLES["export_ratio"]) else earlier
        if name not in NOT_SHIPPED:
            chosen.append(destination)
    return chosen


def _close_open(run_dir: RunDir, close: bool) -> None:
    counts: Counter[str] = Counter()
    for host in run_dir.hosts():
        for segment in host.raw_segments():
            outcome = host.open_outcome(segment)
            with contextlib.suppress(FileNotFoundError), RawReader(segment.path) as reader:
                if close and outcome == "unknown":
                    counts["closed"] += close_open_spans(segment.path, host.writer_file(segment.writer), seal=False)
                else:
                    counts[outcome] += len(reader.open)
    for outcome, count in (+counts).items():
        click.echo(f"{count} spans {_OPEN_SPANS[outcome]}.", err=True)


def _span_counts(host: HostDir) -> dict[str, int]:
    with contextlib.closing(SpanCounter(host)) as counter:
        return counter.count()


def _persist(attempt: Callable[[], bool], progress: Callable[[], float]) -> None:
    failures = 0
    while True:
        before = progress()
        try:
            if attempt():
                return
            time.sleep(0.2)
        except Exception as error:
            failures = 1 if progress() > before else failures + 1
            if failures >= _ATTEMPTS:
                raise
            time.sleep(max(0.25 * 2**failures, error.retry_after_s if isinstance(error, Unavailable) else 0))


def _send(run_dir: RunDir, destination: Destination, selected: set[str] | None, bars: Progress) -> dict[str, Any]:
    result: dict[str, Any] = {"exporter": destination.name, "destination": str(destination), "error": None}
    result |= {"sent": 0, "rejected": 0, "backlog": 0}
    bar = bars.add_task(destination.name, total=None)
    lanes = []
    for host in run_dir.hosts():
        lane = Lane(host, destination, lambda text: warn_once(text, text), lambda count: bars.advance(bar, count))
        counts = _span_counts(host)
        lanes.append((lane, counts, lane.ledger.totals(counts)))
    bars.update(bar, total=None if selected else sum(before["backlog"] for _, _, before in lanes))

    def done() -> float:
        return next(task.completed for task in bars.tasks if task.id == bar)

    try:
        # Twice, since a failure on one host makes spans on another owed.
        for lane, _, _ in lanes * (2 if destination.ratio < 1 else 1):
            _persist(lane.drain if selected is None else functools.partial(lane.send_traces, selected), done)
    except Exception as error:
        result["error"] = describe(error)
    for lane, counts, before in lanes:
        after = lane.ledger.totals(counts)
        result["sent"] += after["sent"] - before["sent"]
        result["rejected"] += after["rejected"] - before["rejected"]
        result["backlog"] += after["backlog"] if selected is None else 0
        lane.close()
    return result


@click.command()
@reads_run
@json_option
@click.option("--to", "names", multiple=True, help="mlflow, weave, otlp, ... Default: where the run was sending.")
@click.option("--where", help='Only the rollouts that match, such as "reward < 0 AND step > 100".')
@click.option("--close-open", is_flag=True, help="Close the spans that a dead host left open, as interrupted.")
def export(run_dir: RunDir, as_json: bool, names: tuple[str, ...], where: str | None, close_open: bool) -> None:
    """Send what a run has not delivered, or all of it to a new backend. Safe to repeat and to interrupt."""
    destinations = _destinations(run_dir, parse_names(",".join(names)))
    if not destinations and not close_open:
        raise RunError(f"run {run_dir.run_id} has no backend yet: name one with --to mlflow, --to weave or --to otlp")
    for destination in destinations:
        if problem := problem_with(destination.name, destination.address):
            raise RunError(problem)
    _close_open(run_dir, close_open)
    selected = None
    if where:
        with Run(run_dir, _live_payloads=False) as run:
            selected = {row["trace_id"] for row in run.sql(f"SELECT trace_id FROM rollouts WHERE ({where}\n)")}
        click.echo(f"{len(selected)} rollouts match.", err=True)
    pool = ThreadPoolExecutor()
    stderr = Console(stderr=True)
    bars = Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=stderr, disable=not stderr.is_terminal
    )
    try:
        with bars:
            results = list(pool.map(lambda destination: _send(run_dir, destination, selected, bars), destinations))
    except KeyboardInterrupt:
        click.echo("Stopped. The same command goes on from here.", err=True)
        os._exit(130)  # the cursors are saved after each request, so there is nothing to wait for
    if as_json:
        print_json(results)
    for result in () if as_json else results:
        rest = [
            f"{result[name]} {word}" for name, word in (("rejected", "rejected"), ("backlog", "left")) if result[name]
        ]
        line(", ".join([f"{result['destination']}: {result['sent']} spans sent", *rest]))
        if result["error"]:
            line(f"  {result['error']}", "red")
    sys.exit(any(result["error"] or result["rejected"] for result in results))
