"""How long the commands take on a compacted run of a million spans, and on a tenth of it."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import report, scratch
from otel_rollout._journal.layout import find_run


def timed_command(directory, *arguments):
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "otel_rollout", *arguments, "--dir", directory], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss / 1000


def time_questions(large):
    small = scratch()
    run = find_run(large, None)
    shutil.copytree(run.path, small / run.run_id)
    for segment in (segments := find_run(small, None).host().segments())[len(segments) // 10 :]:
        segment.path.unlink()
    for command in ("summary", "status", "show --worst"):
        (few_s, _), (many_s, many_mb) = (
            min(timed_command(each, *command.split()) for _ in range(3)) for each in (small, large)
        )
        value = f"{many_s:.2f} s and {many_mb:.0f} MB at 1M spans, {few_s:.2f} s at 100k"
        report(f"`{command}`", value, "under 2 s and 1 GB; at most 10 times")
    seconds, _ = timed_command(large, "report")
    report(
        "`report` at 1M spans",
        f"{seconds:.0f} s, {(run.path / 'report.html').stat().st_size / 1e6:.1f} MB",
        "under 20 MB",
    )


if __name__ == "__main__":
    time_questions(Path(sys.argv[1]))
