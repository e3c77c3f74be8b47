"""OTLP's JSON form, with one request on each line, as a Collector's file exporter writes it."""

import base64
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_rollout._base import keys
from otel_rollout._importing.files import Reading, json_lines
from otel_rollout._importing.rollouts import Privacy
from otel_rollout._journal.span_record import SpanRecord, restore_numbers
from otel_rollout._messages.foreign_spans import attributes_in_our_terms

_ID_DIGITS = {"traceId": 32, "spanId": 16, "parentSpanId": 16}
_IS_REMOTE = 0x200


def _check_ids(holder: dict[str, Any]) -> None:
    for key, digits in _ID_DIGITS.items():
        if (holder.get(key) or key != "parentSpanId") and not re.fullmatch(
            f"[0-9a-fA-F]{{{digits}}}", holder.get(key, "")
        ):
            raise ValueError(f"a {key} is not {digits} hex digits")


def _value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return list(map(_value, value.array_value.values))
    if kind == "kvlist_value":
        return _attributes(value.kvlist_value.values)
    return value.bytes_value.hex() if kind == "bytes_value" else kind and getattr(value, kind)


def _attributes(pairs: Any) -> dict[str, Any]:
    return {pair.key: value for pair in pairs if (value := _value(pair.value)) is not None}


def _hex(read_as_base64: bytes) -> str:
    """OTLP's JSON writes ids in hex, where protobuf's parser expects base64. Both are whole groups of four."""
    return base64.b64encode(read_as_base64).decode().lower()


def _extras(span: Any) -> dict[str, Any]:
    found = {"trace_state": span.trace_state, "remote_parent": bool(span.flags & _IS_REMOTE)}
    return {name: value for name, value in found.items() if value}


def _payload(attributes: dict[str, Any], key: str, privacy: Privacy) -> bytes:
    if not isinstance(text := attributes.pop(key, None), str):
        return b""
    try:
        return privacy.payload(orjson.loads(text), attributes)
    except ValueError:  # a limit on an attribute's length has cut it
        attributes[keys.CUT] = True
        return privacy.payload(f"{text}[cut: before it was imported]", attributes)


def _record(span: Any, scope: Any, resource: dict[str, Any], privacy: Privacy) -> SpanRecord:
    def filtered(pairs: Any) -> dict[str, Any]:
        return privacy.filter.attributes(_attributes(pairs))

    attributes, is_ours = _attributes(span.attributes), scope.name == keys.LIBRARY
    payloads = [_payload(attributes, key, privacy) if is_ours else b"" for key in (keys.INPUT, keys.OUTPUT)]
    attributes |= {} if keys.KIND in attributes else attributes_in_our_terms(attributes)
    times = (span.start_time_unix_nano, span.end_time_unix_nano)
    if max(times) >= 2**63:
        raise ValueError("a span's time is too large to be nanoseconds since 1970")
    start_ns, end_ns = times if all(times) else (keys.UNKNOWN_TIME_NS, keys.UNKNOWN_TIME_NS)
    return SpanRecord(
        *(_hex(span.trace_id), _hex(span.span_id), _hex(span.parent_span_id) or None, span.name, start_ns, end_ns),
        restore_numbers(privacy.filter.attributes(attributes)),
        resource,
        payloads[0],
        payloads[1],
        span.status.code if span.status.code in (1, 2) else 0,
        str(privacy.filter.text(span.status.message)),
        [
            {"name": each.name, "time": each.time_unix_nano, "attributes": filtered(each.attributes)}
            for each in span.events
        ],
        [
            {"ids": (_hex(each.trace_id), _hex(each.span_id)), "attributes": filtered(each.attributes)}
            for each in span.links
        ],
        # OTLP counts the kinds from 1.
        span.kind - 1 if 1 <= span.kind <= 5 else 0,
        scope.name,
        extras=_extras(span) | ({"library_version": scope.version} if scope.version else {}),
    )


def _records(privacy: Privacy, line: dict[str, Any]) -> list[SpanRecord]:
    if "resourceSpans" not in line and not line.keys() & {"resourceMetrics", "resourceLogs"}:
        raise ValueError("it has no resourceSpans")
    try:
        request = json_format.ParseDict(line, ExportTraceServiceRequest(), ignore_unknown_fields=True)
        scopes = [scope for each in line.get("resourceSpans", ()) for scope in each.get("scopeSpans", ())]
        for span in (span for scope in scopes for span in scope.get("spans", ())):
            for holder in (span, *span.get("links", ())):
                _check_ids(holder)
    except (json_format.ParseError, TypeError, AttributeError) as error:
        raise ValueError(f"it is not OTLP ({str(error)[:200]})") from None
    return [
        _record(span, scoped.scope, resource, privacy)
        for each in request.resource_spans
        for resource in [_attributes(each.resource.attributes)]
        for scoped in each.scope_spans
        for span in scoped.spans
    ]


def otlp_spans(path: Path, privacy: Privacy, reading: Reading) -> Iterator[SpanRecord]:
    return (span for spans in json_lines(path, reading, functools.partial(_records, privacy)) for span in spans)
