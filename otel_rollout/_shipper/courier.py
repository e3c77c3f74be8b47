"""The thread that keeps one lane moving, so that a dead or slow backend delays no other."""

import threading
import time
from collections import deque
from itertools import pairwise

from otel_rollout._journal.layout import HostDir
from otel_rollout._shipper import notices
from otel_rollout._shipper.backend import Unavailable, describe
from otel_rollout._shipper.destinations import Destination
from otel_rollout._shipper.lane import Lane

POLL_S = 0.2
_MAX_BACKOFF_S = 5
_PACE_WINDOW_S = 60
_PACE_WINDOWS = 5


class Pace:
    """Notices a backend that works but falls further behind, minute after minute."""

    def __init__(self) -> None:
        self._samples: deque[tuple[int, int]] = deque(maxlen=_PACE_WINDOWS + 1)

    def share_that_keeps_up(self, made: int, handled: int) -> float | None:
        self._samples.append((made, handled))
        if len(self._samples) <= _PACE_WINDOWS:
            return None
        (first_made, first_handled) = self._samples[0]
        never_idle = all(made > handled for made, handled in self._samples)
        always_moving = all(later[1] > earlier[1] for earlier, later in pairwise(self._samples))
        share = (handled - first_handled) / max(made - first_made, 1)
        return 0.9 * share if never_idle and always_moving and share < 0.9 else None


class Courier(threading.Thread):
    def __init__(self, host: HostDir, destination: Destination) -> None:
        super().__init__(name=destination.name, daemon=True)
        self.destination = destination
        self.lane = Lane(host, destination, lambda message: notices.post(host, message), self._advance)
        self.lane.ledger.note(failing=False)
        self.progress_at = time.monotonic()
        # Everything that ended before this moment has been handled.
        self.caught_up_at = 0.0
        self.stopping = threading.Event()
        self._host = host
        self._pace = Pace()
        self._paced_at = time.monotonic()

    def _advance(self, count: int) -> None:
        self.progress_at = time.monotonic()

    def run(self) -> None:
        backoff = 0.0
        while not self.stopping.is_set():
            began, progress_before = time.monotonic(), self.progress_at
            try:
                if self.lane.drain():
                    self.caught_up_at = began
                    self.lane.ledger.note(failing=False)
            except Exception as error:
                backoff = min(2 * backoff or 0.5, _MAX_BACKOFF_S) if self.progress_at == progress_before else 0.5
                pause = max(backoff, error.retry_after_s if isinstance(error, Unavailable) else 0)
                self._report(describe(error))
            else:
                backoff = 0
                # Looking at a long run's many files must stay a small share of the time.
                idle_cost = time.monotonic() - began if self.progress_at == progress_before else 0
                pause = min(max(POLL_S, 20 * idle_cost), _MAX_BACKOFF_S)
            self.stopping.wait(pause)
        self.lane.close()

    def _report(self, reason: str) -> None:
        notices.post(self._host, f"{self.destination}: {reason}. The spans are kept and will be sent again")
        try:
            self.lane.ledger.note(failing=True, last_error=reason)
        except OSError:
            time.sleep(_MAX_BACKOFF_S)  # a full disk: with no cursor to save, every retry is a resend

    def check_pace(self, span_counts: dict[str, int]) -> None:
        if time.monotonic() - self._paced_at < _PACE_WINDOW_S:
            return
        self._paced_at = time.monotonic()
        made = sum(span_counts.values())
        if share := self._pace.share_that_keeps_up(made, made - self.lane.ledger.totals(span_counts)["backlog"]):
            self._paced_at = float("inf")
            notices.post(
                self._host,
                f"{self.destination} falls steadily behind. OTEL_ROLLOUT_EXPORT_RATIO="
                f"{share * self.destination.ratio:.2g} would keep up, and the journal would still hold everything",
            )
