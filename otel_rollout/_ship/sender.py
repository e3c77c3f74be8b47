"""Sends a host's journal to one destination, at least once."""

import contextlib
import functools
import random
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from otel_rollout._base import keys
from otel_rollout._index.raw_segments import Folder
from otel_rollout._journal.batches import BATCH_SPANS, CompactedBatches, RawBatches, first_batch
from otel_rollout._journal.damage import DamagedSegment
from otel_rollout._journal.image_files import ImageReader
from otel_rollout._journal.layout import Segment
from otel_rollout._journal.reader import find_traces
from otel_rollout._journal.span_record import SpanRecord
from otel_rollout._ship.destinations import Destination
from otel_rollout._ship.errors import Unavailable
from otel_rollout._ship.progress import Cursor, Progress
from otel_rollout._ship.retry import Outcome, deliver
from otel_rollout._ship.sampling import FailedRollouts, is_picked
from otel_rollout._ship.urgent_rollouts import UrgentRollouts

if TYPE_CHECKING:
    from otel_rollout._ship.backend import Backend

# Most server errors pass, so a batch is tried whole this often before it is split.
_ERRORS_BEFORE_SPLIT = 3
# A backend that keeps a sender busy for this long is behind. Urgent rollouts then get a turn, and the backlog another.
IN_ORDER_S = 2.0
_WHOLE_TRACES_AT_ONCE = 40


def _build_exporter(destination: Destination, project: str) -> "Backend":
    # A shipper with no backend, or a command that sends nothing, need not wait for the SDK's import.
    from otel_rollout._ship.exporters import build_exporter

    return build_exporter(destination, project)


