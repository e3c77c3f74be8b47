"""One translation, and several ways to get it into MLflow."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from otel_rollout._ship.exporter_kit import (
    Backend,
    Refused,
    Rejected,
    SpanRecord,
    Unavailable,
    describe,
    keys,
    variable,
)
from otel_rollout_exporters._shared.feedback import Feedback, feedback_in
from otel_rollout_exporters._shared.side_by_side import send_side_by_side
from otel_rollout_exporters.mlflow._store import TRACES_PER_CALL, Store, assessment_id, assessment_ids
from otel_rollout_exporters.mlflow._translate import translate

_EXPERIMENT_HINT = "MLFLOW_EXPERIMENT_NAME"


@contextlib.contextmanager
def _blaming_the_experiment() -> Iterator[None]:
    """No span is at fault where the request held none."""
    try:
        yield
    except Refused as error:
        raise Unavailable(f"cannot open the experiment ({error}); check {_EXPERIMENT_HINT} and _ID") from None


class MlflowSpanExporter(Backend):
    """Makes each trace an MLflow trace, with verl's tags and with rewards as feedback.

    The constructor does no I/O and imports no MLflow. `tracking_uri` defaults to MLFLOW_TRACKING_URI, else
    sqlite:///mlflow.db. `experiment_name` defaults to MLFLOW_EXPERIMENT_NAME or _ID, else the project's name.
    """

    prefers_whole_traces = True

    def __init__(self, tracking_uri: str | None = None, experiment_name: str | None = None) -> None:
        self._uri = (tracking_uri or variable("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db").rstrip("/")
        self._experiment_name = experiment_name or variable("MLFLOW_EXPERIMENT_NAME")
        self._experiment_id = "" if self._experiment_name else variable("MLFLOW_EXPERIMENT_ID")

    @functools.cached_property
    def _store(self) -> Store:
        from otel_rollout_exporters.mlflow._connect import open_store

        return open_store(self._uri)

    def check(self) -> None:
        name = self._experiment_name or self.project or keys.LIBRARY
        if self._uri.startswith("databricks") and not (self._experiment_id or name.startswith("/")):
            raise Unavailable(f"Databricks names experiments by path: set {_EXPERIMENT_HINT}, such as /Shared/{name}")
        with _blaming_the_experiment():
            if experiment_id := self._experiment_id or self._store.find_experiment(name):
                self._store.check_experiment(experiment_id)
            self._store.check_takes_spans(experiment_id)

    def send(self, spans: Sequence[SpanRecord]) -> Rejected:
        with _blaming_the_experiment():
            if not self._experiment_id:
                name = self._experiment_name or self.project_for(spans[0])
                self._experiment_id = self._store.find_or_create_experiment(name)
            # Every time: MLflow takes spans for a deleted experiment, where nobody would see them.
            self._store.check_experiment(self._experiment_id)
        if ui_url := self._store.ui_url:
            page = f"{ui_url}/#/experiments/{self._experiment_id}/traces"
            self.link_template = page + "?selectedEvaluationId=tr-{trace_id}"
        send_side_by_side(self._put, spans, self._store.requests_in_flight)
        self._link_to_runs(spans)
        return Rejected()

    def _put(self, spans: Sequence[SpanRecord]) -> None:
        stamps = self._store.log_spans(self._experiment_id, [translate(span) for span in spans])
        wanted = feedback_in(spans)
        stamps |= self._stored_stamps([each for each in wanted if stamps.keys().isdisjoint(assessment_ids(each))])
        newer = [each for each in wanted if all(stamps.get(id, -1) < each.stamp_ns for id in assessment_ids(each))]
        for feedback in newer:
            self._store.put_feedback(feedback, exists=assessment_id(feedback) in stamps)
        # Read after writing, so that of two hosts with a value of one name, at least one sees both.
        stamps |= self._stored_stamps(newer)
        for feedback in wanted:
            own, late = assessment_ids(feedback)
            if own in stamps and late in stamps:
                self._store.delete_feedback(f"tr-{feedback.trace_id}", own)

    def _stored_stamps(self, wanted: Sequence[Feedback]) -> dict[str, int]:
        trace_ids = list({f"tr-{feedback.trace_id}" for feedback in wanted})
        stamps: dict[str, int] = {}
        for begin in range(0, len(trace_ids), TRACES_PER_CALL):
            stamps |= self._store.stored_stamps(trace_ids[begin : begin + TRACES_PER_CALL])
        return stamps

    def _link_to_runs(self, spans: Sequence[SpanRecord]) -> None:
        traces_by_run = defaultdict(list)
        for span in spans:
            if span.parent_id is None and (
                run_id := span.attributes.get(keys.MLFLOW_RUN_ID, variable("MLFLOW_RUN_ID"))
            ):
                traces_by_run[run_id].append(f"tr-{span.trace_id}")
        for run_id, trace_ids in traces_by_run.items():
            try:
                for begin in range(0, len(trace_ids), TRACES_PER_CALL):
                    self._store.link_to_run(trace_ids[begin : begin + TRACES_PER_CALL], run_id)
            except Exception as error:  # the run may be in another store; the traces themselves are in
                self.tell(f"traces could not be linked to the MLflow run {run_id}: {describe(error)}")
