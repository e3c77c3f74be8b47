"""An MLflow SQL store with no server, through the mlflow package."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from otel_rollout._export import Refused, SpanRecord, Unavailable, to_readable
from otel_rollout_exporters._shared.feedback import Feedback
from otel_rollout_exporters.mlflow._store import SOURCE, STAMP, assessment_id, require_active
from otel_rollout_exporters.mlflow._translate import INPUTS, OUTPUTS
from otel_rollout_exporters.mlflow.sqlite_lock import sqlite_file, sqlite_first_use

_CONTENT_ERRORS = ("INVALID_PARAMETER_VALUE",)
_DIALECTS = ("sqlite", "postgresql", "mysql", "mssql")


class Database:
    ui_url = "http://localhost:5000"

    def __init__(self, uri: str) -> None:
        if not uri.startswith(_DIALECTS):
            raise Unavailable(
                f"MLFLOW_TRACKING_URI must start with http://, https:// or one of {', '.join(_DIALECTS)}, "
                "such as sqlite:///mlflow.db"
            )
        self._uri = uri
        self._file = sqlite_file(uri)
        self._opened: Any = None

    @property
    def _store(self) -> Any:
        if self._opened is None:
            try:
                from mlflow.tracing.client import TracingClient
            except ImportError as error:
                raise Unavailable(f"a SQL tracking URI needs MLflow 3: pip install -U mlflow ({error})") from None
            self._connect_once()
            with sqlite_first_use(self._uri):
                self._opened = TracingClient(self._uri).store
        return self._opened

    def _connect_once(self) -> None:
        """MLflow would retry a dead database for minutes, and training's exit would wait for it."""
        if self._file is None:
            import sqlalchemy

            try:
                sqlalchemy.create_engine(self._uri, poolclass=sqlalchemy.NullPool).connect().close()
            except (sqlalchemy.exc.SQLAlchemyError, ImportError) as error:
                raise Unavailable(f"cannot open the database ({error}); check MLFLOW_TRACKING_URI") from None

    def find_or_create_experiment(self, name: str) -> str:
        store = self._store
        with sqlite_first_use(self._uri):
            found = store.get_experiment_by_name(name)
            return str(found.experiment_id if found else store.create_experiment(name))

    def check_experiment(self, experiment_id: str) -> None:
        found = self._store.get_experiment(experiment_id)
        require_active(found.name, found.lifecycle_stage)

    def check_access(self) -> None:
        if self._file is None or self._file.exists():
            self._store.search_experiments(max_results=1)
        else:
            folder = next(parent for parent in self._file.absolute().parents if parent.exists())
            probe = folder / f".{self._file.name}.probe"
            probe.touch()
            probe.unlink()

    def log_spans(self, experiment_id: str, spans: Sequence[SpanRecord]) -> None:
        from mlflow.exceptions import MlflowException

        try:
            self._store.log_spans(experiment_id, [_mlflow_span(span) for span in spans])
        except MlflowException as error:
            if "database is locked" in error.message or error.error_code == "TEMPORARILY_UNAVAILABLE":
                raise Unavailable(error.message) from None
            if error.error_code in _CONTENT_ERRORS:
                raise Refused(error.message) from None
            raise

    def stored_stamps(self, trace_ids: list[str]) -> dict[str, int]:
        return {
            assessment.assessment_id: int((assessment.metadata or {}).get(STAMP, 0))
            for info in self._store.batch_get_trace_infos(trace_ids)
            for assessment in info.assessments
        }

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

    def link_to_run(self, trace_ids: list[str], run_id: str) -> None:
        self._store.link_traces_to_run(trace_ids, run_id)


def _attribute_json(key: str, value: Any) -> str:
    if isinstance(value, str) and key in (INPUTS, OUTPUTS):
        return value
    if isinstance(value, str) and value[:1] in ("{", "["):  # as the server reads another library's JSON text
        with contextlib.suppress(ValueError):
            json.loads(value)
            return value
    return json.dumps(value, ensure_ascii=False)


def _mlflow_span(span: SpanRecord) -> Any:
    from mlflow.entities import Span

    span.attributes = {key: _attribute_json(key, value) for key, value in span.attributes.items()}
    span.attributes["mlflow.traceRequestId"] = json.dumps(f"tr-{span.trace_id}")
    return Span(to_readable(span))
