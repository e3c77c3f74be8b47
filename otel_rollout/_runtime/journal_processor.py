"""The journal as a SpanProcessor: one write when a span starts, one when it ends."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.trace import SpanKind

from otel_rollout._base import keys
from otel_rollout._base.guard import guarded
from otel_rollout._base.launch import RunRef
from otel_rollout._base.interruptions import ignoring, is_interruption, reraise_interruption
from otel_rollout._journal.v1 import lines
from otel_rollout._journal.v1.lines import format_record
from otel_rollout._export.sdk_spans import filtered_status, plain_events, plain_links, take_payload
from otel_rollout._journal.v1.writer import OpenSegment, Writer
from otel_rollout._runtime.scope import scope_in
from otel_rollout._tracing.text_cache import DecodedText

if TYPE_CHECKING:
    from otel_rollout._runtime.run_writer import Recording
    from otel_rollout._runtime.session import Session

_Started = tuple["Recording", Writer, OpenSegment, bytes, str, dict[str, Any]]


def _attributes(span: Any) -> dict[str, Any]:
    # dict(span.attributes) would cost a Python call for each key.
    attributes: dict[str, Any] = span._attributes.copy()
    return attributes


class JournalProcessor(SpanProcessor):
    """With `rollouts_only` it watches the application's provider, and takes just the spans made inside rollouts."""

    def __init__(self, session: "Session", exported: bool = True, rollouts_only: bool = False) -> None:
        self._session = session
        self._exported = exported
        self._rollouts_only = rollouts_only
        self.started: dict[int, _Started] = {}

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        with guarded:
            scope = scope_in(parent_context)
            if self._session.closed or (self._rollouts_only and scope.rollout is None):
                return
            attributes = _attributes(span)
            as_given = attributes
            header: dict[str, Any] = {"name": span.name, "time": span.start_time}
            if keys.KIND not in attributes:
                if scope.muted:
                    return
                span.set_attributes(scope.attributes)
                as_given = _attributes(span)
                attributes = self._session.content_filter.attributes(attributes) | scope.attributes
                header["library"] = span.instrumentation_scope.name if span.instrumentation_scope else ""
            if span.kind is not SpanKind.INTERNAL:
                header["span_kind"] = span.kind.value
            if not self._exported:
                header["exported"] = False
            if span.parent is None and span.links:
                header["links"] = self._filtered(plain_links(span.links))
            parent_id = span.parent.span_id if span.parent else None
            span_id = span.context.span_id
            self.write_start(span.context.trace_id, span_id, parent_id, header, attributes, scope.run)
            if as_given is not attributes and (started := self.started.get(span_id)):
                self.started[span_id] = (*started[:5], as_given)

    def write_start(
        self,
        trace_id: int,
        span_id: int,
        parent_id: int | None,
        header: dict[str, Any],
        attributes: dict[str, Any],
        run: RunRef | None,
    ) -> None:
        if self._session.closed:
            return
        recording = self._session.recording(run)
        writer = recording.writer or recording.open()
        if writer is None:
            recording.count_drop()
            return
        sibling = None
        if parent_id is not None:
            header["parent"] = f"{parent_id:016x}"
            sibling = self.started.get(parent_id)
        ids = b"%032x%016x" % (trace_id, span_id)
        header["attributes"] = plain = attributes.copy()
        record = format_record(records.START, ids, header, take_payload(plain, keys.INPUT))
        segment = None
        try:
            segment = writer.hold(sibling[2] if sibling and sibling[1] is writer else None)
            self.started[span_id] = (recording, writer, segment, ids, header["name"], attributes)
            segment.append(record)
        except BaseException as error:
            if is_interruption(error) or not isinstance(error, OSError):
                # The caller will never get this span, so it must not stay open.
                writer.counts_are_exact, name = False, type(error).__qualname__
                ending = {keys.OUTCOME: "cancelled", keys.ERROR_TYPE: name}
                self.write_end(span_id, time.time_ns(), ending, {"status": records.STATUS_ERROR, "message": name})
                raise
            if segment:
                del self.started[span_id]
                writer.release(segment)
            recording.count_drop(error)

    def on_end(self, span: ReadableSpan) -> None:
        with guarded:
            if started := self.started.get(span.context.span_id):
                name, at_start = started[-2:]
                changed = {key: value for key, value in _attributes(span).items() if at_start.get(key) is not value}
                changed = self._session.content_filter.attributes(changed)
                self.write_end(span.context.span_id, span.end_time, changed, self._rare_fields(span, name))

    def write_end(
        self, span_id: int, end_ns: int | None, changed: dict[str, Any], rare_fields: dict[str, Any] | None = None
    ) -> None:
        """Safe to repeat. It finishes its work even when a signal handler raises in the middle of it."""
        try:
            self._write_end(span_id, end_ns, changed.copy(), rare_fields)
        except BaseException:
            if started := self.started.get(span_id):
                started[1].counts_are_exact = False
                self._write_end(span_id, end_ns, changed.copy(), rare_fields)
            raise

    def _write_end(
        self, span_id: int, end_ns: int | None, changed: dict[str, Any], rare_fields: dict[str, Any] | None
    ) -> None:
        started = self.started.get(span_id)
        if started is None or started[1].closed:
            self.started.pop(span_id, None)
            return
        recording, writer, segment, ids, _, _ = started
        input = take_payload(changed, keys.INPUT) if keys.INPUT in changed else b""
        output = take_payload(changed, keys.OUTPUT)
        job = self._session.decoder.jobs.get(span_id)
        # Readers look for "text_follows" at the very start of the header.
        header: dict[str, Any] = {"text_follows": True} if job else {}
        header["time"] = end_ns
        header["attributes"] = changed
        if rare_fields:
            header |= rare_fields
        try:
            segment.append(format_record(records.END, ids, header, input, output), 1)
        except OSError as error:
            reraise_interruption(error)
            recording.count_drop(error)
            job = None
        if self.started.pop(span_id, None) is None:  # another thread has ended it too
            writer.counts_are_exact = False
        elif job:
            job.listeners.append(_text_writer(writer, segment, ids))
        else:
            writer.release(segment)

    def _rare_fields(self, span: Any, name_at_start: str) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if span.name != name_at_start:
            fields["name"] = span.name
        if not span.status.is_unset:
            fields["status"] = span.status.status_code.value
            fields["message"] = filtered_status(span, self._session.content_filter)
        # The public `events` and `links` copy under a lock, even when there are none.
        if len(span._events):
            fields["events"] = self._filtered(plain_events(span.events))
        if len(span._links):
            fields["links"] = self._filtered(plain_links(span.links))
        return fields

    def _filtered(self, items: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [item | {"attributes": self._session.content_filter.attributes(item["attributes"])} for item in items]

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True


def _text_writer(writer: Writer, segment: OpenSegment, ids: bytes) -> Callable[[DecodedText], None]:
    def write(text: DecodedText) -> None:
        try:
            if not writer.closed:
                note = {"whole": True, "attributes": {keys.CUT: True}} if text.whole else {}
                with ignoring(OSError):  # the span and its ids are there; the next span's write reports the disk
                    segment.append(format_record(records.TEXT, ids, note, text.input, text.output))
        finally:
            writer.release(segment)

    return write
