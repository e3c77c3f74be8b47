"""Carries a host's journal to one destination, at least once."""

import contextlib
import random
from collections.abc import Callable

from otel_rollout._base import keys
from otel_rollout._journal.damage import DamagedSegment
from otel_rollout._journal.layout import Segment
from otel_rollout._journal.reader import find_traces
from otel_rollout._journal.v1.lines import SpanRecord
from otel_rollout._export.backend import Backend, Outcome, Unavailable
from otel_rollout._delivery.progress import Cursor, Ledger
from otel_rollout._delivery.sampling import FailedTraces, is_picked
from otel_rollout._journal.batches import BATCH_SPANS, CompactedTail, RawTail

# Most server errors pass, so a batch is tried whole this often before it is split.
_ERRORS_BEFORE_SPLIT = 3


class Lane:
    def __init__(
        self,
        ledger: Ledger,
        tell: Callable[[str], None],
        advance: Callable[[int], None] = lambda count: None,
        check_json: bool = True,
    ) -> None:
        self.ledger = ledger
        self.ledger.create()
        self.accepted = 0
        # The segments that hold spans which were passed over after server errors.
        self.postponed_segments: set[str] = set()
        self._host = ledger.host
        self._tell = tell
        self._advance = advance
        self._check_json = check_json
        self._backends: dict[str, Backend] = {}
        self._projects: dict[str, str] = {}
        self._failed_traces = FailedTraces(ledger)
        self._tails: dict[str, RawTail | CompactedTail] = {}
        self._seen_next: dict[str, int] = {}
        self._finished: set[str] = set()
        self._failed_segment = ""
        self._errors_in_a_row = 0
        self._random = random.Random(0)

    def _segments(self) -> list[Segment]:
        return [segment for segment in self._host.segments() if self.ledger.covers(segment.name)]

    def drain(self) -> bool:
        """Send what has ended so far. False if spans still wait for their text. Raises if the backend fails."""
        self._failed_traces.owed()  # learn of failures that other hosts saw
        segments = [segment for segment in self._segments() if segment.name not in self._finished]
        # Resume after a segment that failed, so that it cannot hold up the others for good.
        segments.sort(key=lambda segment: segment.name <= self._failed_segment)
        complete = True
        for segment in segments:
            try:
                complete &= self._drain_segment(segment)
            except DamagedSegment:
                self._give_up(segment)
            except Exception as error:
                self._drop_tail(segment.name)
                if not isinstance(error, FileNotFoundError) or segment.path.exists():
                    self._failed_segment = segment.name
                    raise
                complete = False  # it was compacted just now
        self._failed_segment = ""
        if owed := self._failed_traces.owed():
            self.send_traces(owed)
            self._failed_traces.swept.add(owed)
        return complete

    def _new_tail(self, segment: Segment) -> RawTail | CompactedTail:
        return CompactedTail(segment) if segment.compacted else RawTail(segment, self._check_json)

    def _drain_segment(self, segment: Segment) -> bool:
        if segment.compacted or segment.name not in self._tails:
            self._tails[segment.name] = self._new_tail(segment)
        # Closed each time: a host may have more writers than this process may have open files.
        with contextlib.closing(self._tails[segment.name]) as tail:
            tail.refresh()
            position = seen = self._seen_next.get(segment.name, 0)
            while position < tail.span_count:
                position, is_moving = self._send_next(segment, tail)
                if not is_moving:
                    break
        self._seen_next[segment.name] = position
        if tail.sealed and position >= tail.span_count:
            self._finished.add(segment.name)
            self._drop_tail(segment.name)
        elif position > seen:
            tail.forget_before(position)
        return position >= tail.span_count

    def _send_next(self, segment: Segment, tail: RawTail | CompactedTail) -> tuple[int, bool]:
        """The position reached, and whether it moved."""
        with self.ledger.lock():
            cursor = self.ledger.cursor(segment.name)
            if cursor.postponed:
                self.postponed_segments.add(segment.name)
            position = cursor.next
            if position >= tail.span_count or (batch := tail.batch(position)).next == position:
                return position, False
            outcome = self._send(segment, self._chosen(batch.spans, cursor), cursor)
            cursor.next, cursor.unreadable = batch.next, 0
            cursor.damaged += batch.damaged
            self.ledger.save(segment.name, cursor)
        if batch.damaged:
            self._tell(f"{segment.path} has damaged records, whose spans cannot be sent")
        self._advance(batch.next - position - len(outcome.postponed))
        _raise_if_down(outcome)
        return batch.next, True

    def _give_up(self, segment: Segment) -> None:
        with self.ledger.lock():
            cursor = self.ledger.cursor(segment.name)
            cursor.unreadable = max((segment.span_count or 0) - cursor.next, 0)
            cursor.damaged += len(cursor.postponed)
            cursor.postponed = []
            self.ledger.save(segment.name, cursor)
        self._finished.add(segment.name)
        self._drop_tail(segment.name)
        self._tell(f"{segment.path} is damaged, so the spans in it cannot be sent")

    def _drop_tail(self, name: str) -> None:
        self._seen_next.pop(name, None)
        self._tails.pop(name, None)

    def _chosen(self, spans: list[SpanRecord], cursor: Cursor) -> list[SpanRecord]:
        already_sent = set(cursor.extra)
        spans = [span for span in spans if span.exported and span.position not in already_sent]
        if left_out := [span for span in spans if not is_picked(span, cursor.ratio)]:
            failed = self._failed_traces.failed
            failed.add({span.trace_id for span in left_out if span.failed})
            dropped = {span.position for span in left_out if span.trace_id not in failed.ids}
            spans = [span for span in spans if span.position not in dropped]
            cursor.extra += [span.position for span in left_out if span.position not in dropped]
        return spans

    def send_traces(self, trace_ids: set[str]) -> bool:
        """Send whatever these traces have not had sent, out of turn."""
        for segment, spans in find_traces(self._host, trace_ids, lambda segment: self.ledger.covers(segment.name)):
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
                    outcome = self._send(segment, unsent, cursor)
                    cursor.extra += [span.position for span in unsent]
                    self.ledger.save(segment.name, cursor)
                self._advance(len(unsent) - len(outcome.postponed))
                _raise_if_down(outcome)
        return True

    def postpone_rejected(self) -> None:
        """Have the spans that the backend refused tried again."""
        for segment in self._segments():
            if self.ledger.cursor(segment.name).rejected:
                with self.ledger.lock():
                    cursor = self.ledger.cursor(segment.name)
                    cursor.postpone_rejected()
                    self.ledger.save(segment.name, cursor)

    def send_postponed(self) -> bool:
        """Try again the spans that were passed over. Raises if some still fail."""
        while self.postponed_segments:
            # At random, so that spans which always fail cannot shut out the others.
            name = self._random.choice(sorted(self.postponed_segments))
            segment = self._host.segment(name)
            try:
                outcome = self._retry(segment)
            except DamagedSegment:
                self._give_up(segment)
                continue
            if outcome.error and not (outcome.accepted or outcome.rejected):
                raise outcome.error
        return True

    def _retry(self, segment: Segment) -> Outcome:
        with self.ledger.lock(), contextlib.closing(self._new_tail(segment)) as tail:
            cursor = self.ledger.cursor(segment.name)
            if not cursor.postponed:
                self.postponed_segments.discard(segment.name)
                return Outcome()
            tail.refresh()
            first = self._random.choice(cursor.postponed) if self._errors_in_a_row else cursor.postponed[0]
            batch = tail.batch(first)
            tried = {position for position in cursor.postponed if first <= position < batch.next}
            spans = [span for span in batch.spans if span.position in tried]
            since, cursor.postponed = cursor.postponed_at, sorted(set(cursor.postponed) - tried)
            outcome = self._send(segment, spans, cursor, is_retry=True)
            cursor.postponed_at = since
            self.ledger.save(segment.name, cursor)
        self._advance(len(tried) - len(outcome.postponed))
        return outcome

    def _backend_for(self, segment: Segment, span: SpanRecord) -> Backend:
        if segment.launch_id not in self._projects:
            default = span.resource.get(keys.SERVICE_NAME, keys.LIBRARY)
            self._projects[segment.launch_id] = self._host.run.name_project(segment.launch_id, default)
        project = self._projects[segment.launch_id]
        if project not in self._backends:
            self._backends[project] = self.ledger.destination.build(project)
            self._backends[project]._tell = self._tell  # type: ignore[method-assign,assignment]
        return self._backends[project]

    def _send(self, segment: Segment, spans: list[SpanRecord], cursor: Cursor, is_retry: bool = False) -> Outcome:
        """Notes the outcome in the cursor. Raises, with the cursor unchanged, if the batch should come again whole."""
        if not spans:
            return Outcome()
        backend = self._backend_for(segment, spans[0])
        splits = is_retry or self._errors_in_a_row >= _ERRORS_BEFORE_SPLIT - 1
        outcome = backend._deliver(spans, splits)
        if outcome.accepted or outcome.rejected:
            self._errors_in_a_row = 0
            self.ledger.note(link=backend._link_template)
        elif outcome.error:
            is_outage = isinstance(outcome.error, Unavailable)
            self._errors_in_a_row += not is_outage
            if is_outage or not splits:
                raise outcome.error
        self.accepted += outcome.accepted
        cursor.sent += outcome.accepted
        cursor.rejected += outcome.rejected
        cursor.refusals += [(count, [span.position for span in part]) for count, part in outcome.refusals]
        cursor.postpone([span.position for span in outcome.postponed])
        if cursor.postponed:
            self.postponed_segments.add(segment.name)
        if outcome.rejected:
            self.ledger.note(last_error=outcome.reason)
            self._tell(
                f"{self.ledger.destination} rejected spans, which stay in the journal "
                f"(`otel-rollout status` counts them, and `otel-rollout export` tries them again): {outcome.reason}"
            )
        return outcome

    def close(self) -> None:
        """Shut the exporters down. The next batch builds new ones, which read their credentials again."""
        while self._backends:
            self._backends.popitem()[1].shutdown()


def _raise_if_down(outcome: Outcome) -> None:
    if outcome.error and (isinstance(outcome.error, Unavailable) or not (outcome.accepted or outcome.rejected)):
        raise outcome.error
