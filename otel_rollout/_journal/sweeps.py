"""Gives each training of a script under one `otel-rollout run` a run of its own, unless the user named the run.

Processes that live at the same time are one training. One that begins after all those have ended is the next.
"""

import itertools
import os

from otel_rollout._base.launch import Launch
from otel_rollout._base.settings import variable
from otel_rollout._journal.layout import RunDir


def _numbered(launch: Launch, number: int) -> RunDir:
    return RunDir.named(launch.directory, launch.run_id if number == 1 else f"{launch.run_id}-{number}")


def runs_of_script(launch: Launch) -> list[RunDir]:
    """Oldest first. The first is there even if nothing was recorded."""
    later = (_numbered(launch, number) for number in itertools.count(2)) if launch.may_be_sweep else ()
    return [_numbered(launch, 1), *itertools.takewhile(lambda run: os.access(run.manifest, os.F_OK), later)]


def run_id_for_command(launch: Launch) -> str:
    runs = runs_of_script(launch)
    hosts = [host for host in runs[-1].hosts() if host.writer_names()]
    is_restart = variable("TORCHELASTIC_RESTART_COUNT") not in ("", "0")
    # Another rank of this very command may have been quick.
    if not hosts or is_restart or any(host.has_live_writer() or host.launches(launch.id) for host in hosts):
        return runs[-1].run_id
    for ended in runs[-1].host().launches(launch.job_prefix):
        ended.note_end()
    return _numbered(launch, len(runs) + 1).run_id
