"""What one destination has been sent from one host: a cursor for each segment, and the last error."""

from dataclasses import asdict, dataclass, field
from typing import Any

from otel_rollout._journal.files import FileLock, names_in, read_json, write_json
from otel_rollout._journal.layout import HostDir
from otel_rollout._shipper.destinations import Destination


@dataclass
class Cursor:
    # The export ratio that applied to this segment.
    ratio: float
    # Spans before this position were sent, rejected, or left out by the ratio.
    next: int = 0
    # Positions sent out of turn, or in spite of the ratio.
    extra: list[int] = field(default_factory=list)
    sent: int = 0
    rejected: int = 0


class Ledger:
    def __init__(self, host: HostDir, destination: Destination) -> None:
        self.host = host
        self.destination = destination
        self.path = host.delivery / destination.key
        self._state = self.path / "state.json"

    def create(self) -> None:
        for folder in (self.host.delivery, self.path, self.path / "cursors"):
            folder.mkdir(exist_ok=True)
        self.note(destination=asdict(self.destination))

    def lock(self) -> FileLock:
        """Held around each request, so that `otel-rollout export` can work beside the shipper."""
        return FileLock(self.path / "lock")

    def cursor(self, segment: str) -> Cursor:
        return Cursor(**{"ratio": self.destination.ratio, **read_json(self.path / "cursors" / f"{segment}.json")})

    def save(self, segment: str, cursor: Cursor) -> None:
        write_json(self.path / "cursors" / f"{segment}.json", vars(cursor))

    def state(self) -> dict[str, Any]:
        return read_json(self._state)

    def note(self, **changes: Any) -> None:
        state = self.state()
        if any(state.get(name) != value for name, value in changes.items()):
            write_json(self._state, state | changes)

    def totals(self, span_counts: dict[str, int]) -> dict[str, int]:
        cursors = {segment: self.cursor(segment) for segment in span_counts}
        return {
            "backlog": sum(max(count - cursors[segment].next, 0) for segment, count in span_counts.items()),
            "sent": sum(cursor.sent for cursor in cursors.values()),
            "rejected": sum(cursor.rejected for cursor in cursors.values()),
        }


def all_ledgers(host: HostDir) -> list[Ledger]:
    states = (read_json(host.delivery / name / "state.json") for name in names_in(host.delivery))
    return [Ledger(host, Destination(**state["destination"])) for state in states if "destination" in state]
