"""Which run this process belongs to, where it is kept, and how both reach child processes."""

import hashlib
import json
import os
import re
import socket
import threading
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from otel_rollout._guard import warn_once_per_job
from otel_rollout._settings import VARIABLES, Settings, variable

LAUNCHER_VARIABLE = "_OTEL_ROLLOUT_LAUNCHER"
DEFAULT_DIRECTORY = "rollout_traces"

_claiming = threading.RLock()
_replaced: dict[str, str | None] = {}


def host_name() -> str:
    return re.sub(r"[^\w.-]", "_", socket.gethostname())


def default_directory() -> Path:
    """Where readers look."""
    return Path(variable(VARIABLES["directory"]) or DEFAULT_DIRECTORY).expanduser()


@dataclass(frozen=True)
class Launch:
    """What the launching process decided for the whole run."""

    run_id: str
    directory: str
    # Relative paths mean the launcher's working directory, whatever a worker's is.
    cwd: str
    host: str
    pid: int
    default_mlflow_uri: str
    # Tells this job from an earlier one with the same run id.
    job: str = field(default_factory=lambda: os.urandom(4).hex())

    @property
    def is_ours(self) -> bool:
        return self.pid == os.getpid() and self.host == host_name()

    def variables(self) -> dict[str, str]:
        return {
            VARIABLES["run_id"]: self.run_id,
            VARIABLES["directory"]: self.directory,
            LAUNCHER_VARIABLE: json.dumps(asdict(self)),
        }


def inherited_launch(settings: Settings) -> Launch | None:
    text = variable(LAUNCHER_VARIABLE)
    launch = Launch(**json.loads(text)) if text else None
    return launch if launch and settings.run_id in (None, launch.run_id) else None


def new_launch(settings: Settings, default_mlflow_uri: str | None = None) -> Launch:
    cwd = Path.cwd()
    if "runtime_resources" in cwd.parts:
        cwd = Path.home()
        if not os.path.isabs(settings.directory or ""):
            warn_once_per_job(f"Ray evicts this working directory, so runs are kept under {cwd}; set OTEL_ROLLOUT_DIR")
    return Launch(
        run_id=settings.run_id or _slurm_run_id() or _torchrun_run_id() or _fresh_run_id(),
        directory=os.path.normpath(cwd / (settings.directory or DEFAULT_DIRECTORY)),
        cwd=str(cwd),
        host=host_name(),
        pid=os.getpid(),
        default_mlflow_uri=default_mlflow_uri or f"sqlite:///{cwd / 'mlflow.db'}",
    )


def claim_launch(settings: Settings, default_mlflow_uri: str | None = None) -> Launch:
    """Settle which run this is, and hand it down to the processes that this one will start.

    It also runs just before a fork, while other libraries hold their locks, so it must stay this small.
    """
    with _claiming:
        launch = inherited_launch(settings) or new_launch(settings, default_mlflow_uri)
        # A host's own OTEL_ROLLOUT_DIR beats the launcher's.
        launch = replace(launch, directory=str(Path(launch.cwd, settings.directory or launch.directory)))
        hand_down(launch.variables())
        return launch


def hand_down(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        if os.environ.get(name) != value:
            _replaced.setdefault(name, os.environ.get(name))
            os.environ[name] = value


def take_back() -> None:
    """Restore the variables, so that the next run is a new one."""
    while _replaced:
        name, value = _replaced.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _after_fork() -> None:
    global _claiming
    _claiming = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def _fresh_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def _slurm_run_id() -> str | None:
    if not (job := variable("SLURM_JOB_ID")):
        return None
    return f"slurm-{job}.{variable('SLURM_STEP_ID') or 'batch'}-r{variable('SLURM_RESTART_COUNT') or 0}"


def _torchrun_run_id() -> str | None:
    if not (rendezvous := variable("TORCHELASTIC_RUN_ID")):
        return None
    parts = [rendezvous, variable("MASTER_ADDR"), variable("MASTER_PORT")]
    if variable("WORLD_SIZE") == variable("LOCAL_WORLD_SIZE"):
        # A static rendezvous is the same at every launch. On one host the agent's log folder tells launches apart.
        parts.append(str(Path(variable("TORCHELASTIC_ERROR_FILE")).parent.parent))
    digest = hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]
    return f"torchrun-{digest}-r{variable('TORCHELASTIC_RESTART_COUNT') or 0}"
