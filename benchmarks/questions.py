"""How long the commands take on a run of ten million spans, and on one rollout of 50,000."""

import os
import subprocess
import sys
import time

from benchmarks.harness import ShipperWatch, report, result_of, scratch, start
from otel_rollout._journal import sql
from tests.support.simulated_run import Plan, simulate

SPANS = int(os.environ.get("BENCH_SPANS", 10_000_000))


def timed_command(directory, *arguments):
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "otel_rollout", *arguments, "--dir", directory], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss / 1000


def recorded(folder, *probe):
    process = start("probes", *probe, OTEL_ROLLOUT_DIR=folder)
    shipper = ShipperWatch(folder)
    result_of(process)
    shipper.join()
    return shipper.host


def large_run(folder):
    """Copies of one real segment of two steps, with ids and steps of their own. Only the roots keep their payloads."""
    segment = recorded(folder, "record", "full", 2).segments()[0]
    with sql.connect() as connection:
        connection.execute(f"CREATE TABLE model AS FROM read_parquet({sql.file_list([segment.path])})")
        connection.execute("UPDATE model SET payloads = NULL, checksum = NULL WHERE parent_id IS NOT NULL")
        for copy in range(1, -(-SPANS // segment.span_count)):
            name = f"{segment.writer}-{copy + 100:06d}"
            changes = [
                f"left(md5({ids} || {copy}), length({ids})) AS {ids}" for ids in ("trace_id", "span_id", "parent_id")
            ]
            changes += [f"{time} + {copy} * 10_000_000_000 AS {time}" for time in ("start_ns", "end_ns")]
            changes += [f"step + {2 * copy} AS step", f"group_id || '/{copy}' AS group_id", f"'{name}' AS segment"]
            target = sql.literal(segment.path.with_name(segment.path.name.replace(segment.name, name)))
            connection.execute(
                f"COPY (SELECT * REPLACE ({', '.join(changes)}) FROM model) TO {target} (COMPRESSION zstd)"
            )
    return folder


def time_commands(folder, label, commands=("summary", "status", "show --worst")):
    for command in commands:
        seconds, megabytes = min(timed_command(folder, *command.split()) for _ in range(3))
        report(f"`{command}` on {label}", f"{seconds:.1f} s, {megabytes:.0f} MB")


def findings_on_a_large_run():
    """100,000 rollouts of about 2 kB, with an onset."""
    simulate(folder := scratch(), Plan(steps=200, groups=63, sentences=18, fault="onset", start=120, ramp=20))
    for call in ("the first time", "again"):
        seconds, megabytes = timed_command(folder, "findings")
        report(f"`findings` on 100,800 rollouts of 2 kB, {call}", f"{seconds:.1f} s, {megabytes:.0f} MB")


def main():
    recorded(folder := scratch(), "wide_rollout", 50_000)
    time_commands(folder, "one rollout of 50,000 spans", ["show --worst"])
    time_commands(large_run(scratch()), f"{SPANS:,} spans")
