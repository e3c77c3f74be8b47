"""Waiting for delivery, for `flush` and at exit."""

import contextlib
import shlex
import time

from otel_rollout._guard import say
from otel_rollout._journal.files import is_locked
from otel_rollout._journal.layout import HostDir
from otel_rollout._journal.reading import SpanCounter
from otel_rollout._journal.writer import Writer
from otel_rollout._shipper import notices
from otel_rollout._shipper.destinations import registered_destinations
from otel_rollout._shipper.launch import ensure_shipper
from otel_rollout._shipper.ledger import Ledger
from otel_rollout._shipper.selection import FailedTraces

_POLL_S = 0.1
_CLOSING_WAIT_S = 1.5


class Delivery:
    """The fate of the spans that have ended on this host by now, and of those that dead writers left open."""

    def __init__(self, host: HostDir, own: Writer | None = None) -> None:
        self.host = host
        self.ledgers = [Ledger(host, destination) for destination in registered_destinations(host)]
        self._failed_traces = {ledger: FailedTraces(ledger) for ledger in self.ledgers}
        self._shipper_checked_at = 0.0
        with contextlib.closing(SpanCounter(host, own.span_counts() if own else None)) as counter:
            self.span_counts = counter.count()
            orphans = [each for each in counter.unsealed if not is_locked(host.writer_file(each.writer))]
            deadline = time.monotonic() + _CLOSING_WAIT_S
            while set(orphans) & set(counter.unsealed) and time.monotonic() < deadline:
                self.pause()
                counts = counter.count()
                self.span_counts |= {segment.name: counts[segment.name] for segment in orphans}
            self._unclosed = [segment for segment in orphans if segment in counter.unsealed]
        self._unsent = {ledger: dict(self.span_counts) for ledger in self.ledgers}

    def pause(self) -> None:
        if time.monotonic() - self._shipper_checked_at > 0.5:
            self._shipper_checked_at = time.monotonic()
            with contextlib.suppress(OSError):
                ensure_shipper(self.host)
        time.sleep(_POLL_S)

    def backlog(self) -> dict[Ledger, int]:
        """Only the destinations that are behind."""
        self._count_late_closings()
        behind = {}
        for ledger, counts in self._unsent.items():
            left = {segment: count - ledger.cursor(segment).next for segment, count in counts.items()}
            self._unsent[ledger] = {segment: counts[segment] for segment in left if left[segment] > 0}
            waiting = sum(max(count, 0) for count in left.values()) + len(self._failed_traces[ledger].owed())
            if waiting or self._unclosed:
                behind[ledger] = waiting
        return behind

    def _count_late_closings(self) -> None:
        if self._unclosed:
            with contextlib.closing(SpanCounter(self.host)) as counter:
                counts = counter.count()
            for unsent in (self.span_counts, *self._unsent.values()):
                unsent |= {segment.name: counts[segment.name] for segment in self._unclosed}
            self._unclosed = [segment for segment in self._unclosed if segment in counter.unsealed]

    def rejected(self) -> int:
        return sum(ledger.totals(self.span_counts)["rejected"] for ledger in self.ledgers)


def flush_host(host: HostDir, deadline: float, own: Writer | None) -> bool:
    if not registered_destinations(host):
        return True
    delivery = Delivery(host, own)
    while (behind := delivery.backlog()) and time.monotonic() < deadline:
        delivery.pause()
    notices.relay(host)
    return not behind and not delivery.rejected()


def wait_at_exit(host: HostDir, timeout_s: float) -> None:
    """Wait for the backends that are working, then say what is left and how to send it."""
    began = time.monotonic()
    delivery = Delivery(host)
    next_word = began + 3
    with contextlib.suppress(KeyboardInterrupt):
        while time.monotonic() - began < timeout_s:
            working = {ledger: n for ledger, n in delivery.backlog().items() if not ledger.state().get("failing")}
            if not working:
                break
            if time.monotonic() > next_word:
                next_word += 5
                say(f"sending: {_counts(working)} (Ctrl-C stops the wait)")
            delivery.pause()
    notices.relay(host)
    if behind := delivery.backlog():
        names = ",".join(ledger.destination.name for ledger in behind)
        command = ["otel-rollout", "export", "--dir", str(host.run.path.parent), "--run", host.run.run_id]
        say(f"not delivered yet: {_counts(behind)}. Send the rest with: {shlex.join(command)} --to {names}")
    if rejected := delivery.rejected():
        say(f"backends rejected {rejected} spans, which stay in {host.run.path}")


def _counts(backlog: dict[Ledger, int]) -> str:
    return ", ".join(f"{count} spans to {ledger.destination.name}" for ledger, count in backlog.items())
