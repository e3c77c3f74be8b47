"""The base class of our exporters, and an adapter for any other SpanExporter."""

from abc import abstractmethod
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_rollout._base import keys
from otel_rollout._base.log import warn, warn_once
from otel_rollout._base.settings import read_settings
from otel_rollout._journal.span_record import SpanRecord
from otel_rollout._ship.errors import Rejected, describe
from otel_rollout._ship.length_limit import within_length_limit
from otel_rollout._ship.retry import Outcome, deliver
from otel_rollout._ship.sdk_spans import to_readable, to_record


class CurrentProject:
    """The project's name, for exporters that run in training. It is set while tracing is on in this process."""

    name: str | None = None
    default: str | None = None


class Backend(SpanExporter):
    """A SpanExporter that the shipper can also hand journal records, and that says why a request failed."""

    # Where a person can see a trace: a format string with {trace_id} and {span_id}.
    link_template: str | None = None
    # The run's project, from the shipper. The backend's own variables beat it.
    project: str | None = None
    # Whether a trace costs it much less in one request than in several. A backlog then goes trace by trace.
    prefers_whole_traces = False

    @abstractmethod
    def send(self, spans: Sequence[SpanRecord]) -> Rejected:
        """Raise Unavailable or Refused where the cause is known."""

    @abstractmethod
    def check(self) -> None:
        """Raise unless the backend would take a good span now."""

    def project_for(self, span: SpanRecord) -> str:
        """Inside an application it is the one that our shipper uses, so that spans from both meet in one trace."""
        named = self.project or CurrentProject.name or read_settings().project_name or CurrentProject.default
        return str(named or span.resource.get(keys.SERVICE_NAME) or keys.LIBRARY)

    def tell(self, message: str) -> None:
        """Give the user one line, once."""
        warn_once(message, message)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        outcome = deliver(self, [to_record(span) for span in spans], split_on_errors=True) if spans else Outcome()
        if lost := len(spans) - outcome.accepted:
            reason = describe(outcome.error) if outcome.error else outcome.reason
            warn(f"{type(self).__name__} lost {lost} spans: {reason}")
        return SpanExportResult.FAILURE if lost else SpanExportResult.SUCCESS


class ThirdParty(Backend):
    """Any SpanExporter, which can say only that a batch failed."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter

    def send(self, spans: Sequence[SpanRecord]) -> Rejected:
        readable = [to_readable(span) for span in within_length_limit(spans, self.tell)]
        if self._exporter.export(readable) is SpanExportResult.FAILURE:
            raise RuntimeError(f"{type(self._exporter).__name__} reported a failure; see shipper.log in the run")
        return Rejected()

    def check(self) -> None:
        """There is no way to ask a plain SpanExporter."""

    def shutdown(self) -> None:
        self._exporter.shutdown()
