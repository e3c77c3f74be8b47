"""Which frameworks a command imported, so that `otel-rollout run` can say why they made no spans."""

import os
from typing import IO

from otel_rollout._base.interruptions import ignoring

SEEN_VARIABLE = "_OTEL_ROLLOUT_SEEN"


def note_seen(name: str, trouble: str = "") -> None:
    if path := os.environ.get(SEEN_VARIABLE):
        # Only `run` makes the file, so a process on another host, or one that outlives it, leaves nothing behind.
        with ignoring(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
            file.write(f"{name} {' '.join(trouble.split())}\n".encode(errors="replace"))


def read_seen(file: IO[bytes]) -> dict[str, str]:
    """Each framework, with its trouble or with ""."""
    seen: dict[str, str] = {}
    for line in file.read().decode(errors="replace").splitlines():
        name, _, trouble = line.partition(" ")
        seen[name] = seen.get(name) or trouble
    return seen