class Sender:
    def __init__(
        self,
        progress: Progress,
        tell: Callable[[str], None],
        advance: Callable[[int], None] = lambda count: None,
        checks_all: bool = True,
        build: Callable[[Destination, str], "Backend"] = _build_exporter,
        folder: Folder | None = None,
    ) -> None:
        self.progress = progress
        self.progress.create()
        self.accepted = 0
        # The segments that hold spans which were passed over after server errors.
        self.postponed_segments: set[str] = set()
        self._host = progress.host
        self._images = ImageReader(self._host)
        self._folder = folder or Folder(self._host)
        self._tell = tell
        self._advance = advance
        self._checks_all = checks_all
        self._build = build
        self._backends: dict[str, Backend] = {}
        self._projects: dict[str, str] = {}
        self._failed_rollouts = FailedRollouts(progress)
        self._batches: dict[str, RawBatches | CompactedBatches] = {}
        self._seen_next: dict[str, int] = {}
        self._finished: set[str] = set()
        self._failed_segment = ""
        self._errors_in_a_row = 0
        self._random = random.Random(0)
        self._urgent = UrgentRollouts()
        self._in_order_since = 0.0

    def _segments(self) -> list[Segment]:
        return [segment for segment in self._host.segments() if self.progress.covers(segment.name)]

    def drain(self) -> bool:
        """Send what has ended so far. False if spans still wait for their text. Raises if the backend fails."""
        self._failed_rollouts.pending_backfill()  # learn of failures that other hosts saw
        segments = [segment for segment in self._segments() if segment.name not in self._finished]
        # Resume after a segment that failed, so that it cannot hold up the others for good.
        segments.sort(key=lambda segment: segment.name <= self._failed_segment)
        complete, self._in_order_since = True, time.monotonic()
        for segment in segments:
            try:
                complete &= self._drain_segment(segment)
            except DamagedSegment:
                self._give_up(segment)
            except Exception as error:
                self._forget(segment.name)
                if not isinstance(error, FileNotFoundError) or segment.path.exists():
                    self._failed_segment = segment.name
                    raise
                complete = False  # it was compacted just now
        self._failed_segment = ""
        if pending_backfill := self._failed_rollouts.pending_backfill():
            self.send_traces(pending_backfill)
            self._failed_rollouts.backfilled.add(pending_backfill)
        return complete

    def _open_batches(self, segment: Segment) -> RawBatches | CompactedBatches:
        return (
            CompactedBatches(segment, self._images)
            if segment.compacted
            else RawBatches(segment, self._checks_all, self._images)
        )

    def _drain_segment(self, segment: Segment) -> bool:
        self._folder.advance(segment)
        if segment.compacted or segment.name not in self._batches:
            self._batches[segment.name] = self._open_batches(segment)
        # Closed each time: a host may have more writers than this process may have open files.
        with contextlib.closing(self._batches[segment.name]) as batches:
            batches.refresh()
            position = seen = self._seen_next.get(segment.name, 0)
            while position < batches.span_count:
                self._give_urgent_a_turn()
                if batches.span_count - position > BATCH_SPANS:
                    self._send_next_traces(segment, batches)
                position, is_moving = self._send_next(segment, batches)
                if not is_moving:
                    break
        self._seen_next[segment.name] = position
        if batches.sealed and position >= batches.span_count:
            self._finished.add(segment.name)
            self._forget(segment.name)
        elif position > seen:
            batches.forget_before(position)
        return position >= batches.span_count

    def _send_next_traces(self, segment: Segment, batches: RawBatches | CompactedBatches) -> None:
        """Rollouts that run at once end their spans in turns, so in that order each trace would come in many pieces."""
        if any(not backend.prefers_whole_traces for backend in self._backends.values()):
            return
        cursor = self.progress.cursor(segment.name)
        sent = set(cursor.sent_out_of_order)
        spans = [span for span in batches.batch(cursor.next).spans if span.position not in sent]
        spans = [span for span in spans if span.exported and is_picked(span, cursor.ratio)]
        if not (spans and self._backend_for(segment, spans[0]).prefers_whole_traces):
            return
        trace_ids = list(dict.fromkeys(span.trace_id for span in spans))
        for first in range(0, len(trace_ids), _WHOLE_TRACES_AT_ONCE):
            some = set(trace_ids[first : first + _WHOLE_TRACES_AT_ONCE])
            self._send_out_of_turn(some, lambda each: each.name == segment.name)
            self._give_urgent_a_turn()

    def _give_urgent_a_turn(self) -> None:
        if time.monotonic() - self._in_order_since <= IN_ORDER_S:
            return
        failed, newest = self._urgent.find([each for each in self._segments() if each.name not in self._finished])
        self._send_out_of_turn(failed, lambda segment: segment.name not in self._finished)
        self._send_out_of_turn(newest, lambda segment: segment.name not in self._finished, only_picked=True)
        self._in_order_since = time.monotonic()

    def _send_next(self, segment: Segment, batches: RawBatches | CompactedBatches) -> tuple[int, bool]:
        """The position reached, and whether it moved."""
        with self.progress.lock():
            cursor = self.progress.cursor(segment.name)
            if cursor.postponed:
                self.postponed_segments.add(segment.name)
            position = cursor.next
            if position >= batches.span_count or (batch := batches.batch(position)).next == position:
                return position, False
            counted = sum(position <= each < batch.next for each in cursor.sent_out_of_order)
            outcome = self._send(segment, self._chosen(batch.spans, cursor), cursor)
            cursor.next, cursor.unreadable = batch.next, 0
            cursor.damaged += batch.damaged
            self.progress.save(segment.name, cursor)
        if batch.damaged:
            self._tell(f"{segment.path} has damaged records, whose spans cannot be sent")
        self._advance(batch.next - position - counted - len(outcome.postponed))
        _raise_if_down(outcome)
        return batch.next, True

    def _give_up(self, segment: Segment) -> None:
        with self.progress.lock():
            cursor = self.progress.cursor(segment.name)
            cursor.unreadable = max((segment.span_count or 0) - cursor.next, 0)
            cursor.damaged += len(cursor.postponed)
            cursor.postponed = []
            self.progress.save(segment.name, cursor)
        self._finished.add(segment.name)
        self._forget(segment.name)
        self._tell(f"{segment.path} is damaged, so the spans in it cannot be sent")

    def _forget(self, name: str) -> None:
        self._seen_next.pop(name, None)
        self._batches.pop(name, None)

    def _chosen(self, spans: list[SpanRecord], cursor: Cursor) -> list[SpanRecord]:
        already_sent = set(cursor.sent_out_of_order)
        spans = [span for span in spans if span.exported and span.position not in already_sent]
        if left_out := [span for span in spans if not is_picked(span, cursor.ratio)]:
            failed = self._failed_rollouts.failed
            failed.add({span.trace_id for span in left_out if span.failed})
            dropped = {span.position for span in left_out if span.trace_id not in failed.ids}
            spans = [span for span in spans if span.position not in dropped]
            cursor.sent_out_of_order += [span.position for span in left_out if span.position not in dropped]
        return spans

    def send_traces(self, trace_ids: set[str]) -> bool:
        """Send whatever these traces have not had sent, out of turn."""
        self._send_out_of_turn(trace_ids, lambda segment: True)
        return True

    def _send_out_of_turn(
        self, trace_ids: set[str], within: Callable[[Segment], bool], only_picked: bool = False
    ) -> None:
        if not trace_ids:
            return
        self._folder.advance_all(self.progress.covers)
        for segment, spans in find_traces(
            self._host, trace_ids, lambda each: self.progress.covers(each.name) and within(each)
        ):
            ends = {span.trace_id: span.position for span in sorted(spans, key=lambda span: span.position)}
            spans.sort(key=lambda span: (ends[span.trace_id], span.position))
            while spans:
                with self.progress.lock():
                    cursor = self.progress.cursor(segment.name)
                    already_sent = set(cursor.sent_out_of_order)
                    spans = [
                        span
                        for span in spans
                        if span.exported
                        and span.pending is None
                        and span.position not in already_sent
                        and (span.position >= cursor.next if is_picked(span, cursor.ratio) else not only_picked)
                    ]
                    unsent = first_batch(spans, self._images)
                    spans = spans[len(unsent) :]
                    outcome = self._send(segment, unsent, cursor)
                    cursor.sent_out_of_order += [span.position for span in unsent]
                    self.progress.save(segment.name, cursor)
                self._advance(len(unsent) - len(outcome.postponed))
                _raise_if_down(outcome)

    def postpone_rejected(self) -> None:
        """Have the spans that the backend refused tried again."""
        for segment in self._segments():
            if self.progress.cursor(segment.name).rejected:
                with self.progress.lock():
                    cursor = self.progress.cursor(segment.name)
                    cursor.postpone_rejected()
                    self.progress.save(segment.name, cursor)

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
            _raise_if_down(outcome)
        return True

    def _retry(self, segment: Segment) -> Outcome:
        with self.progress.lock(), contextlib.closing(self._open_batches(segment)) as batches:
            cursor = self.progress.cursor(segment.name)
            if not cursor.postponed:
                self.postponed_segments.discard(segment.name)
                return Outcome()
            batches.refresh()
            first = self._random.choice(cursor.postponed) if self._errors_in_a_row else cursor.postponed[0]
            batch = batches.batch(first)
            tried = {position for position in cursor.postponed if first <= position < batch.next}
            spans = [span for span in batch.spans if span.position in tried]
            since, cursor.postponed = cursor.postponed_at, sorted(set(cursor.postponed) - tried)
            outcome = self._send(segment, spans, cursor, is_retry=True)
            cursor.postponed_at = since
            self.progress.save(segment.name, cursor)
        self._advance(len(tried) - len(outcome.postponed))
        return outcome

    def _backend_for(self, segment: Segment, span: SpanRecord) -> "Backend":
        if segment.launch_id not in self._projects:
            default = span.resource.get(keys.SERVICE_NAME, keys.LIBRARY)
            self._projects[segment.launch_id] = self._host.run.name_project(segment.launch_id, default)
        project = self._projects[segment.launch_id]
        if project not in self._backends:
            self._backends[project] = self._build(self.progress.destination, project)
            self._backends[project].tell = self._tell  # type: ignore[method-assign,assignment]
        return self._backends[project]

    def _with_a_time(self, span: SpanRecord) -> SpanRecord:
        """Backends search and expire by time, so a span that was imported without one gets that of its run."""
        if span.start_ns != keys.UNKNOWN_TIME_NS:
            return span
        return replace(span, start_ns=self._run_started_ns, end_ns=self._run_started_ns)

    @functools.cached_property
    def _run_started_ns(self) -> int:
        return self.progress.host.run.started_ns

    def _send(self, segment: Segment, spans: list[SpanRecord], cursor: Cursor, is_retry: bool = False) -> Outcome:
        """Notes the outcome in the cursor. Raises, with the cursor unchanged, if the batch should come again whole."""
        if not spans:
            return Outcome()
        backend = self._backend_for(segment, spans[0])
        splits = is_retry or self._errors_in_a_row >= _ERRORS_BEFORE_SPLIT - 1
        outcome = deliver(backend, list(map(self._with_a_time, spans)), splits)
        if outcome.accepted or outcome.rejected:
            self._errors_in_a_row = 0
            self.progress.note(link=backend.link_template)
        elif outcome.error:
            is_outage = isinstance(outcome.error, Unavailable)
            if not is_outage:
                self._errors_in_a_row += 1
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
            self.progress.note(last_error=outcome.reason)
            self._tell(
                f"{self.progress.destination} rejected spans, which stay in the journal "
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
