"""A part holds the index's rows of one compacted segment, as a Parquet file in its host's folder."""

import concurrent.futures
import contextlib
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from otel_rollout._index.completion import Completion
from otel_rollout._index.fold import fold
from otel_rollout._index.raw_segments import Folder, in_one_segment, rows_of
from otel_rollout._index.rows import ROW_TYPES, VERSION, columns_of, json_lines
from otel_rollout._journal import checksums, sql
from otel_rollout._journal.damage import Damage, DamagedSegment, mark_remade
from otel_rollout._journal.files import scratch_path
from otel_rollout._journal.formats import compacted_format, open_raw
from otel_rollout._journal.layout import HostDir, RunDir, Segment
from otel_rollout._journal.reader import read_compacted

# Told how much is done, and of how much.
OnProgress = Callable[[int, int], None]
Located = tuple[HostDir, Segment]

# So many take a few seconds, which is worth starting a process for.
_SPANS_PER_WORKER = 20_000
_WORKER = "import sys; sys.path[:] = filter(None, sys.path); from otel_rollout._index.parts import work; work()"


def part_name(segment: Segment) -> str:
    return f"{segment.name}.i{VERSION}.parquet"


def write_part(connection: Any, rows: Iterable[bytes], target: Path) -> None:
    lines, longest = scratch_path(target), 1 << 20
    try:
        with open(lines, "wb") as file:
            for row in rows:
                longest = max(longest, file.write(row + b"\n"))
        columns = ", ".join(
            f"{sql.literal(name)}: {sql.literal(kind)}" for name, kind in columns_of(*ROW_TYPES).items()
        )
        # A value of the wrong type, such as a step that is no number, becomes NULL.
        options = f"columns = {{{columns}}}, maximum_object_size = {2 * longest}, ignore_errors = true"
        sql.write_parquet(connection, f"FROM read_ndjson({sql.file_list([lines])}, {options})", target)
    finally:
        lines.unlink(missing_ok=True)


def _write_in(folder: Path, segment: Segment, rows: list[bytes]) -> Path:
    folder.mkdir(exist_ok=True)  # not with its parents: a run that was deleted must stay so
    with sql.background_connection() as connection:
        write_part(connection, rows, path := folder / part_name(segment))
    return path


def compact(host: HostDir, segment: Segment, folder: Folder, was_watched: bool = False) -> None:
    """Turns a sealed segment into its part of the index and its compacted file.

    `was_watched` means that it was written while this process ran, so no crash of the host can have damaged it.
    """
    folder.advance(segment)
    with open_raw(segment, checks_all=not was_watched) as reader:
        reader.open.clear()  # they have lost their end to damage, and are not compacted
        _write_in(host.index, segment, list(rows_of(host.run, segment, reader)))
    compacted_format(segment).compact(host, segment, reader)


def drop_messages(host: HostDir, segment: Segment) -> int:
    """For a segment whose payloads are given up. Returns how many bytes that frees."""
    if not ((path := host.index / part_name(segment)).exists() and checksums.is_sound(path, is_sealed=True)):
        return 0
    before = path.stat().st_size
    with sql.background_connection() as connection:
        changes = "messages[:0] AS messages, NULL::VARCHAR AS question"
        sql.write_parquet(connection, f"SELECT * REPLACE ({changes}) FROM read_parquet({sql.file_list([path])})", path)
    return before - path.stat().st_size


def _make(host: HostDir, segment: Segment, folder: Path) -> Path:
    traces = defaultdict(list)
    for record in read_compacted(segment, "true"):
        traces[record.trace_id].append(record)
    rows = [row for each in traces.values() for row in fold(in_one_segment(each, segment.name), Completion(host.run))]
    for row in rows if host.bare_mark(segment).exists() else ():
        if row["row_type"] == "rollout":
            row.update({"messages": [], "question": None, "asked_key": None})
    return _write_in(folder, segment, json_lines(rows))


def work() -> None:
    """In a process of its own. What it cannot do is tried again, and reported, by the process that started it."""
    run, scratch, *names = sys.argv[1:]
    for host in RunDir(Path(run)).hosts():
        for segment in host.compacted_segments():
            if segment.name in names:
                with contextlib.suppress(DamagedSegment):
                    _make(host, segment, _folder_for(host, Path(scratch)))


def _folder_for(host: HostDir, scratch: Path) -> Path:
    return host.index if os.access(host.index if host.index.exists() else host.path, os.W_OK) else scratch


class Parts:
    """Finds a run's parts, and makes those that are missing or damaged: in `scratch`, if the run is read-only."""

    def __init__(self, run: RunDir, scratch: Path, damage: Damage, on_progress: OnProgress) -> None:
        self._run, self._scratch, self._damage, self._on_progress = run, scratch, damage, on_progress
        self._sound: dict[str, Path] = {}

    def of(self, wanted: Sequence[Located]) -> dict[str, Path]:
        """By segment. One whose own file is damaged is named to the user, and left out."""
        missing = [each for each in wanted if not self._find(*each)]
        total, done = sum(segment.span_count or 0 for _, segment in missing), 0
        if total > 2 * _SPANS_PER_WORKER:
            self._make_on_all_cores([segment for _, segment in missing], total)
        for host, segment in missing:
            if not self._find(host, segment):
                self._make_here(host, segment)
                self._on_progress(done := done + (segment.span_count or 0), total)
        return {segment.name: self._sound[segment.name] for _, segment in wanted if segment.name in self._sound}

    def _find(self, host: HostDir, segment: Segment) -> bool:
        for folder in () if segment.name in self._sound else (host.index, self._scratch):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if checksums.is_sound(path := folder / part_name(segment), is_sealed=True):
                    self._sound[segment.name] = path
                    break
                mark_remade(path)
        return segment.name in self._sound

    def _make_here(self, host: HostDir, segment: Segment) -> None:
        try:
            try:
                self._sound[segment.name] = _make(host, segment, _folder_for(host, self._scratch))
            except (OSError, sql.FileError):  # the run's disk may be full
                self._sound[segment.name] = _make(host, segment, self._scratch)
        except DamagedSegment:
            self._damage.add_file(segment)

    def _make_on_all_cores(self, segments: list[Segment], total: int) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        count = min(len(segments), max(total // (3 * _SPANS_PER_WORKER), min(cores, total // _SPANS_PER_WORKER)))
        batches = [segments[first::count] for first in range(count)]

        def make(batch: list[Segment]) -> int:
            # Not multiprocessing, which would run the user's own script again.
            command = [sys.executable, "-c", _WORKER, self._run.path, self._scratch, *(each.name for each in batch)]
            subprocess.run(
                list(map(str, command)),
                env=os.environ | {"OTEL_SDK_DISABLED": "true"},
                capture_output=True,
                check=False,
            )
            return sum(each.span_count or 0 for each in batch)

        pool, done = concurrent.futures.ThreadPoolExecutor(cores), 0
        try:
            for spans in pool.map(make, batches):
                self._on_progress(done := done + spans, total)
        finally:
            pool.shutdown(cancel_futures=True)
