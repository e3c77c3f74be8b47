"""What the exporter needs of MLflow, whether it is a server or a database."""

from collections.abc import Sequence
from typing import Protocol

from otel_rollout._ship.exporter_kit import SpanRecord, Unavailable
from otel_rollout_exporters._shared.feedback import Feedback

SOURCE = "otel_rollout"
STAMP = "annotated_ns"
TRACES_PER_CALL = 100


def assessment_ids(feedback: Feedback) -> tuple[str, str]:
    """The ids of the root's own value and of a late one. They differ, so that neither host overwrites the other's."""
    return "a-" + feedback.digest, "a-" + feedback.digest[::-1]


def assessment_id(feedback: Feedback) -> str:
    """The same for each resend, which therefore cannot make a duplicate."""
    own, late = assessment_ids(feedback)
    return late if feedback.stamp_ns else own


def require_active(name: str, lifecycle_stage: str) -> None:
    if lifecycle_stage == "deleted":
        raise Unavailable(
            f"the MLflow experiment {name!r} is deleted: restore it with `mlflow experiments restore`, "
            "or name another in MLFLOW_EXPERIMENT_NAME"
        )


class Store(Protocol):
    ui_url: str | None
    requests_in_flight: int

    def find_experiment(self, name: str) -> str | None: ...

    def find_or_create_experiment(self, name: str) -> str: ...

    def check_experiment(self, experiment_id: str) -> None: ...

    def check_takes_spans(self, experiment_id: str | None) -> None:
        """Raise if spans would not get in. It creates nothing."""

    def log_spans(self, experiment_id: str, spans: Sequence[SpanRecord]) -> dict[str, int]:
        """Takes translated spans, and may store their feedback. Returns `stored_stamps` of the traces it read back."""

    def stored_stamps(self, trace_ids: list[str]) -> dict[str, int]:
        """By assessment id."""

    def put_feedback(self, feedback: Feedback, exists: bool) -> None: ...

    def delete_feedback(self, trace_id: str, assessment_id: str) -> None: ...

    def link_to_run(self, trace_ids: list[str], run_id: str) -> None: ...
