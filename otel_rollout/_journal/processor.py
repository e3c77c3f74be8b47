"""The journal as a SpanProcessor: one write when a span starts, one when it ends."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.trace import SpanKind

from otel_rollout import _keys as keys
from otel_rollout._guard import guarded
from otel_rollout._journal import records
from otel_rollout._journal.records import format_record
from otel_rollout._journal.sdk_spans import plain_events, plain_links, take_payload
from otel_rollout._journal.writer import OpenSegment, Writer
from otel_rollout._payload.secrets import MASK
from otel_rollout._tracing.scope import ATTRIBUTES_KEY, scope_in
from otel_rollout._tracing.token_text import DecodedText

if TYPE_CHECKING:
    from otel_rollout._recording import Recording
    from otel_rollout._session import Session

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
            attributes: Any = parent_context and parent_context.get(ATTRIBUTES_KEY)
            if attributes:
                span._attributes._dict.update(attributes)  # type: ignore[union-attr]
            else:
                attributes = _attributes(span)
            header: dict[str, Any] = {"name": span.name, "time": span.start_time, "attributes": attributes}
            if keys.KIND not in attributes:
                if scope.muted:
                    return
                span.set_attributes(scope.attributes)
                attributes.update(scope.attributes)
                self._mask(attributes)
                header["library"] = span.instrumentation_scope.name if span.instrumentation_scope else ""
            if span.kind is not SpanKind.INTERNAL:
                header["span_kind"] = span.kind.value
            if not self._exported:
                header["exported"] = False
            parent = span.parent
            sibling = None
            if parent is not None:
                header["parent"] = f"{parent.span_id:016x}"
                sibling = self.started.get(parent.span_id)
            elif span.links:
                header["links"] = plain_links(span.links)

            recording = self._session.recording(scope.run_id)
            writer = recording.writer or recording.open()
            if writer is None:
                recording.count_drop()
                return
            context = span.context
            ids = b"%032x%016x" % (context.trace_id, context.span_id)
            given_input = attributes.get(keys.INPUT)
            record = format_record(records.START, ids, header, take_payload(attributes, keys.INPUT))
            if given_input is not None:
                attributes[keys.INPUT] = given_input  # so that the end record sees it as unchanged
            segment = None
            try:
                segment = writer.hold(sibling[2] if sibling and sibling[1] is writer else None)
                segment.append(record)
            except OSError as error:
                if segment:
                    writer.release(segment)
                recording.count_drop(error)
            else:
                self.started[context.span_id] = (recording, writer, segment, ids, span.name, attributes)

    def on_end(self, span: ReadableSpan) -> None:
        with guarded:
            span_id = span.context.span_id
            started = self.started.pop(span_id, None)
            if started is None or started[1].closed:
                return
            recording, writer, segment, ids, name, at_start = started
            changed = {key: value for key, value in _attributes(span).items() if at_start.get(key) is not value}
            input = take_payload(changed, keys.INPUT) if keys.INPUT in changed else b""
            output = take_payload(changed, keys.OUTPUT)
            job = self._session.decoder.jobs.get(span_id)
            # Readers look for "text_follows" at the very start of the header.
            header: dict[str, Any] = {"text_follows": True} if job else {}
            header["time"] = span.end_time
            header["attributes"] = self._mask(changed)
            self._add_rare_fields(header, span, name)
            try:
                segment.append(format_record(records.END, ids, header, input, output))
                segment.count_end()
            except OSError as error:
                recording.count_drop(error)
                job = None
            if job:
                job.listeners.append(_text_writer(writer, segment, ids))
            else:
                writer.release(segment)

    def _add_rare_fields(self, header: dict[str, Any], span: Any, name_at_start: str) -> None:
        if span.name != name_at_start:
            header["name"] = span.name
        if not span.status.is_unset:
            header["status"] = span.status.status_code.value
            header["message"] = span.status.description or ""
        # The public `events` and `links` copy under a lock, even when there are none.
        if len(span._events):
            header["events"] = plain_events(span.events)
            for event in header["events"]:
                self._mask(event["attributes"])
        if len(span._links):
            header["links"] = plain_links(span.links)

    def _mask(self, attributes: dict[str, Any]) -> dict[str, Any]:
        secrets = self._session.encoder.secrets
        for key, value in attributes.items():
            if secrets[key] and secrets.hides(key, value) and not key.startswith(keys.REWARD):
                attributes[key] = MASK
        return attributes

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True


def _text_writer(writer: Writer, segment: OpenSegment, ids: bytes) -> Callable[[DecodedText], None]:
    def write(text: DecodedText) -> None:
        try:
            if not writer.closed:
                note = {"whole": True, "attributes": {keys.CUT: True}} if text.whole else {}
                segment.append(format_record(records.TEXT, ids, note, text.input, text.output))
        except OSError:
            pass  # the span and its ids are there; the next span's write reports the disk
        finally:
            writer.release(segment)

    return write
