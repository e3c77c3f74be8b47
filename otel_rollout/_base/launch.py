"""Which run this process belongs to, where it is kept, and how both reach child processes."""

import hashlib
import json
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from otel_rollout._base.backends import BACKEND_VARIABLE_PREFIXES, BACKENDS
from otel_rollout._base.directories import DEFAULT_DIRECTORY, usable_default
from otel_rollout._base.interruptions import ignoring
from otel_rollout._base.log import warn_once_per_job
from otel_rollout._base.schedulers import scheduled_run, shared_by_ranks
from otel_rollout._base.settings import VARIABLES, Settings, parse_run_id, variable
from otel_rollout._base.system_text import to_system

LAUNCHER_VARIABLE = "_OTEL_ROLLOUT_LAUNCHER"
LAUNCH_ID_VARIABLE = "_OTEL_ROLLOUT_LAUNCH"

# A launch id is three runs of hex digits: the job, the command within it, and where a process sends its spans.
JOB_DIGITS, COMMAND_DIGITS = 8, 14
# The variables that can change where a shipper sends, as whom, or what it keeps.
_SHIPPER_VARIABLES = re.compile(
    rf"({'|'.join(BACKEND_VARIABLE_PREFIXES)}).*|OTEL_ROLLOUT_(MIN_FREE_DISK|ALERT.*)|HOME|NETRC"
    r"|.*(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS|PROXY|CA_BUNDLE)",
    re.IGNORECASE,
)

_claiming = threading.RLock()
_replaced: dict[str, str | None] = {}


def host_name() -> str:
    return re.sub(r"[^\w.-]", "_", socket.gethostname())


class RunRef(NamedTuple):
    """Where a rollout was recorded. A ref from the first release has only the run's id."""

    run_id: str = ""
    directory: str = ""
    launch_id: str = ""


@dataclass(frozen=True)
class Launch:
    """What the launching process decided for the whole run."""

    run_id: str
    directory: str
    # Relative paths mean the launcher's working directory, whatever a worker's is.
    cwd: str
    host: str
    pid: int
    # Values for the backends' address variables that the user has not set.
    default_addresses: dict[str, str]
    # Tells this job from an earlier one with the same run id.
    job: str = field(default_factory=lambda: os.urandom(4).hex())
    # The id's first two runs of digits. Under `otel-rollout run` each command of a script gets its own.
    id: str = ""
    # `otel-rollout run` made up the run id, and no command of its script has taken a run yet.
    may_be_sweep: bool = False

    @property
    def job_prefix(self) -> str:
        """How the ids of all this job's launches begin."""
        return digest(self.job, JOB_DIGITS)

    @property
    def is_ours(self) -> bool:
        return self.pid == os.getpid() and self.host == host_name()

    def variables(self) -> dict[str, str]:
        # The id has its own variable, because `otel-rollout run` leaves it to each command.
        details = {name: value for name, value in asdict(self).items() if name != "id"}
        return {
            VARIABLES["run_id"]: self.run_id,
            VARIABLES["directory"]: self.directory,
            LAUNCHER_VARIABLE: json.dumps(details),
            **({LAUNCH_ID_VARIABLE: self.id} if self.id else {}),
        }


def digest(value: object, digits: int) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:digits]


def _working_directory() -> Path | None:
    with ignoring(FileNotFoundError):
        return Path.cwd()
    return None


def environment_id() -> str:
    """Equal for processes that may share a shipper, because it would act the same for each of them."""
    variables = sorted(item for item in os.environ.items() if _SHIPPER_VARIABLES.fullmatch(item[0]))
    return digest((variables, sys.prefix, str(_working_directory())), 10)


def inherited_launch(settings: Settings) -> Launch | None:
    """Another version may have written the variable, so each detail that is missing or odd gets its default."""
    if not (text := variable(LAUNCHER_VARIABLE)):
        return None
    given: dict[str, Any] = {}
    with ignoring(ValueError, TypeError, KeyError):
        given = {**json.loads(text)}
        parse_run_id(given["run_id"])
        if settings.run_id not in (None, given["run_id"]):
            return None
        defaults: dict[str, Any] = asdict(_default_launch(settings, given["run_id"], text)) | {"pid": 0}
        known = {name: given[name] for name in defaults if type(given.get(name)) is type(defaults[name])}
        return Launch(**{**defaults, **known, "id": ""})
    warn_once_per_job(f"{LAUNCHER_VARIABLE} is from another version of otel-rollout and is ignored")
    return None


