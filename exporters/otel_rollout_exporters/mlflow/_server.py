"""An MLflow tracking server, over its OTLP and REST routes. It needs no mlflow package."""

import base64
import configparser
import time
from collections.abc import Sequence
from pathlib import Path

from otel_rollout._export import MASK, SpanRecord, variable, without_url_credentials
from otel_rollout_exporters._shared.feedback import Feedback
from otel_rollout_exporters._shared.http import Http
from otel_rollout_exporters._shared.protobuf import encode_requests
from otel_rollout_exporters.mlflow._store import SOURCE, STAMP, assessment_id, require_active

_EXPERIMENTS = "/api/2.0/mlflow/experiments"
_TRACES = "/api/3.0/mlflow/traces"
_MAX_SPAN_BYTES = 64 << 20


def _authorization() -> str | None:
    saved = configparser.ConfigParser(interpolation=None)
    saved.read(Path.home() / ".mlflow" / "credentials")
    username, password = (
        variable(name) or saved.get("mlflow", name, fallback="")
        for name in ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
    )
    if username and password:
        return "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()
    return f"Bearer {token}" if (token := variable("MLFLOW_TRACKING_TOKEN")) else None


class Server:
    def __init__(self, uri: str) -> None:
        self.ui_url = without_url_credentials(uri).replace(f"{MASK}@", "")
        self._http = http = Http(
            uri,
            float(variable("MLFLOW_HTTP_REQUEST_TIMEOUT") or 120),
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD or MLFLOW_TRACKING_TOKEN, "
            "and the server's --allowed-hosts",
            "MLFLOW_TRACKING_URI",
        )
        headers = {"Authorization": _authorization(), "X-MLFLOW-WORKSPACE": variable("MLFLOW_WORKSPACE")}
        http.session.headers.update({name: value for name, value in headers.items() if value})
        http.session.cert = variable("MLFLOW_TRACKING_CLIENT_CERT_PATH") or None
        insecure = variable("MLFLOW_TRACKING_INSECURE_TLS").lower() in ("true", "1")
        http.verify = variable("MLFLOW_TRACKING_SERVER_CERT_PATH") or not insecure

    def find_or_create_experiment(self, name: str) -> str:
        query = {"experiment_name": name}
        found = self._http.call("GET", f"{_EXPERIMENTS}/get-by-name", allow=[404], params=query)
        if found.status_code == 404:
            # 400 means that another host created it first.
            self._http.call("POST", f"{_EXPERIMENTS}/create", allow=[400], json={"name": name})
            found = self._http.call("GET", f"{_EXPERIMENTS}/get-by-name", params=query)
        return str(found.json()["experiment"]["experiment_id"])

    def check_experiment(self, experiment_id: str) -> None:
        found = self._http.call("GET", f"{_EXPERIMENTS}/get", params={"experiment_id": experiment_id}).json()
        require_active(found["experiment"]["name"], found["experiment"]["lifecycle_stage"])

    def check_access(self) -> None:
        self._http.call("POST", f"{_EXPERIMENTS}/search", json={"max_results": 1}).json()

    def log_spans(self, experiment_id: str, spans: Sequence[SpanRecord]) -> None:
        headers = {"Content-Type": "application/x-protobuf", "x-mlflow-experiment-id": experiment_id}
        for body in encode_requests(spans, _MAX_SPAN_BYTES):
            self._http.call("POST", "/v1/traces", data=body, headers=headers)

    def stored_stamps(self, trace_ids: list[str]) -> dict[str, int]:
        infos = self._http.call("POST", f"{_TRACES}/batchGetInfos", json={"trace_ids": trace_ids}).json()
        return {
            assessment["assessment_id"]: int(assessment.get("metadata", {}).get(STAMP, 0))
            for info in infos.get("trace_infos", [])
            for assessment in info.get("assessments", [])
        }

    def put_feedback(self, feedback: Feedback, exists: bool) -> None:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        assessment = {
            "assessment_id": assessment_id(feedback),
            "assessment_name": feedback.name,
            "trace_id": f"tr-{feedback.trace_id}",
            "source": {"source_type": "CODE", "source_id": SOURCE},
            "feedback": {"value": feedback.value},
            "metadata": {STAMP: str(feedback.stamp_ns)},
            "create_time": now,
            "last_update_time": now,
        }
        path = f"{_TRACES}/tr-{feedback.trace_id}/assessments"
        if exists:
            body = {"assessment": assessment, "update_mask": "feedback,metadata"}
            self._http.call("PATCH", f"{path}/{assessment_id(feedback)}", json=body)
        else:
            self._http.call("POST", path, json={"assessment": assessment})

    def link_to_run(self, trace_ids: list[str], run_id: str) -> None:
        body = {"trace_ids": trace_ids, "run_id": run_id}
        if self._http.call("POST", "/api/2.0/mlflow/traces/link-to-run", allow=[404], json=body).status_code == 404:
            raise LookupError(run_id)
