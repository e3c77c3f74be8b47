"""An SDK span for when the journal is its only reader.

Building the SDK's locks, bounded lists and checks is a third of a span's cost, and few spans use them. They are built
on first use, so whoever gets the span from the OpenTelemetry API finds it whole.
"""

import time
from collections.abc import Sequence
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import Span, _Span
from opentelemetry.trace import Link, SpanContext, TraceFlags, get_current_span
from opentelemetry.trace.propagation import _SPAN_KEY

from otel_rollout._base.launch import RunRef
from otel_rollout._runtime.journal_processor import JournalProcessor
from otel_rollout._export.sdk_spans import plain_links
from otel_rollout._runtime.providers import PrivateIds

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_ids = PrivateIds()


class DeferredTracer:
    def __init__(self, tracer: Any, journal: JournalProcessor) -> None:
        self.stock = tracer
        self.journal = journal

    def start_span(
        self,
        name: str,
        context: Context,
        attributes: dict[str, Any],
        links: Sequence[Link],
        start_ns: int | None,
        run: RunRef | None,
    ) -> "DeferredSpan":
        """`attributes` must be valid already."""
        current = context.get(_SPAN_KEY)
        parent = current._context if type(current) is DeferredSpan else get_current_span(context).get_span_context()
        start_ns = time.time_ns() if start_ns is None else start_ns
        if parent.is_valid:
            trace_id, parent_id, state = parent.trace_id, parent.span_id, parent.trace_state
        else:
            trace_id, parent_id, state = _ids.generate_trace_id(), None, None
        span_id = _ids.generate_span_id()
        header: dict[str, Any] = {"name": name, "time": start_ns}
        if links:
            header["links"] = plain_links(links)

        span = object.__new__(DeferredSpan)
        span._name, span._start_time, span._end_time = name, start_ns, None
        span._context = SpanContext(trace_id, span_id, False, _SAMPLED, state)
        span._parent = None if parent_id is None else parent
        span.origin = (self, attributes, links)
        span.late_attributes = {}
        self.journal.write_start(trace_id, span_id, parent_id, header, attributes, run)
        return span


class DeferredSpan(Span):
    origin: tuple[DeferredTracer, dict[str, Any], Sequence[Link]]
    # Ours, set since the start. Once the span is built, this is where the SDK keeps all its attributes.
    late_attributes: dict[str, Any]
    _context: SpanContext
    is_built = False

    def __getattr__(self, name: str) -> Any:
        if not self.is_built and "origin" in vars(self):
            self._build()
        return object.__getattribute__(self, name)

    def _build(self) -> None:
        tracer, at_start, links = self.origin
        stock: Any = _Span(
            self._name,
            self._context,
            self._parent,
            tracer.stock.sampler,
            resource=tracer.stock.resource,
            links=links,
            span_processor=tracer.journal,
            limits=tracer.stock._span_limits,
            instrumentation_scope=tracer.stock._instrumentation_scope,
        )
        stock._attributes._dict = self.late_attributes
        # With setdefault two threads may do this at once, and it takes no lock that a fork could catch held.
        for key, value in at_start.items():
            self.late_attributes.setdefault(key, value)
        for key, value in vars(stock).items():
            vars(self).setdefault(key, value)
        self.is_built = True

    def end_unbuilt(self, end_ns: int | None) -> None:
        self._end_time = end_ns = time.time_ns() if end_ns is None else end_ns
        self.origin[0].journal.write_end(self._context.span_id, end_ns, self.late_attributes)
