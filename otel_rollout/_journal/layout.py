"""Where everything lies in a run directory. docs/design/formats.md describes the format."""

import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otel_rollout._base.interruptions import ignoring
from otel_rollout._base.launch import COMMAND_DIGITS, host_name
from otel_rollout._base.log import warn_once
from otel_rollout._base.system_text import from_system, to_system
from otel_rollout._journal.files import (
    bytes_in,
    is_locked,
    make_folder,
    names_in,
    read_json,
    write_json,
    write_json_if_first,
)

FORMAT_VERSION = 2
HEARTBEAT_STALE_S = 15
# A segment's format is in its name. Format 1 has no mark, so that the first release reads it.
_RAW_NAME = re.compile(r"(?P<name>[^.]+)(?:\.v(?P<format>[0-9]+))?\.log")
_COMPACTED_NAME = re.compile(r"(?P<name>[^.]+)\.(?P<count>[0-9]+)(?:\.v(?P<format>[0-9]+))?\.parquet")


class RunError(Exception):
    """A run is missing or cannot be read. The message says what to do."""


@dataclass(frozen=True)
class Segment:
    """One file of the journal. Each span lies whole in one segment."""

    name: str
    path: Path
    # How many spans ended in it; known once it is compacted.
    span_count: int | None = None
    format: int = 1

    @property
    def compacted(self) -> bool:
        return self.span_count is not None

    @property
    def writer(self) -> str:
        return self.name.rpartition("-")[0]

    @property
    def writer_started_ns(self) -> int:
        return writer_started_ns(self.name)

    @property
    def launch_id(self) -> str:
        return launch_id_of(self.writer)


def _segments_in(folder: Path, pattern: re.Pattern[str]) -> list[Segment]:
    segments = []
    for match in filter(None, map(pattern.fullmatch, names_in(folder))):
        count, version = match.groupdict().get("count"), int(match["format"] or 1)
        if 1 <= version <= FORMAT_VERSION:
            segments.append(Segment(match["name"], folder / match[0], count and int(count), version))  # type: ignore[arg-type]
        else:
            warn_once(
                f"format {folder}", f"{folder} has files of format {version}, which are left out: upgrade otel-rollout"
            )
    return segments


def writer_started_ns(writer: str) -> int:
    match = re.match("[0-9a-f]+", writer)
    return int(match[0], 16) * 1000 if match else 0


def launch_id_of(writer: str) -> str:
    """Empty for a writer of the first release, which kept no launches apart."""
    return writer.partition("_")[2]


class ShipperDir:
    """The files of the shipper that serves the launches with one set of credentials."""

    def __init__(self, host: "HostDir", shipper_id: str) -> None:
        self.host = host
        self.id = shipper_id
        self.path = host.path / "shippers" / shipper_id
        self.lock = self.path / "lock"
        # Written once its imports have succeeded.
        self.started = self.path / "started.json"
        # Held while its watcher runs, which deletes the request once it has checked the run.
        self.watcher_lock = self.path / "watcher.lock"
        self.check_request = self.path / "check_request"

    def is_running(self) -> bool:
        return is_locked(self.lock)

    def health_file(self, destination_key: str) -> Path:
        return self.path / f"{destination_key}.json"


class LaunchDir:
    """Where one launch's spans on this host are to go, and which shipper takes them there."""

    def __init__(self, host: "HostDir", launch_id: str) -> None:
        self.host = host
        self.id = launch_id
        self.path = host.path / "launches" / launch_id if launch_id else host.path
        self.exporters = self.path / "exporters"
        self.predecessors = self.path / "predecessors.json"
        self._shipper_file = self.path / "shipper.json"
        # Only on the launcher's host. It gains the time of the end if the launcher is not killed.
        self._launcher_file = self.path / "launcher.json"

    def note_start(self, launcher_pid: int | None) -> None:
        """The pid is for a launcher that is not this process, and may record nothing itself."""
        write_json_if_first(self._launcher_file, {"started_ns": time.time_ns(), "pid": launcher_pid})

    def note_kill(self) -> None:
        if known := self.launcher():
            write_json(self._launcher_file, known | {"pid": None})

    def has_running_launcher(self) -> bool:
        if "ended_ns" not in (known := self.launcher()) and known.get("pid"):
            with ignoring(OSError):
                return b") Z " not in Path(f"/proc/{known['pid']}/stat").read_bytes()
        return False

    def note_end(self, error: str | None = None) -> None:
        if known := self.launcher():
            write_json(self._launcher_file, known | {"ended_ns": time.time_ns(), "error": known.get("error") or error})

    def launcher(self) -> dict[str, Any]:
        return read_json(self._launcher_file)

    def shipper(self) -> ShipperDir | None:
        shipper_id = read_json(self._shipper_file).get("id")
        return ShipperDir(self.host, str(shipper_id)) if shipper_id else None

    def assign_to(self, shipper: ShipperDir) -> None:
        write_json(self._shipper_file, {"id": shipper.id})


