"""Which rollouts go to a backend when the export ratio is below 1."""

import hashlib
from pathlib import Path

from otel_rollout._base import keys
from otel_rollout._journal.v1.lines import SpanRecord
from otel_rollout._delivery.progress import Ledger


def is_picked(span: SpanRecord, ratio: float) -> bool:
    """By a hash of the prompt group, so hosts agree without talking. Spans outside rollouts always go."""
    if ratio >= 1 or (group := span.attributes.get(keys.GROUP_ID)) is None:
        return True
    return int.from_bytes(hashlib.blake2b(str(group).encode(), digest_size=8).digest(), "big") < ratio * 2**64


class _TraceLog:
    """Trace ids in append-only files, read as they grow."""

    def __init__(self, own: Path) -> None:
        self.ids: set[str] = set()
        self._own = own
        self._offsets: dict[Path, int] = {}

    def refresh(self, paths: list[Path]) -> None:
        for path in filter(Path.exists, paths):
            with open(path, "rb") as file:
                file.seek(self._offsets.get(path, 0))
                whole_lines = file.read().rpartition(b"\n")[0]
            self._offsets[path] = self._offsets.get(path, 0) + len(whole_lines)
            self.ids.update(whole_lines.decode(errors="replace").split())

    def add(self, trace_ids: set[str]) -> None:
        if new := trace_ids - self.ids:
            with open(self._own, "a") as file:
                file.write("\n" + "\n".join(new) + "\n")
            self.ids |= new


class FailedTraces:
    """Left-out rollouts in which something failed. Their earlier spans are owed until a sweep has sent them."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.failed = _TraceLog(ledger.path / "failed")
        self.swept = _TraceLog(ledger.path / "swept")

    def owed(self) -> set[str]:
        if self._ledger.destination.ratio < 1:
            key = self._ledger.destination.key
            self.failed.refresh([host.delivery / key / "failed" for host in self._ledger.host.run.hosts()])
            self.swept.refresh([self._ledger.path / "swept"])
        return self.failed.ids - self.swept.ids
