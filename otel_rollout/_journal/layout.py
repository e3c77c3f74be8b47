"""Where everything lies in a run directory. docs/storage.md describes the format."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otel_rollout._identity import host_name
from otel_rollout._journal.files import is_locked, names_in, read_json, write_json_if_first

FORMAT_VERSION = 1
HEARTBEAT_STALE_S = 15


class RunError(Exception):
    """A run is missing or cannot be read. The message says what to do."""


@dataclass(frozen=True)
class Segment:
    """One file of the journal. Each span lies whole in one segment."""

    name: str
    path: Path
    # How many spans ended in it; known once it is compacted.
    span_count: int | None = None

    @property
    def compacted(self) -> bool:
        return self.span_count is not None

    @property
    def writer(self) -> str:
        return self.name.rpartition("-")[0]


class HostDir:
    """One host's part of a run. Hosts share no file here, so their directories can be copied together."""

    def __init__(self, run: "RunDir", name: str) -> None:
        self.run = run
        self.name = name
        self.path = run.path / "hosts" / name
        self.journal = self.path / "journal"
        self.compacted = self.path / "compacted"
        self.writers = self.path / "writers"
        self.exporters = self.path / "exporters"
        self.delivery = self.path / "delivery"
        self.notices = self.path / "notices"
        self.heartbeat = self.path / "heartbeat.json"
        self.shipper_lock = self.path / "shipper.lock"
        self.shipper_log = self.path / "shipper.log"
        self.low_disk_flag = self.path / "low-disk"

    def create(self) -> None:
        for folder in (self.journal, self.compacted, self.writers, self.exporters, self.delivery, self.notices):
            folder.mkdir(parents=True, exist_ok=True)

    def raw_segments(self) -> list[Segment]:
        return [Segment(name.removesuffix(".log"), self.journal / name) for name in names_in(self.journal)]

    def compacted_segments(self) -> list[Segment]:
        parts = [name.split(".") for name in names_in(self.compacted) if name.endswith(".parquet")]
        return [Segment(name, self.compacted / f"{name}.{count}.parquet", int(count)) for name, count, _ in parts]

    def segments(self) -> list[Segment]:
        # Raw first: a segment that is compacted meanwhile is then seen twice, never missed.
        by_name = {segment.name: segment for segment in (*self.raw_segments(), *self.compacted_segments())}
        return [by_name[name] for name in sorted(by_name)]

    def segment(self, name: str) -> Segment:
        return next(segment for segment in self.segments() if segment.name == name)

    def writer_file(self, writer: str) -> Path:
        return self.writers / f"{writer}.json"

    def writer_names(self) -> list[str]:
        return [name.removesuffix(".json") for name in names_in(self.writers)]

    def dropped_spans(self) -> int:
        return sum(read_json(self.writer_file(writer)).get("dropped", 0) for writer in self.writer_names())

    def fresh_heartbeat(self) -> dict[str, Any]:
        beat = read_json(self.heartbeat)
        # On its own host a shipper's death shows at once.
        is_gone = self.name == host_name() and not is_locked(self.shipper_lock)
        return beat if time.time() - beat.get("time", 0) < HEARTBEAT_STALE_S and not is_gone else {}

    def open_outcome(self, segment: Segment) -> str:
        """What to call the segment's open spans. Only the host's own shipper may declare their writer dead."""
        alive = segment.writer in self.fresh_heartbeat().get("writers", ())
        return (
            "open" if alive or (self.name == host_name() and is_locked(self.writer_file(segment.writer))) else "unknown"
        )


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run_id = path.name
        self.manifest = path / "run.json"
        self.project_file = path / "project.json"

    def create(self) -> bool:
        """True for the one process that began the run."""
        with contextlib.suppress(FileExistsError):
            self.path.parent.mkdir(mode=0o700, parents=True)
            (self.path.parent / ".gitignore").write_text("*\n")
        self.path.mkdir(mode=0o700, exist_ok=True)
        first = write_json_if_first(self.manifest, {"format": FORMAT_VERSION, "started_ns": time.time_ns()})
        self.check_format()
        return first

    def check_format(self) -> None:
        version = read_json(self.manifest).get("format", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise RunError(
                f"run {self.run_id} has format version {version}, and this otel-rollout reads version "
                f"{FORMAT_VERSION}: upgrade otel-rollout"
            )

    @property
    def started_ns(self) -> int:
        return int(read_json(self.manifest).get("started_ns", 0))

    @property
    def project(self) -> str | None:
        return read_json(self.project_file).get("name")

    def name_project(self, name: str) -> str:
        """The first name wins, since the spans of one trace must not be split between projects."""
        write_json_if_first(self.project_file, {"name": name})
        return self.project or name

    def host(self, name: str | None = None) -> HostDir:
        return HostDir(self, name or host_name())

    def hosts(self) -> list[HostDir]:
        return [self.host(name) for name in names_in(self.path / "hosts")]

    def size_bytes(self) -> int:
        total = 0
        for folder, _, names in os.walk(self.path):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    total += os.path.getsize(os.path.join(folder, name))
        return total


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
    matching = [run for run in runs if run_id in (None, run.run_id)]
    if not matching:
        latest = ", ".join(run.run_id for run in runs[-5:])
        raise RunError(f"no run {run_id!r} in {directory}; the latest are {latest}")
    matching[-1].check_format()
    return matching[-1]
