"""An MLflow tracking server, over its OTLP and REST routes."""

import re
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import requests

from otel_rollout._ship.exporter_kit import MASK, SpanRecord, Unavailable, keys, without_url_credentials
from otel_rollout_exporters._shared.feedback import Feedback, feedback_in
from otel_rollout_exporters._shared.http import Http, in_batches
from otel_rollout_exporters._shared.protobuf import EMPTY_REQUEST, encode_requests
from otel_rollout_exporters.mlflow._store import (
    SOURCE,
    STAMP,
    TRACES_PER_CALL,
    assessment_id,
    assessment_ids,
    require_active,
)
from otel_rollout_exporters.mlflow._translate import (
    ARTIFACT_LOCATION,
    Description,
    described,
    describing_spans,
    without_tags,
)

_EXPERIMENTS = "/api/2.0/mlflow/experiments"
_TRACES = "/api/3.0/mlflow/traces"
_MAX_SPAN_BYTES = 64 << 20
# The first server versions that can do each thing.
_TAKES_OTLP = (3, 4)
_READS_INFOS_IN_BATCHES = (3, 11)
_MAKES_TAGS_FROM_SPANS = (3, 13)
# It adds up the tokens of spans that arrive after their trace's record.
_COUNTS_TOKENS_LATER = (3, 19)
_KEPT_IF_LEFT_OUT = ("tags", "request_preview", "response_preview")
_NO_SUCH_EXPERIMENT = str(2**31 - 1)


