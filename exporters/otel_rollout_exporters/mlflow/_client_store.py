"""Any store that the mlflow package can open."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
from collections.abc import Iterator, Sequence
from typing import Any

from otel_rollout._ship.exporter_kit import Refused, SpanRecord, Unavailable, describe, remember_credential, to_readable
from otel_rollout_exporters._shared.feedback import Feedback
from otel_rollout_exporters.mlflow._store import SOURCE, STAMP, assessment_id, require_active
from otel_rollout_exporters.mlflow._translate import (
    ARTIFACT_LOCATION,
    INPUTS,
    OUTPUTS,
    Description,
    described,
    describing_spans,
)

_CREDENTIAL_ERRORS = ("UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED")
_PASSING_ERRORS = ("TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED", "RESOURCE_EXHAUSTED", "ENDPOINT_NOT_FOUND")
# MLflow gives these no code of their own.
_PASSING_MESSAGES = ("database is locked", "failed with exception", "failed with timeout")


@contextlib.contextmanager
def sorted_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        code = getattr(error, "error_code", None)
        if code in _CREDENTIAL_ERRORS:
            raise Unavailable(f"MLflow's own client has credentials that were refused ({error})") from None
        if code in _PASSING_ERRORS or (code and any(text in str(error) for text in _PASSING_MESSAGES)):
            raise Unavailable(f"{error}; check MLFLOW_TRACKING_URI") from None
        if code == "INVALID_PARAMETER_VALUE":
            raise Refused(str(error)) from None
        raise


class ClientStore:
    requests_in_flight = 1

    def __init__(self, uri: str, ui_url: str | None) -> None:
        self.ui_url = ui_url
        self._uri = uri

    @staticmethod
    def is_installed() -> bool:
        return importlib.util.find_spec("mlflow") is not None

    def _open_client(self) -> Any:
        try:
            from mlflow.tracing.client import TracingClient
        except ImportError as error:
            raise Unavailable(f"this MLFLOW_TRACKING_URI needs MLflow 3: pip install -U mlflow ({error})") from None
        try:
            client = TracingClient(self._uri)
            credentials = client.store.get_host_creds() if hasattr(client.store, "get_host_creds") else None
        except Exception as error:
            raise Unavailable(f"MLflow cannot open MLFLOW_TRACKING_URI ({describe(error)})") from None
        for name in ("token", "password"):  # they may be from a file, and be echoed
            remember_credential(getattr(credentials, name, None))
        return client

    @functools.cached_property
    def _client(self) -> Any:
        return self._open_client()

    @functools.cached_property
    def _store(self) -> Any:
        return self._client.store

    @sorted_errors()
    def find_experiment(self, name: str) -> str | None:
        found = self._store.get_experiment_by_name(name)
        return str(found.experiment_id) if found else None

    @sorted_errors()
    def find_or_create_experiment(self, name: str) -> str:
        return self.find_experiment(name) or str(self._store.create_experiment(name))

    @sorted_errors()
    def check_experiment(self, experiment_id: str) -> None:
        try:
            found = self._store.get_experiment(experiment_id)
        except Exception as error:
            if getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST":
                raise Unavailable(f"{error}; check MLFLOW_EXPERIMENT_ID") from None
            raise
        require_active(found.name, found.lifecycle_stage)

    def check_takes_spans(self, experiment_id: str | None) -> None:
        """A store cannot be asked without writing to it."""

    @sorted_errors()
    def log_spans(self, experiment_id: str, spans: Sequence[SpanRecord]) -> dict[str, int]:
        self._store.log_spans(experiment_id, [mlflow_span(span) for span in spans])
        describing = describing_spans(spans, every_root=False)
        infos = self._trace_infos(list(describing)) if describing else []
        for info in infos:
            self._describe(info, describing[info.trace_id])
        return _stamps_in(infos)

    def _describe(self, info: Any, spans: list[SpanRecord]) -> Any:
        """Gives a trace's record what these spans say, unless it has that already."""
        from mlflow.entities import TraceState

        stored = Description(dict(info.tags), info.request_preview or "", info.response_preview or "")
        tags, request, response = described(stored, spans)
        if (tags, request) == (stored.tags, stored.request):
            return info
        for root in (span for span in spans if span.parent_id is None):
            info.state = TraceState.ERROR if root.failed else TraceState.OK
            info.request_time = root.start_ns // 10**6
            info.execution_duration = ((root.end_ns or root.start_ns) - root.start_ns) // 10**6
        info.request_preview, info.response_preview = request, response
        info.tags = {key: value for key, value in tags.items() if key != ARTIFACT_LOCATION}
        return self._store.start_trace(info)

    def _trace_infos(self, trace_ids: list[str]) -> list[Any]:
        return list(self._store.batch_get_trace_infos(trace_ids))

    @sorted_errors()
    def stored_stamps(self, trace_ids: list[str]) -> dict[str, int]:
        return _stamps_in(self._trace_infos(trace_ids))

    @sorted_errors()
    def put_feedback(self, feedback: Feedback, exists: bool) -> None:
        from mlflow import entities

        trace_id, metadata = f"tr-{feedback.trace_id}", {STAMP: str(feedback.stamp_ns)}
        source = entities.AssessmentSource("CODE", SOURCE)
        assessment = entities.Feedback(
            feedback.name, feedback.value, source=source, trace_id=trace_id, metadata=metadata
        )
        assessment.assessment_id = assessment_id(feedback)
        if exists:
            self._store.update_assessment(
                trace_id, assessment.assessment_id, feedback=assessment.feedback, metadata=metadata
            )
        else:
            self._store.create_assessment(assessment)

    @sorted_errors()
    def delete_feedback(self, trace_id: str, assessment_id: str) -> None:
        self._store.delete_assessment(trace_id, assessment_id)

    def link_to_run(self, trace_ids: list[str], run_id: str) -> None:
        self._store.link_traces_to_run(trace_ids, run_id)


def _stamps_in(infos: Sequence[Any]) -> dict[str, int]:
    return {each.assessment_id: int((each.metadata or {}).get(STAMP, 0)) for info in infos for each in info.assessments}


def _attribute_json(key: str, value: Any) -> str:
    if isinstance(value, str) and key in (INPUTS, OUTPUTS):
        return value
    if isinstance(value, str) and value[:1] in ("{", "["):  # as the server reads another library's JSON text
        with contextlib.suppress(ValueError):
            json.loads(value)
            return value
    return json.dumps(value, ensure_ascii=False)


def mlflow_span(span: SpanRecord) -> Any:
    from mlflow.entities import Span

    attributes = {key: _attribute_json(key, value) for key, value in span.attributes.items()}
    attributes["mlflow.traceRequestId"] = json.dumps(f"tr-{span.trace_id}")
    return Span(to_readable(dataclasses.replace(span, attributes=attributes)))
