"""Compacts closed segments and keeps the run inside its disk limits."""

import contextlib
import shutil
import time
from pathlib import Path

from otel_rollout._journal.layout import HostDir, Segment
from otel_rollout._settings import Settings
from otel_rollout._shipper import notices
from otel_rollout._shipper.destinations import registered_destinations
from otel_rollout._shipper.ledger import Ledger

# A raw segment is cheaper to deliver from, so compaction gives delivery this long to come first.
_DELIVERY_HEAD_START_S = 30


def _bare_marker(segment: Segment) -> Path:
    return segment.path.with_name(f"{segment.name}.bare")


class Upkeep:
    def __init__(self, host: HostDir, settings: Settings) -> None:
        self._host = host
        self._settings = settings
        self._uncompactable: set[str] = set()
        for folder in (host.journal, host.compacted):
            for leftover in folder.glob(".*.tmp"):
                leftover.unlink()

    def _is_delivered(self, segment: Segment, span_count: int) -> bool:
        ledgers = (Ledger(self._host, destination) for destination in registered_destinations(self._host))
        return all(ledger.cursor(segment.name).next >= span_count for ledger in ledgers)

    def compact(self, sealed: dict[Segment, int], hurry: bool) -> None:
        for segment, span_count in sealed.items():
            if segment.name in self._uncompactable:
                continue
            waited_s = time.time() - segment.path.stat().st_mtime
            if hurry or waited_s > _DELIVERY_HEAD_START_S or self._is_delivered(segment, span_count):
                from otel_rollout._journal import parquet

                try:
                    parquet.compact(self._host, segment)
                except Exception as error:
                    self._uncompactable.add(segment.name)
                    notices.post(self._host, f"a segment could not be compacted and stays as it is: {error}")

    def shortage(self) -> tuple[int, str]:
        """How many bytes must go, and why."""
        over = self._host.run.size_bytes() - self._settings.max_disk_bytes
        under = self._settings.min_free_disk_bytes - shutil.disk_usage(self._host.path).free
        if over >= under:
            return over, f"the run is over OTEL_ROLLOUT_MAX_DISK ({self._settings.max_disk_bytes / 1e9:g} GB)"
        return under, f"its disk has under {self._settings.min_free_disk_bytes / 1e9:g} GB free"

    def enforce_limits(self) -> None:
        excess, reason = self.shortage()
        if excess > 0:
            notices.post(
                self._host,
                f"{self._host.run.path}: {reason}. Inputs and outputs are given up, the oldest delivered first; "
                "identity, timing and reward stay",
            )
            excess -= self._give_up_payloads(excess)
        if excess > 0:
            self._host.low_disk_flag.touch()  # writers then leave payloads out
        else:
            self._host.low_disk_flag.unlink(missing_ok=True)

    def _give_up_payloads(self, excess: int) -> int:
        from otel_rollout._journal import parquet

        whole = [segment for segment in self._host.compacted_segments() if not _bare_marker(segment).exists()]
        whole.sort(key=lambda each: (not self._is_delivered(each, each.span_count or 0), each.path.stat().st_mtime))
        freed = 0
        for segment in whole:
            if freed >= excess:
                break
            before = segment.path.stat().st_size
            with contextlib.suppress(parquet.DatabaseError):  # no room even for the smaller copy
                parquet.drop_payloads(segment)
                _bare_marker(segment).touch()
            freed += before - segment.path.stat().st_size
        return freed
