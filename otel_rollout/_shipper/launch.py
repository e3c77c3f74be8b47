"""Starts the host's shipper unless one is running."""

import contextlib
import os
import signal
import sys

from otel_rollout._journal.files import FileLock
from otel_rollout._journal.layout import HostDir

# First it closes whatever the parent left open, and takes the working directory off sys.path: a user's `mlflow.py`
# or `random.py` there is not ours to import.
_PROGRAM = (
    "import os, sys; lock = int(sys.argv[2]); os.closerange(3, lock); os.closerange(lock + 1, 1 << 20); "
    "sys.path[:] = filter(None, sys.path); from otel_rollout._shipper.main import main; main()"
)


def ensure_shipper(host: HostDir) -> bool:
    """True if this call started one. The lock is taken here and handed over, so exactly one ever starts."""
    lock = FileLock(host.shipper_lock)
    if not lock.acquire():
        return False
    try:
        assert lock.fd is not None
        paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        environment = {
            **os.environ,
            "OTEL_SDK_DISABLED": "true",
            "PYTHONPATH": os.pathsep.join(path for path in paths if not path.endswith("auto_instrumentation")),
        }
        handed_fd = 8 if lock.fd == 9 else 9
        silenced = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1, 2)]
        # The shell exits at once, so the shipper is nobody's child: Ray kills a worker's children with it.
        # Not `subprocess`, which waits on a pipe that a fork in another thread would keep open.
        shell = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", '"$@" &', "sh", sys.executable, "-c", _PROGRAM, str(host.run.path), str(handed_fd)],
            environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, lock.fd, handed_fd), *silenced],
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGTERM, signal.SIGCHLD),
        )
        with contextlib.suppress(ChildProcessError):  # the program reaps its children itself
            os.waitpid(shell, 0)
    finally:
        lock.release()
    return True