def _home_of_runs() -> tuple[Path, str | None]:
    """The working directory, or else the home directory and why."""
    cwd = _working_directory()
    if cwd and "runtime_resources" not in cwd.parts:
        return cwd, None
    cause = "Ray evicts this working directory" if cwd else "the working directory was deleted"
    return Path(os.path.expanduser("~")).absolute(), cause


def _default_launch(settings: Settings, run_id: str, job: str) -> Launch:
    cwd, _ = _home_of_runs()
    directory = os.path.normpath(cwd / (settings.directory or DEFAULT_DIRECTORY))
    return Launch(run_id, directory, str(cwd), host_name(), os.getpid(), {}, job)


def _with_usable_directory(launch: Launch, settings: Settings) -> Launch:
    if settings.directory or Path(launch.directory) != Path(launch.cwd, DEFAULT_DIRECTORY):
        return launch
    return replace(launch, directory=str(usable_default(Path(launch.directory))))


def new_launch(settings: Settings, default_addresses: Mapping[str, str] | None = None, quietly: bool = False) -> Launch:
    """A launch that begins in this process. One made `quietly` will record nothing, so its disk is not tried."""
    launch = _default_launch(settings, settings.run_id or _new_run_id(), _shared_or_random(settings, JOB_DIGITS))
    launch = replace(launch, default_addresses=dict(default_addresses or {}))
    if quietly:
        return launch
    if (cause := _home_of_runs()[1]) and not os.path.isabs(settings.directory or ""):
        warn_once_per_job(f"{cause}, so runs are kept under {launch.cwd}; set OTEL_ROLLOUT_DIR")
    return _with_usable_directory(launch, settings)


def _new_run_id() -> str:
    beginning, job = scheduled_run() or (time.strftime("%Y%m%d-%H%M%S"), os.urandom(8).hex())
    return beginning if job is None else f"{beginning}-{digest(job, 6)}"


def _shared_or_random(settings: Settings, digits: int) -> str:
    """The ranks of torchrun or srun have no traced parent, so each works out the same value by itself."""
    if ranks := shared_by_ranks():
        return digest((ranks, environment_id(), settings.project_name), digits)
    return os.urandom(digits // 2).hex()


def _command_id(launch: Launch, settings: Settings) -> str:
    command = variable(LAUNCH_ID_VARIABLE)[:COMMAND_DIGITS]
    if not re.fullmatch(f"{launch.job_prefix}[0-9a-f]{{{COMMAND_DIGITS - JOB_DIGITS}}}", command):
        command = launch.job_prefix + _shared_or_random(settings, COMMAND_DIGITS - JOB_DIGITS)
    return command


def destination_id(settings: Settings) -> str:
    """How a launch id ends. A process with other exporters, addresses or credentials must not share its parent's."""
    names = {name for name in os.environ if name.startswith(("OTEL_EXPORTER_", "MLFLOW_TRACKING_", "DATABRICKS_"))}
    for info in BACKENDS.values():
        names |= {*info.address_variables, *info.credential_variables} - set(info.set_by_client())
    exporters = sorted(set(settings.exporters) - {"none", "console"})
    addresses = sorted((name, variable(name)) for name in names if variable(name))
    return digest((exporters, settings.export_ratio, addresses), 8)


def claim_launch(
    settings: Settings, run_id_in_sweep: Callable[[Launch], str], default_addresses: Mapping[str, str] | None = None
) -> Launch:
    """Settle which run this is, and hand it down to the processes that this one will start.

    It also runs just before a fork, while other libraries hold their locks, so it must stay this small.
    """
    with _claiming:
        launch = inherited_launch(settings) or new_launch(settings, default_addresses)
        if launch.host != host_name():
            launch = _with_usable_directory(launch, settings)
        # A host's own OTEL_ROLLOUT_DIR beats the launcher's.
        directory = str(Path(launch.cwd, settings.directory or launch.directory))
        launch = replace(launch, directory=directory, id=_command_id(launch, settings))
        if launch.may_be_sweep:
            launch = replace(launch, run_id=run_id_in_sweep(launch), may_be_sweep=False)
        export_env(launch.variables())
        return launch


def export_env(variables: Mapping[str, str], lasting: bool = False) -> None:
    """Set variables for child processes: until the run ends, or if `lasting` for good."""
    for name, text in variables.items():
        value = to_system(text)
        if lasting:
            _replaced.pop(name, None)
        elif os.environ.get(name) != value:
            _replaced.setdefault(name, os.environ.get(name))
        os.environ[name] = value


def restore_env() -> None:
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
