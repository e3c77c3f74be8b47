"""What the shipper asks of an exporter, and how one bad span is kept from costing others."""

import dataclasses
import logging
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import orjson
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_rollout._base import keys
from otel_rollout._base.guard import warn_once
from otel_rollout._base.interruptions import reraise_interruption
from otel_rollout._journal.v1.lines import SpanRecord, restore_numbers
from otel_rollout._export.sdk_spans import to_readable, to_record
from otel_rollout._payload.encoder import Encoder
from otel_rollout._payload.secrets import redact

_SPARE_FAILURES = 4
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


@dataclasses.dataclass
class Outcome:
    """What became of one batch."""

    accepted: int = 0
    # Each request in which spans were refused, with how many. A partial rejection does not say which they were.
    refusals: list[tuple[int, Sequence[SpanRecord]]] = dataclasses.field(default_factory=list)
    reason: str = ""
    # Neither accepted nor refused, because of `error`.
    postponed: list[SpanRecord] = dataclasses.field(default_factory=list)
    error: Exception | None = None

    @property
    def rejected(self) -> int:
        return sum(count for count, _ in self.refusals)


def describe(error: BaseException) -> str:
    text = str(error) if isinstance(error, Unavailable | Refused) else f"{type(error).__name__}: {error}"
    return redact(" ".join(text.split()))[:600]


def cut_to_fit(span: SpanRecord, limit: int) -> SpanRecord:
    """A copy of at most `limit` bytes, marked as cut. Its payloads are still valid JSON."""

    def shrink(value: Any, share: int) -> Any:
        return orjson.loads(Encoder(share, quiet=True, hurried=False).encode(value).encode())

    def shrink_payload(payload: bytes, share: int) -> bytes:
        return (
            payload
            if len(payload) <= share
            else Encoder(share, quiet=True, hurried=False).encode(orjson.loads(payload)).encode()
        )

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

    @abstractmethod
    def _send(self, spans: Sequence[SpanRecord]) -> Rejected:
        """Raise Unavailable or Refused where the cause is known."""

    @abstractmethod
    def _check(self) -> None:
        """Raise unless the backend would take a good span now."""

    def _tell(self, message: str) -> None:
        warn_once(message, message)

    def _deliver(self, spans: Sequence[SpanRecord], split_on_errors: bool) -> Outcome:
        """Send, halving a refused request until the bad span is alone.

        A server error may be an outage or one span that crashes the backend, and nothing tells them apart for sure.
        So it never rejects a span. With `split_on_errors` the spans beside such a one still get through.
        """
        outcome, parts = Outcome(), [spans]
        patience = errors_left = len(spans).bit_length() + _SPARE_FAILURES if split_on_errors else 1
        while parts and errors_left:
            part = parts.pop()
            try:
                parts += self._send_or_split(part, outcome)
                errors_left = patience
            except Exception as error:
                reraise_interruption(error)
                outcome.error = error
                errors_left = 0 if isinstance(error, Unavailable) else errors_left - 1
                if errors_left and len(part) > 1:
                    parts += _halves(part)
                else:
                    outcome.postponed += part
        outcome.postponed += [span for part in parts for span in part]
        return outcome

    def _send_or_split(self, part: Sequence[SpanRecord], outcome: Outcome) -> list[Sequence[SpanRecord]]:
        """Returns the smaller requests to try in place of a refused one."""
        try:
            rejected = self._send(part)
        except Refused as error:
            self._check()  # a backend that refuses everything is at fault itself
            if len(part) > 1:
                return _halves(part)
            if isinstance(error, TooLarge) and part[0].payload_bytes >= _SMALLEST_CUT:
                return [[cut_to_fit(part[0], part[0].payload_bytes // 2)]]
            rejected = Rejected(1, describe(error))
        if count := min(max(rejected.count, 0), len(part)):
            outcome.refusals.append((count, part))
            outcome.reason = redact(rejected.reason)
        outcome.accepted += len(part) - count
        return []

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        outcome = self._deliver([to_record(span) for span in spans], split_on_errors=True) if spans else Outcome()
        if lost := len(spans) - outcome.accepted:
            reason = describe(outcome.error) if outcome.error else outcome.reason
            log.warning("%s lost %d spans: %s", type(self).__name__, lost, reason)
        return SpanExportResult.FAILURE if lost else SpanExportResult.SUCCESS


def _halves(spans: Sequence[SpanRecord]) -> list[Sequence[SpanRecord]]:
    """The first half comes last, where a stack hands it out first."""
    return [spans[len(spans) // 2 :], spans[: len(spans) // 2]]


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
