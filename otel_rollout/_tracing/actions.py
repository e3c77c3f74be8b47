"""Spans for pipeline actions, ours and qianfan's."""

import contextvars
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry.trace import SpanContext

from otel_rollout import _keys as keys
from otel_rollout._tracing.scope import leave
from otel_rollout._tracing.spans import OpenSpan, start_span

_running: contextvars.ContextVar[tuple[tuple[object, OpenSpan], ...]] = contextvars.ContextVar("actions", default=())


def span_of(action: object) -> OpenSpan | None:
    """The action's span, if this code runs inside it."""
    return next((span for running, span in _running.get() if running is action), None)


@contextmanager
def action_span(action: Any, kind: str, method: str, input: Any, previous: SpanContext | None) -> Iterator[OpenSpan]:
    span = start_span(
        getattr(action, "name", None) or type(action).__name__,
        kind,
        input={"input": input},
        attributes={keys.ACTION_ID: str(getattr(action, "id", "")) or None, keys.ACTION_METHOD: method},
        link=previous,
    )
    token = _running.set((*_running.get(), (action, span)))
    with span:
        try:
            yield span
        finally:
            leave(token)


def error_in(output: Any) -> Any:
    return output.get("error") if isinstance(output, Mapping) else None


def record_result(span: OpenSpan, output: Any) -> None:
    span.set_output(output)
    if isinstance(error := error_in(output), BaseException):
        span.record_error(error)
    elif error is not None:
        span.fail("ActionError", error if isinstance(error, str) else "the output has an error")


def record_event(span: OpenSpan, state: Any, message: Any, data: Any) -> None:
    content = {name: value for name, value in (("message", message or None), ("data", data)) if value is not None}
    span.add_event(str(getattr(state, "value", state)), {}, content)
