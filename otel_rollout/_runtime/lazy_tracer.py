"""Starts spans without the SDK's tracer, for when the journal is their only reader."""

import time
from collections.abc import Sequence
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import Link, SpanContext, TraceFlags, Tracer, get_current_span

from otel_rollout._base.launch import RunRef
from otel_rollout._export.sdk_spans import context_extras, plain_links
from otel_rollout._runtime.journal_processor import JournalProcessor
from otel_rollout._runtime.otel_private import SPAN_KEY, LazySpan
from otel_rollout._runtime.providers import PrivateIds

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_ids = PrivateIds()


class LazyTracer:
    def __init__(self, tracer: Tracer, journal: JournalProcessor) -> None:
        self._stock = tracer
        self._journal = journal

    def start_span(
        self,
        name: str,
        context: Context,
        attributes: dict[str, Any],
        links: Sequence[Link],
        start_ns: int | None,
        run: RunRef | None,
    ) -> LazySpan:
        """`attributes` must be valid already."""
        current = context.get(SPAN_KEY)
        parent = (current if type(current) is LazySpan else get_current_span(context)).get_span_context()
        assert parent is not None
        start_ns = time.time_ns() if start_ns is None else start_ns
        if parent.is_valid:
            trace_id, parent_id, state = parent.trace_id, parent.span_id, parent.trace_state
        else:
            trace_id, parent_id, state = _ids.generate_trace_id(), None, None
        span_id = _ids.generate_span_id()
        header: dict[str, Any] = {"name": name, "time": start_ns}
        if links:
            header["links"] = plain_links(links)
        own, origin = (
            SpanContext(trace_id, span_id, False, _SAMPLED, state),
            (self._stock, self._journal, attributes, links),
        )
        if parent_id is not None and (parent.is_remote or state):
            header["extras"] = context_extras(own, parent)
        span = LazySpan.started(name, own, None if parent_id is None else parent, start_ns, origin)
        self._journal.write_start(trace_id, span_id, parent_id, header, attributes, run)
        return span