class HostDir:
    """One host's part of a run. Hosts share no file here, so their directories can be copied together."""

    def __init__(self, run: "RunDir", name: str) -> None:
        self.run = run
        self.name = name
        self.path = run.path / "hosts" / name
        self.journal = self.path / "journal"
        self.compacted = self.path / "compacted"
        self.images = self.path / "images"
        self.index = self.path / "index"
        self.tokenizers = self.path / "tokenizers"
        self.writers = self.path / "writers"
        self.delivery = self.path / "delivery"
        self.notices = self.path / "notices"
        self.heartbeat = self.path / "heartbeat.json"
        # Held by the one shipper that writes the heartbeat, compacts and keeps the disk limit.
        self.maintenance_lock = self.path / "shipper.lock"
        self.shipper_log = self.path / "shipper.log"
        # The time of the latest annotation that was made on this host.
        self.clock = self.path / "clock"
        self.disk_usage = self.path / "usage.json"

    def create(self) -> None:
        for folder in (self.journal, self.compacted, self.writers, self.delivery, self.notices):
            make_folder(folder)

    def launches(self, prefix: str = "") -> list[LaunchDir]:
        """Those whose id begins with `prefix`. The empty id stands for all that the first release wrote."""
        return [LaunchDir(self, name) for name in ("", *names_in(self.path / "launches")) if name.startswith(prefix)]

    def raw_segments(self) -> list[Segment]:
        return _segments_in(self.journal, _RAW_NAME)

    def compacted_segments(self) -> list[Segment]:
        return _segments_in(self.compacted, _COMPACTED_NAME)

    def segments(self) -> list[Segment]:
        # Raw first: a segment that is compacted meanwhile is then seen twice, never missed.
        by_name = {segment.name: segment for segment in (*self.raw_segments(), *self.compacted_segments())}
        return [by_name[name] for name in sorted(by_name)]

    def segment(self, name: str) -> Segment:
        for segment in self.segments():
            if segment.name == name:
                return segment
        raise FileNotFoundError(f"the segment {name} is no longer in {self.path}")

    def bare_segments(self) -> set[str]:
        return {name.removesuffix(".bare") for name in names_in(self.compacted) if name.endswith(".bare")}

    def bare_mark(self, segment: Segment) -> Path:
        """It is there once the segment's inputs and outputs have been given up for space."""
        return self.compacted / f"{segment.name}.bare"

    def writer_file(self, writer: str) -> Path:
        return self.writers / f"{writer}.json"

    def writer_names(self) -> list[str]:
        return [name.removesuffix(".json") for name in names_in(self.writers) if name.endswith(".json")]

    def dropped_spans(self, launch_prefix: str = "") -> int:
        writers = [writer for writer in self.writer_names() if launch_id_of(writer).startswith(launch_prefix)]
        return sum(read_json(self.writer_file(writer)).get("dropped", 0) for writer in writers)

    def fresh_heartbeat(self) -> dict[str, Any]:
        beat = read_json(self.heartbeat)
        # On its own host a shipper's death shows at once.
        is_gone = self.name == host_name() and not is_locked(self.maintenance_lock)
        return beat if time.time() - beat.get("time", 0) < HEARTBEAT_STALE_S and not is_gone else {}

    def has_live_writer(self) -> bool:
        if self.name == host_name():
            return any(is_locked(self.writer_file(name)) for name in self.writer_names())
        return bool(self.fresh_heartbeat().get("writers"))

    def is_alive(self) -> bool:
        """Whether a job records here, or is between two processes that do."""
        launches = self.launches() if self.name == host_name() else ()
        return self.has_live_writer() or any(launch.has_running_launcher() for launch in launches)

    def open_outcome(self, segment: Segment) -> str:
        """What to call the segment's open spans. Only the host's own shipper may declare their writer dead."""
        alive = segment.writer in self.fresh_heartbeat().get("writers", ())
        return (
            "open" if alive or (self.name == host_name() and is_locked(self.writer_file(segment.writer))) else "unknown"
        )


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run_id = from_system(path.name)
        self.manifest = path / "run.json"
        self.project_file = path / "project.json"
        self._disk_limit_file = path / "disk_limit.json"
        # What readers have worked out. Both may be deleted at any time.
        self.index = path / "index"
        self.cache = path / "cache"
        # What a reader model was asked, and what it answered.
        self.questions = path / "questions"
        self.alerts = path / "alerts"
        # Only an imported run has these.
        self.import_lock = path / "import.lock"
        self.import_ledger = path / "imports.json"

    @classmethod
    def named(cls, directory: str | Path, run_id: str) -> "RunDir":
        return cls(Path(to_system(str(directory)), to_system(run_id)))

    def create(self) -> bool:
        """True for the one process that began the run."""
        if make_folder(self.path.parent, 0o700):
            (self.path.parent / ".gitignore").write_bytes(b"*\n")
        make_folder(self.path, 0o700)
        first = write_json_if_first(self.manifest, {"format": FORMAT_VERSION, "started_ns": time.time_ns()})
        self.check_format()
        return first

    def check_format(self) -> None:
        version = read_json(self.manifest).get("format", FORMAT_VERSION)
        if version not in range(1, FORMAT_VERSION + 1):
            raise RunError(
                f"run {self.run_id} has format version {version}, and this otel-rollout reads up to version "
                f"{FORMAT_VERSION}: upgrade otel-rollout"
            )

    @property
    def started_ns(self) -> int:
        return int(read_json(self.manifest).get("started_ns", 0))

    @property
    def project(self) -> str | None:
        return read_json(self.project_file).get("name")

    @property
    def disk_limit(self) -> int | None:
        """The size past which the user wants this run's old payloads deleted. Without one, nothing is."""
        limit = read_json(self._disk_limit_file).get("bytes")
        return limit if isinstance(limit, int) else None

    def limit_disk(self, limit_bytes: int) -> None:
        if limit_bytes != self.disk_limit:
            write_json(self._disk_limit_file, {"bytes": limit_bytes})

    def _launch_project_file(self, launch_id: str) -> Path:
        return self.path / "projects" / f"{launch_id[:COMMAND_DIGITS]}.json" if launch_id else self.project_file

    def project_of(self, launch_id: str) -> str | None:
        return read_json(self._launch_project_file(launch_id)).get("name")

    def name_project(self, launch_id: str, name: str) -> str:
        """A launch's first name wins, since the spans of one trace must not be split between projects."""
        write_json_if_first(self.project_file, {"name": name})
        path = self._launch_project_file(launch_id)
        make_folder(path.parent)
        write_json_if_first(path, {"name": name})
        return self.project_of(launch_id) or name

    def host(self, name: str | None = None) -> HostDir:
        return HostDir(self, name or host_name())

    def hosts(self) -> list[HostDir]:
        return [self.host(name) for name in names_in(self.path / "hosts")]

    def is_alive(self) -> bool:
        return any(host.is_alive() for host in self.hosts())

    def size_bytes(self) -> int:
        return bytes_in(self.path)


def list_runs(directory: Path) -> list[RunDir]:
    """Oldest first."""
    runs = [RunDir(directory / name) for name in names_in(directory)] if directory.is_dir() else []
    return sorted((run for run in runs if run.manifest.is_file()), key=lambda run: run.started_ns)


def find_run(directory: Path, run_id: str | None) -> RunDir:
    runs = [RunDir(directory)] if (directory / "run.json").is_file() else list_runs(directory)
    if not runs:
        raise RunError(
            f"no runs in {directory}: record one with `otel-rollout run -- python train.py` or `otel-rollout demo`, "
            "or name the directory with --dir"
        )
    matching = [run for run in runs if run_id is None or from_system(run_id) == run.run_id]
    if not matching:
        latest = ", ".join(run.run_id for run in runs[-5:])
        raise RunError(f"no run {run_id!r} in {directory}; the latest are {latest}")
    matching[-1].check_format()
    return matching[-1]
