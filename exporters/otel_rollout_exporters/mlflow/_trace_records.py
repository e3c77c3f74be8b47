"""Stores that do not make a whole trace from spans: Databricks, plug-ins' stores, and servers 3.4 and 3.5.

As MLflow's own client does, it writes each trace's record, and puts the spans in a file unless the store kept them.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from otel_rollout._ship.exporter_kit import SpanRecord, Unavailable
from otel_rollout_exporters._shared.http import in_batches
from otel_rollout_exporters.mlflow._claims import TRACES_PER_CLAIM, Claims
from otel_rollout_exporters.mlflow._client_store import ClientStore, mlflow_span, sorted_errors
from otel_rollout_exporters.mlflow._translate import ARTIFACT_LOCATION, describing_spans


class TraceRecords(ClientStore):
    def __init__(self, uri: str, sends_spans: bool, ui_url: str | None = None) -> None:
        super().__init__(uri, ui_url)
        self._sends_spans = sends_spans

    @functools.cached_property
    def _claims(self) -> Claims:
        return Claims(self._store)

    @sorted_errors()
    def log_spans(self, experiment_id: str, spans: Sequence[SpanRecord]) -> dict[str, int]:
        by_trace = defaultdict(list)
        for span in spans:
            by_trace[f"tr-{span.trace_id}"].append(span)
        for trace_ids in in_batches(list(by_trace), lambda each: 1, TRACES_PER_CLAIM):
            with self._claims.holding(experiment_id, trace_ids):
                for trace_id in trace_ids:
                    self._add_to_trace(experiment_id, trace_id, by_trace[trace_id])
        return {}

    def _add_to_trace(self, experiment_id: str, trace_id: str, spans: list[SpanRecord]) -> None:
        if self._sends_spans:
            self._offer_spans(experiment_id, spans)
        info = self._write_record(experiment_id, trace_id, spans)
        if info.tags.get("mlflow.trace.spansLocation") != "TRACKING_STORE":
            self._add_to_file(info, spans)

    def _offer_spans(self, experiment_id: str, spans: list[SpanRecord]) -> None:
        from mlflow.exceptions import MlflowException

        try:
            self._store.log_spans(experiment_id, [mlflow_span(span) for span in spans])
        except NotImplementedError:
            self._sends_spans = False
        except MlflowException as error:
            if error.error_code not in ("NOT_IMPLEMENTED", "ENDPOINT_NOT_FOUND") and "not supported" not in str(error):
                raise
            self._sends_spans = False

    def _trace_infos(self, trace_ids: list[str]) -> list[Any]:
        from mlflow.exceptions import MlflowException

        found = []
        for trace_id in trace_ids:
            try:
                found.append(self._store.get_trace_info(trace_id))
            except MlflowException as error:
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
                    raise
        return found

    def _write_record(self, experiment_id: str, trace_id: str, spans: list[SpanRecord]) -> Any:
        from mlflow.entities import TraceInfo, TraceLocation, TraceState

        found = self._trace_infos([trace_id])
        location, start_ms = TraceLocation.from_experiment_id(experiment_id), spans[0].start_ns // 10**6
        info = found[0] if found else TraceInfo(trace_id, location, start_ms, TraceState.IN_PROGRESS)
        info.trace_metadata.setdefault("mlflow.trace_schema.version", "3")
        if describing := describing_spans(spans, every_root=True):
            return self._describe(info, describing[trace_id])
        return info if found else self._store.start_trace(info)

    def _add_to_file(self, info: Any, spans: list[SpanRecord]) -> None:
        """The file is replaced as a whole, and a trace's spans come in several batches."""
        from mlflow.entities import TraceData
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
        from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

        # Not through the client, which looks for the file on the server that MLFLOW_TRACKING_URI names.
        location = add_databricks_profile_info_to_artifact_uri(info.tags[ARTIFACT_LOCATION], self._uri)
        files = get_artifact_repository(location, tracking_uri=self._uri)
        known = {span.span_id: span for span in self._spans_in(files)}
        known |= {span.span_id: mlflow_span(span) for span in spans}
        whole = TraceData(sorted(known.values(), key=lambda span: span.start_time_ns))
        files.upload_trace_data(json.dumps(whole.to_dict(), ensure_ascii=False))

    def _spans_in(self, files: Any) -> list[Any]:
        from mlflow.entities import TraceData
        from mlflow.exceptions import MlflowTraceDataNotFound

        # Elsewhere MLflow reports any failed download as a missing file, and we would then overwrite its spans.
        is_databricks = self._uri.startswith("databricks")
        if not is_databricks and not any(each.path == "traces.json" for each in files.list_artifacts()):
            return []
        try:
            return list(TraceData.from_dict(files.download_trace_data()).spans)
        except MlflowTraceDataNotFound as error:
            if is_databricks:
                return []
            raise Unavailable(f"a trace's file cannot be read ({error.__cause__})") from None
