"""Naming and counting what is damaged on disk, so that readers can go on without it."""

import os
from collections.abc import Sequence
from pathlib import Path

from otel_rollout._base.interruptions import ignoring
from otel_rollout._base.log import warn_once
from otel_rollout._journal.files import names_in, read_json, write_json
from otel_rollout._journal.layout import HostDir, Segment

DAMAGED_PAYLOAD = b'"[payload damaged on disk]"'
_PARQUET_MAGIC = b"PAR1"
_SUFFIX = ".damaged"


class DamagedSegment(Exception):
    """A compacted file cannot be read. After a query, `segments` names the files at fault."""

    def __init__(self, segments: Sequence[Segment] = ()) -> None:
        super().__init__()
        self.segments = segments


def mark_remade(part: Path) -> None:
    """Nothing is lost with a part of the index, but a disk that damages files is worth knowing of."""
    with ignoring(OSError):
        part.with_name(part.name + _SUFFIX).touch()
    _tell_of_remade(part)


def _tell_of_remade(part: Path) -> None:
    advice = f"Check the disk, and delete {part.name}{_SUFFIX} to end this message"
    warn_once(f"remade {part}", f"{part} was damaged, and is made again with nothing lost. {advice}")


class Damage:
    """What one reader has had to leave out. Each file is named to the user as it is found."""

    def __init__(self) -> None:
        self.records: dict[Path, int] = {}
        self.missing: list[Path] = []
        self._unreadable: set[Path] = set()

    def is_readable(self, segment: Segment) -> bool:
        return segment.path not in self._unreadable

    def add_file(self, segment: Segment) -> None:
        self._unreadable.add(segment.path)
        self.records[segment.path] = count = segment.span_count or 0
        warn_once(f"damaged {segment.path}", f"{segment.path} is damaged, so its {count} spans are left out")

    def add_records(self, path: Path, count: int) -> None:
        if count:
            self.records[path] = count
            warn_once(f"damaged {path}", f"{path} has {count} damaged record{'s' * (count > 1)}; the rest is read")

    def whole_segments(self, host: HostDir) -> list[Segment]:
        """The host's segments, less the compacted ones that a glance shows to be damaged."""
        marked = {name.removesuffix(_SUFFIX) for name in names_in(host.compacted) if name.endswith(_SUFFIX)}
        for name in (name for name in names_in(host.index) if name.endswith(_SUFFIX)):
            _tell_of_remade(host.index / name.removesuffix(_SUFFIX))
        whole = []
        for segment in self._segments_and_gaps(host):
            if segment.compacted and not _has_both_ends(segment.path):
                self.add_file(segment)
                continue
            if segment.compacted and segment.name in marked:
                self.add_records(segment.path, read_json(host.compacted / (segment.name + _SUFFIX)).get("records", 0))
            whole.append(segment)
        return whole

    def _segments_and_gaps(self, host: HostDir) -> list[Segment]:
        """Names the segments that are missing. Each writer numbers its own from 1, and notes how many it has begun."""
        # Before the listing, so that a segment which is begun meanwhile is not expected.
        counts = {writer: read_json(host.writer_file(writer)).get("segments", 0) for writer in host.writer_names()}
        segments = host.segments()
        # A file of a newer format is there, and is named by the listing.
        there = {name.partition(".")[0] for folder in (host.journal, host.compacted) for name in names_in(folder)}
        there |= {segment.name for segment in segments}
        for segment in segments:  # writers of earlier releases noted no count
            if (number := segment.name.rpartition("-")[2]).isdigit():
                counts[segment.writer] = max(counts.get(segment.writer, 0), int(number))
        for writer, count in counts.items():
            if missing := [name for at in range(count) if (name := f"{writer}-{at + 1:06d}") not in there]:
                self.missing += [host.path / name for name in missing]
                more = f" and {len(missing) - 1} more are" if missing[1:] else " is"
                warn_once(f"missing {writer}", f"the segment {missing[0]}{more} missing from {host.path}")
        return segments

    def count(self, within: Path | None = None) -> int:
        return sum(count for path, count in self.records.items() if within is None or path.is_relative_to(within))


def _has_both_ends(path: Path) -> bool:
    with ignoring(OSError), open(path, "rb", buffering=0) as file:
        start = file.read(4)
        file.seek(-4, os.SEEK_END)
        return start == file.read(4) == _PARQUET_MAGIC
    return False


def keep_count(host: HostDir, segment: Segment, records: int) -> None:
    """Compaction leaves damaged records behind, so their count is kept beside the new file."""
    if records:
        write_json(host.compacted / (segment.name + _SUFFIX), {"records": records})
