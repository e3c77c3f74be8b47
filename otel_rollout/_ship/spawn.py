"""Starts the shipper for a launch unless one is running, and says why if that fails."""

import os
import signal
import sys
import time
from collections import deque

from otel_rollout._base.interruptions import ignoring, reraise_interruption
from otel_rollout._base.launch import environment_id
from otel_rollout._base.log import warn_once
from otel_rollout._journal.files import FileLock, make_folder
from otel_rollout._journal.layout import HostDir, LaunchDir, ShipperDir
from otel_rollout._payload.secrets import redact

MAX_LOG_BYTES = 5 << 20
_RETRY_S = 5
# It leaves the job's session by itself, because conda's Python has no posix_spawn(setsid=True). Then it closes whatever
# the parent left open, and takes the working directory off sys.path: a user's `mlflow.py` there is not ours to import.
_PROGRAM = (
    "import os, sys; os.setsid(); lock = int(sys.argv[3]); os.closerange(3, lock); "
    # Conda's Python tries each number in turn, which takes half a second for a million.
    "fds = os.listdir('/dev/fd') if os.path.isdir('/dev/fd') else [1 << 20]; "
    "os.closerange(lock + 1, max(map(int, fds)) + 1); "
    "sys.path[:] = filter(None, sys.path); from otel_rollout._ship.main import main; main()"
)


class ShipperStarter:
    """Starts shippers with this process's credentials, as they were when it was made."""

    def __init__(self, host: HostDir, own_launch_id: str | None) -> None:
        self.shipper = ShipperDir(host, environment_id())
        self._host = host
        self._own_launch_id = own_launch_id
        paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        self._environment = {
            **os.environ,
            "OTEL_SDK_DISABLED": "true",
            "PYTHONPATH": os.pathsep.join(path for path in paths if not path.endswith("auto_instrumentation")),
        }
        self._started_at: deque[float] = deque(maxlen=5)
        self._failed_starts = 0
        self._awaits_start = False
        self._retry_at = 0.0

    def keep_running(self, launch: LaunchDir) -> bool:
        """False if the launch has no shipper and cannot get one now. It raises nothing of its own."""
        try:
            return self._keep_running(launch)
        except Exception as error:
            reraise_interruption(error)
            self._fail(f"cannot start the shipper: {type(error).__name__}: {error}")
            return False

    def _keep_running(self, launch: LaunchDir) -> bool:
        assigned = launch.shipper()
        if assigned and assigned.is_running():
            return True
        if assigned is None or assigned.id != self.shipper.id:
            if launch.id != self._own_launch_id:  # its credentials are not ours
                return False
            launch.assign_to(self.shipper)
        make_folder(self.shipper.path)
        # The lock is taken here and handed over, so exactly one ever starts.
        lock = FileLock(self.shipper.lock)
        if not lock.acquire():
            return True
        try:
            self._judge_last_start()
            if time.monotonic() < self._retry_at:
                return False
            self.shipper.started.unlink(missing_ok=True)
            self._spawn(lock)
            self._awaits_start = True
            self._started_at.append(time.monotonic())
            return True
        finally:
            lock.release()

    def _judge_last_start(self) -> None:
        if not self._awaits_start:
            return
        self._awaits_start = False
        log = self._host.shipper_log
        self._failed_starts = 0 if os.access(self.shipper.started, os.F_OK) else self._failed_starts + 1
        if self._failed_starts >= 2:
            last_line = log.read_bytes()[-2000:].decode(errors="replace").strip().rpartition("\n")[2]
            self._fail(f"the shipper dies as it starts ({last_line or 'it printed nothing'}); see {log}")
        elif len(self._started_at) == self._started_at.maxlen and time.monotonic() - self._started_at[0] < 30:
            self._fail(f"the shipper keeps stopping; see {log}")

    def _fail(self, cause: str) -> None:
        self._retry_at = time.monotonic() + _RETRY_S
        warn_once("shipper", f"{redact(cause)}. The spans are kept, and `otel-rollout export` can send them")

    def _spawn(self, lock: FileLock) -> None:
        assert lock.fd is not None
        handed_fd = 8 if lock.fd == 9 else 9
        log = self._host.shipper_log
        is_full = os.access(log, os.F_OK) and log.stat().st_size > MAX_LOG_BYTES
        log_flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if is_full else 0)
        command = [sys.executable, "-c", _PROGRAM, str(self._host.run.path), self.shipper.id, str(handed_fd)]
        # The shell exits at once, so the shipper is nobody's child: Ray kills a worker's children with it.
        # Not `subprocess`, which waits on a pipe that a fork in another thread would keep open.
        shell = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", '"$@" &', "sh", *command],
            self._environment,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, lock.fd, handed_fd),
                *((os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)),
                (os.POSIX_SPAWN_OPEN, 2, str(log), log_flags, 0o666),
            ],
            setpgroup=0,
            setsigmask=(),
            setsigdef=(signal.SIGTERM, signal.SIGCHLD),
        )
        with ignoring(ChildProcessError):  # the program reaps its children itself
            os.waitpid(shell, 0)
