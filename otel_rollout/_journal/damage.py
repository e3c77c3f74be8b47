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


class Damage:
    """What one reader has had to leave out. Each file is named to the user as it is found."""

    def __init__(self) -> None:
        self.records: dict[Path, int] = {}

    def add_file(self, segment: Segment) -> None:
        self.records[segment.path] = count = segment.span_count or 0
        warn_once(f"damaged {segment.path}", f"{segment.path} is damaged, so its {count} spans are left out")

    def add_records(self, path: Path, count: int) -> None:
        if count:
            self.records[path] = count
            warn_once(f"damaged {path}", f"{path} has {count} damaged record{'s' * (count > 1)}; the rest is read")

    def whole_segments(self, host: HostDir) -> list[Segment]:
        """The host's segments, less the compacted ones that a glance shows to be damaged."""
        marked = {name.removesuffix(_SUFFIX) for name in names_in(host.compacted) if name.endswith(_SUFFIX)}
        whole = []
        for segment in host.segments():
            if segment.compacted and not _has_both_ends(segment.path):
                self.add_file(segment)
                continue
            if segment.compacted and segment.name in marked:
                self.add_records(segment.path, read_json(host.compacted / (segment.name + _SUFFIX)).get("records", 0))
            whole.append(segment)
        return whole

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
