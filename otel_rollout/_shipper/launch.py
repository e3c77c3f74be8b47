"""Starts the host's shipper unless one is running."""

import os
import subprocess
import sys

from otel_rollout._journal.files import FileLock
from otel_rollout._journal.layout import HostDir

# The working directory leaves sys.path first: a user's `mlflow.py` or `random.py` there is not ours to import.
_PROGRAM = "import sys; sys.path[:] = filter(None, sys.path); from otel_rollout._shipper.main import main; main()"


def ensure_shipper(host: HostDir, variables: dict[str, str] | None = None) -> bool:
    """True if this call started one. The lock is taken here and handed over, so exactly one ever starts."""
    lock = FileLock(host.shipper_lock)
    if not lock.acquire():
        return False
    try:
        assert lock.fd is not None
        paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        environment = {
            **os.environ,
            **(variables or {}),
            "OTEL_SDK_DISABLED": "true",
            "PYTHONPATH": os.pathsep.join(path for path in paths if not path.endswith("auto_instrumentation")),
        }
        # The shell exits at once, so the shipper is nobody's child: Ray kills a worker's children with it.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-c", _PROGRAM, str(host.run.path), str(lock.fd)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment,
            pass_fds=[lock.fd],
            start_new_session=True,
            check=True,
        )
    finally:
        lock.release()
    return True