def _timestamp(time_ns: int) -> str:
    seconds, milliseconds = divmod(time_ns // 10**6, 1000)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{milliseconds:03}Z"


def _assessment(feedback: Feedback) -> dict[str, Any]:
    now = _timestamp(time.time_ns())
    return {
        "assessment_id": assessment_id(feedback),
        "assessment_name": feedback.name,
        "trace_id": f"tr-{feedback.trace_id}",
        "source": {"source_type": "CODE", "source_id": SOURCE},
        "feedback": {"value": feedback.value},
        "metadata": {STAMP: str(feedback.stamp_ns)},
        "create_time": now,
        "last_update_time": now,
    }


def _description(info: dict[str, Any]) -> Description:
    return Description(info.get("tags", {}), info.get("request_preview", ""), info.get("response_preview", ""))


def _stamps_in(infos: Sequence[dict[str, Any]]) -> dict[str, int]:
    found = (assessment for info in infos for assessment in info.get("assessments", []))
    return {each["assessment_id"]: int(each.get("metadata", {}).get(STAMP, 0)) for each in found}


def _rollout_record(
    experiment_id: str, stored: dict[str, Any], root: SpanRecord, spans: list[SpanRecord]
) -> dict[str, Any]:
    """A trace's record, without the tags that are stored already, since the server keeps them."""
    tags, request, response = described(_description(stored), spans)
    duration_ms = max((root.end_ns or root.start_ns) // 10**6 - root.start_ns // 10**6, 0)
    return {
        "trace_id": f"tr-{root.trace_id}",
        "trace_location": {"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": experiment_id}},
        "request_time": _timestamp(root.start_ns),
        "execution_duration": f"{duration_ms / 1000:.3f}s",
        "state": "ERROR" if root.failed else "OK",
        "request_preview": request,
        "response_preview": response,
        "tags": dict(tags.items() - stored.get("tags", {}).items()),
    }


class Server:
    # Measured in docs/design/performance.md: a second request helps, and more do not.
    requests_in_flight = 2

    def __init__(self, http: Http) -> None:
        self.ui_url: str | None = without_url_credentials(http.base_url).replace(f"{MASK}@", "")
        self._http = http
        answer = http.call("GET", "/version", allow=[403, 404])
        found = re.fullmatch(r"(\d+)\.(\d+)\S*", answer.text.strip())
        self.version_text = found[0] if found else "of unknown version"
        # A gateway may pass on only the API's routes. What the oldest of these servers needs works with all.
        self.version = (int(found[1]), int(found[2])) if found else (3, 6)
        if self.version < _TAKES_OTLP:
            raise Unavailable(
                f"the server runs MLflow {self.version_text}, which cannot take traces over OTLP: "
                "upgrade it to 3.4 or later with `pip install -U mlflow`"
            )

    def find_experiment(self, name: str) -> str | None:
        found = self._http.call("GET", f"{_EXPERIMENTS}/get-by-name", allow=[404], params={"experiment_name": name})
        if found.status_code == 404 and "RESOURCE_DOES_NOT_EXIST" not in found.text:
            raise self._http.failure(found)
        return str(found.json()["experiment"]["experiment_id"]) if found.ok else None

    def find_or_create_experiment(self, name: str) -> str:
        if experiment_id := self.find_experiment(name):
            return experiment_id
        # 400 may mean that another host created it first.
        created = self._http.call("POST", f"{_EXPERIMENTS}/create", allow=[400], json={"name": name})
        if experiment_id := self.find_experiment(name):
            return experiment_id
        raise self._http.failure(created)

    def check_experiment(self, experiment_id: str) -> None:
        found = self._http.call("GET", f"{_EXPERIMENTS}/get", allow=[404], params={"experiment_id": experiment_id})
        if not found.ok:
            raise Unavailable(f"there is no MLflow experiment with the id {experiment_id}; check MLFLOW_EXPERIMENT_ID")
        require_active(found.json()["experiment"]["name"], found.json()["experiment"]["lifecycle_stage"])

    def check_takes_spans(self, experiment_id: str | None) -> None:
        # Only a request with a span reaches the store. This one cannot be kept, and is expected to fail.
        probe = SpanRecord("0" * 31 + "1", "0" * 15 + "1", None, "probe", 1, 1, {}, {})
        self._post_spans(_NO_SUCH_EXPERIMENT, next(encode_requests([probe])))
        if experiment_id and not (answer := self._post_spans(experiment_id, EMPTY_REQUEST)).ok:
            raise self._http.failure(answer)

    def _post_spans(self, experiment_id: str, body: bytes) -> requests.Response:
        """Raises if the server takes no spans at all. Other failures are the caller's to judge."""
        headers = {"Content-Type": "application/x-protobuf", "x-mlflow-experiment-id": experiment_id}
        answer = self._http.call("POST", "/v1/traces", allow=range(400, 502), data=body, headers=headers)
        if answer.status_code == 405 or (answer.status_code == 404 and "error_code" not in answer.text):
            raise Unavailable(
                "the server has no /v1/traces, as under gunicorn or waitress or behind a proxy that hides it: "
                "start `mlflow server` without --gunicorn-opts and --waitress-opts"
            )
        if answer.status_code == 501:
            raise Unavailable(
                "the server's store cannot take traces: start it with a SQL store, such as "
                "--backend-store-uri sqlite:///mlflow.db"
            )
        return answer

    def log_spans(self, experiment_id: str, spans: Sequence[SpanRecord]) -> dict[str, int]:
        describing = describing_spans(spans, every_root=self.version < _MAKES_TAGS_FROM_SPANS)
        written = self._write_rollouts(experiment_id, spans) if self.version >= _COUNTS_TOKENS_LATER else set()
        spans = [without_tags(span) if f"tr-{span.trace_id}" in written else span for span in spans]
        for body in encode_requests(spans, _MAX_SPAN_BYTES):
            if not (answer := self._post_spans(experiment_id, body)).ok:
                raise self._http.failure(answer)
        stamps: dict[str, int] = {}
        for trace_ids in in_batches(list(describing), lambda each: 1, TRACES_PER_CALL):
            # Also those just written, which another host may have moved to a later step.
            stamps |= _stamps_in(infos := self._trace_infos(trace_ids))
            for info in infos:
                self._describe(info, describing[info["trace_id"]])
        return stamps

    def _write_rollouts(self, experiment_id: str, spans: Sequence[SpanRecord]) -> set[str]:
        """One request gives a rollout its tags, its previews and all its new feedback. Returns the roots' traces."""
        describing, feedback = describing_spans(spans, every_root=False), defaultdict(list)
        roots = {id: span for id, its_spans in describing.items() for span in its_spans if span.parent_id is None}
        for each in feedback_in(spans):
            feedback[f"tr-{each.trace_id}"].append(each)
        # Only a late value can undo a newer one, so only its trace is read first.
        annotated = {f"tr-{span.trace_id}" for span in spans if span.kind == "annotation"}
        several = [id for id, its_feedback in feedback.items() if len(its_feedback) > 1 and id not in roots]
        for trace_ids in in_batches([*roots, *several], lambda each: 1, TRACES_PER_CALL):
            infos = {info["trace_id"]: info for info in self._existing_infos(list(annotated.intersection(trace_ids)))}
            for id in trace_ids:
                stored = infos.get(id, {})
                known = {each["assessment_id"] for each in stored.get("assessments", [])}
                new = [_assessment(each) for each in feedback[id] if known.isdisjoint(assessment_ids(each))]
                if id in roots:
                    record = _rollout_record(experiment_id, stored, roots[id], describing[id])
                elif len(new) > 1 and keys.KIND in stored.get("tags", {}):  # its root is in, so the rest is final
                    record = {key: value for key, value in stored.items() if key not in _KEPT_IF_LEFT_OUT}
                else:
                    continue
                self._http.call("POST", _TRACES, json={"trace": {"trace_info": record | {"assessments": new}}})
        return set(roots)

    def _describe(self, info: dict[str, Any], spans: list[SpanRecord]) -> None:
        """The request replaces the trace's record, so it repeats all that the server has there."""
        stored = _description(info)
        tags, request, response = described(stored, spans)
        if (tags, request) != (stored.tags, stored.request):
            tags.pop(ARTIFACT_LOCATION, None)
            # Newer servers keep the feedback that is not repeated, and another host may have just changed some.
            if self.version >= _COUNTS_TOKENS_LATER:
                info.pop("assessments", None)
            info |= {"tags": tags, "request_preview": request, "response_preview": response}
            self._http.call("POST", _TRACES, json={"trace": {"trace_info": info}})

    def _trace_infos(self, trace_ids: list[str]) -> list[dict[str, Any]]:
        if self.version < _READS_INFOS_IN_BATCHES or len(trace_ids) == 1:
            return [self._http.call("GET", f"{_TRACES}/{each}").json()["trace"]["trace_info"] for each in trace_ids]
        return self._existing_infos(trace_ids)

    def _existing_infos(self, trace_ids: list[str]) -> list[dict[str, Any]]:
        if not trace_ids:
            return []
        answer = self._http.call("POST", f"{_TRACES}/batchGetInfos", json={"trace_ids": trace_ids})
        return list(answer.json().get("trace_infos", []))

    def stored_stamps(self, trace_ids: list[str]) -> dict[str, int]:
        return _stamps_in(self._trace_infos(trace_ids))

    def put_feedback(self, feedback: Feedback, exists: bool) -> None:
        assessment = _assessment(feedback)
        path = f"{_TRACES}/tr-{feedback.trace_id}/assessments"
        if exists:
            body = {"assessment": assessment, "update_mask": "feedback,metadata"}
            self._http.call("PATCH", f"{path}/{assessment_id(feedback)}", json=body)
        else:
            self._http.call("POST", path, json={"assessment": assessment})

    def delete_feedback(self, trace_id: str, assessment_id: str) -> None:
        self._http.call("DELETE", f"{_TRACES}/{trace_id}/assessments/{assessment_id}", allow=[404], json={})

    def link_to_run(self, trace_ids: list[str], run_id: str) -> None:
        body = {"trace_ids": trace_ids, "run_id": run_id}
        if self._http.call("POST", "/api/2.0/mlflow/traces/link-to-run", allow=[404], json=body).status_code == 404:
            raise LookupError(run_id)
