"""Carries one host's journal to one destination, at least once."""

from collections.abc import Callable

from otel_rollout import _keys as keys
from otel_rollout._journal.layout import HostDir, Segment
from otel_rollout._journal.reading import find_traces
from otel_rollout._journal.records import SpanRecord
from otel_rollout._shipper.backend import Backend
from otel_rollout._shipper.destinations import Destination
from otel_rollout._shipper.ledger import Cursor, Ledger
from otel_rollout._shipper.selection import FailedTraces, is_picked
from otel_rollout._shipper.tail import BATCH_SPANS, CompactedTail, RawTail


class Lane:
    def __init__(
        self,
        host: HostDir,
        destination: Destination,
        tell: Callable[[str], None],
        advance: Callable[[int], None] = lambda count: None,
    ) -> None:
        self.ledger = Ledger(host, destination)
        self.ledger.create()
        self._host = host
        self._tell = tell
        self._advance = advance
        self._backend: Backend | None = None
        self._failed_traces = FailedTraces(self.ledger)
        self._tails: dict[str, RawTail | CompactedTail] = {}
        self._seen_next: dict[str, int] = {}
        self._finished: set[str] = set()
        self._failed_segment = ""

    def drain(self) -> bool:
        """Send what has ended so far. False if spans still wait for their text. Raises if the backend fails."""
        self._failed_traces.owed()  # learn of failures that other hosts saw
        segments = [segment for segment in self._host.segments() if segment.name not in self._finished]
        # Resume after a segment that failed, so that it cannot hold up the others for good.
        segments.sort(key=lambda segment: segment.name <= self._failed_segment)
        complete = True
        for segment in segments:
            try:
                complete &= self._drain_segment(segment)
            except Exception:
                self._failed_segment = segment.name
                self._drop_tail(segment.name)
                raise
        self._failed_segment = ""
        if owed := self._failed_traces.owed():
            self.send_traces(owed)
            self._failed_traces.swept.add(owed)
        return complete

    def _drain_segment(self, segment: Segment) -> bool:
        if segment.name not in self._tails:
            try:
                self._tails[segment.name] = CompactedTail(segment) if segment.compacted else RawTail(segment)
            except FileNotFoundError:
                self._tails[segment.name] = CompactedTail(self._host.segment(segment.name))
        tail = self._tails[segment.name]
        tail.refresh()
        position = seen = self._seen_next.get(segment.name, 0)
        while position < tail.span_count:
            with self.ledger.lock():
                cursor = self.ledger.cursor(segment.name)
                position = cursor.next
                if position >= tail.span_count:
                    break
                spans, after = tail.batch(position)
                if after == position:
                    break
                self._send_in_turn(spans, cursor)
                cursor.next = after
                self.ledger.save(segment.name, cursor)
            self._advance(after - position)
            position = after
        self._seen_next[segment.name] = position
        if tail.sealed and position >= tail.span_count:
            self._finished.add(segment.name)
            self._drop_tail(segment.name)
        elif position > seen:
            tail.forget_before(position)
        return position >= tail.span_count

    def _drop_tail(self, name: str) -> None:
        self._seen_next.pop(name, None)
        if name in self._tails:
            self._tails.pop(name).close()

    def _send_in_turn(self, spans: list[SpanRecord], cursor: Cursor) -> None:
        already_sent = set(cursor.extra)
        spans = [span for span in spans if span.exported and span.position not in already_sent]
        left_out = [span for span in spans if not is_picked(span, cursor.ratio)]
        if left_out:
            failed = self._failed_traces.failed
            failed.add({span.trace_id for span in left_out if span.failed})
            dropped = {span.position for span in left_out if span.trace_id not in failed.ids}
            spans = [span for span in spans if span.position not in dropped]
            cursor.extra += [span.position for span in left_out if span.position not in dropped]
        self._send(spans, cursor)

    def send_traces(self, trace_ids: set[str]) -> bool:
        """Send whatever these traces have not had sent, out of turn."""
        for segment, spans in find_traces(self._host, trace_ids):
            for begin in range(0, len(spans), BATCH_SPANS):
                with self.ledger.lock():
                    cursor = self.ledger.cursor(segment.name)
                    already_sent = set(cursor.extra)
                    unsent = [
                        span
                        for span in spans[begin : begin + BATCH_SPANS]
                        if span.exported
                        and span.position not in already_sent
                        and not (span.position < cursor.next and is_picked(span, cursor.ratio))
                    ]
                    self._send(unsent, cursor)
                    cursor.extra += [span.position for span in unsent]
                    self.ledger.save(segment.name, cursor)
                self._advance(len(unsent))
        return True

    def _send(self, spans: list[SpanRecord], cursor: Cursor) -> None:
        if not spans:
            return
        if self._backend is None:
            project = self._host.run.name_project(spans[0].resource.get(keys.SERVICE_NAME, keys.LIBRARY))
            self._backend = self.ledger.destination.build(project)
            self._backend._tell = self._tell  # type: ignore[method-assign,assignment]
        rejected = self._backend._deliver(spans)
        cursor.sent += len(spans) - rejected.count
        cursor.rejected += rejected.count
        self.ledger.note(failing=False, link=self._backend._link_template)
        if rejected.count:
            self.ledger.note(last_error=rejected.reason)
            self._tell(
                f"{self.ledger.destination} rejected spans, which stay in the journal "
                f"(`otel-rollout status` counts them): {rejected.reason}"
            )

    def close(self) -> None:
        for name in list(self._tails):
            self._drop_tail(name)
        if self._backend is not None:
            self._backend.shutdown()
