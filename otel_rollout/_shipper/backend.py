"""What the shipper asks of an exporter, and how one bad span is kept from costing others."""

import dataclasses
import logging
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import orjson
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_rollout import _keys as keys
from otel_rollout._guard import warn_once
from otel_rollout._journal.records import SpanRecord, restore_numbers
from otel_rollout._journal.sdk_spans import to_readable, to_record
from otel_rollout._payload.encoder import Encoder
from otel_rollout._payload.secrets import redact

_UNCLEAR_FAILURES_BEFORE_SPLIT = 3
_SMALLEST_CUT = 16_000
log = logging.getLogger("otel_rollout")


class Unavailable(Exception):
    """The backend or its set-up is at fault: keep the spans and try again."""

    def __init__(self, message: str, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Refused(Exception):
    """The backend refused what a request held."""


class TooLarge(Refused):
    pass


@dataclasses.dataclass
class Rejected:
    count: int = 0
    reason: str = ""

    def __add__(self, other: "Rejected") -> "Rejected":
        return Rejected(self.count + other.count, other.reason or self.reason)


def describe(error: BaseException) -> str:
    text = str(error) if isinstance(error, Unavailable | Refused) else f"{type(error).__name__}: {error}"
    return redact(" ".join(text.split()))[:600]


def cut_to_fit(span: SpanRecord, limit: int) -> SpanRecord:
    """A copy of at most `limit` bytes, marked as cut. Its payloads are still valid JSON."""

    def shrink(value: Any, share: int) -> Any:
        return orjson.loads(Encoder(share).encode(value).encode())

    def shrink_payload(payload: bytes, share: int) -> bytes:
        return payload if len(payload) <= share else Encoder(share).encode(orjson.loads(payload)).encode()

    attributes, events = shrink(span.attributes, limit // 8), shrink(span.events, limit // 16)
    room = limit * 3 // 4
    input = shrink_payload(span.input, max(room // 2, room - len(span.output)))
    return dataclasses.replace(
        span,
        name=span.name[: limit // 200],
        message=span.message[: limit // 200],
        attributes={**restore_numbers(attributes), keys.CUT: True},
        events=[event for event in events if isinstance(event, dict) and isinstance(event.get("attributes"), dict)],
        input=input,
        output=shrink_payload(span.output, room - len(input)),
    )


class Backend(SpanExporter):
    """A SpanExporter that the shipper can also hand journal records, and that says why a request failed."""

    # Where a person can see a trace: a format string with {trace_id} and {span_id}.
    _link_template: str | None = None
    # The run's project, from the shipper. The backend's own variables beat it.
    _project: str | None = None
    _unclear_failures = 0
    _last_accepted: SpanRecord | None = None

    @abstractmethod
    def _send(self, spans: Sequence[SpanRecord]) -> Rejected:
        """Raise Unavailable or Refused where the cause is known."""

    @abstractmethod
    def _check(self) -> None:
        """Raise unless the backend would take a good span now."""

    def _tell(self, message: str) -> None:
        warn_once(message, message)

    def _deliver(self, spans: Sequence[SpanRecord]) -> Rejected:
        """Send, leaving out only spans that a working backend refuses."""
        try:
            rejected = self._send(spans)
        except Unavailable:
            raise
        except Refused as error:
            rejected = self._isolate(spans, error, self._check)
        except Exception as error:
            # An outage or a poisonous span? Only another span that does get through tells them apart.
            self._unclear_failures += 1
            if self._unclear_failures < _UNCLEAR_FAILURES_BEFORE_SPLIT:
                raise
            witness = self._last_accepted or spans[self._unclear_failures % len(spans)]
            rejected = self._isolate(spans, error, lambda: self._send([witness]))
        self._unclear_failures = 0
        if not rejected.count:
            self._last_accepted = min(spans, key=lambda span: span.payload_bytes)
        return rejected

    def _isolate(self, spans: Sequence[SpanRecord], error: Exception, prove_working: Callable[[], object]) -> Rejected:
        prove_working()
        parts = [spans[: len(spans) // 2], spans[len(spans) // 2 :]]
        if len(spans) == 1:
            if not isinstance(error, TooLarge) or spans[0].payload_bytes < _SMALLEST_CUT:
                return Rejected(1, describe(error))
            parts = [[cut_to_fit(spans[0], spans[0].payload_bytes // 2)]]
        rejected = Rejected()
        for part in parts:
            try:
                rejected += self._send(part)
            except Unavailable:
                raise
            except Exception as again:
                if isinstance(error, Refused) and not isinstance(again, Refused):
                    raise
                rejected += self._isolate(part, again, prove_working)
        return rejected

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        try:
            rejected = self._deliver([to_record(span) for span in spans]) if spans else Rejected()
        except Exception as error:
            rejected = Rejected(len(spans), describe(error))
        if rejected.count:
            log.warning("%s lost %d spans: %s", type(self).__name__, rejected.count, rejected.reason)
        return SpanExportResult.FAILURE if rejected.count else SpanExportResult.SUCCESS


class ThirdParty(Backend):
    """Any SpanExporter, which can say only that a batch failed."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter

    def _send(self, spans: Sequence[SpanRecord]) -> Rejected:
        if self._exporter.export([to_readable(span) for span in spans]) is SpanExportResult.FAILURE:
            raise RuntimeError(f"{type(self._exporter).__name__} reported a failure; see shipper.log in the run")
        return Rejected()

    def _check(self) -> None:
        """There is no way to ask a plain SpanExporter."""

    def shutdown(self) -> None:
        self._exporter.shutdown()
