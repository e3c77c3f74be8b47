"""Rewrites a span's attributes into the ones from which MLflow makes tags, types, inputs and previews."""

import contextlib
import dataclasses
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from otel_rollout._ship.exporter_kit import STATUS_OK, SpanRecord, fields_of, keys
from otel_rollout_exporters._shared.feedback import json_safe

INPUTS, OUTPUTS = "mlflow.spanInputs", "mlflow.spanOutputs"
TRACE_NAME, ARTIFACT_LOCATION = "mlflow.traceName", "mlflow.artifactLocation"
_TAG = "mlflow.traceTag."
_TAGGED = (*keys.IDENTITY, keys.KIND, keys.OUTCOME, keys.GROUP_ID, keys.TRIAL)
_SPAN_TYPES = {
    "rollout": "AGENT",
    "llm": "CHAT_MODEL",
    "tool": "TOOL",
    "reward": "EVALUATOR",
    "annotation": "EVALUATOR",
    "pipeline": "WORKFLOW",
    "run": "WORKFLOW",
    "step": "WORKFLOW",
    "action": "TASK",
    "trial": "TASK",
    "phase": "TASK",
    "metrics": "TASK",
}
_LABELLED = {"step": keys.STEP, "sample": keys.SAMPLE_INDEX, "rollout": keys.ROLLOUT_N}
_LABEL = re.compile(r"^\[(?:step|sample|rollout) .*?\](?: |$)")
_LATE_IDENTITY = "rollout.late_identity"
_MAX_NAME = 500
_MAX_TAG_KEY, _MAX_TAG_VALUE, _MAX_PREVIEW = 250, 4096, 1000
_NOT_IN_TAG_KEYS = re.compile(r"[^\w.\- :]|^\.+")


def _tag_value(value: Any) -> str:
    # str(), as verl wrote its tags: filters such as tags.validate = 'False' depend on it.
    return str(value).replace("\0", "\\0")[:_MAX_TAG_VALUE]


def _tags(root: SpanRecord) -> dict[str, str]:
    fields = fields_of(root.attributes) if root.kind == "rollout" else {}
    tags = {_NOT_IN_TAG_KEYS.sub("_", key)[:_MAX_TAG_KEY]: value for key, value in fields.items()}
    tags |= {key: root.attributes[key] for key in _TAGGED if key in root.attributes}
    return {key: _tag_value(value) for key, value in tags.items() if key and not key.startswith("mlflow.")}


def _root_tags(root: SpanRecord) -> dict[str, str]:
    own = {key.removeprefix(_TAG): value for key, value in root.attributes.items() if key.startswith(_TAG)}
    resource = {key: value for key, value in root.resource.items() if not key.startswith(("telemetry.sdk.", "mlflow."))}
    return {key[:_MAX_TAG_KEY]: _tag_value(value) for key, value in resource.items()} | own


def without_tags(span: SpanRecord) -> SpanRecord:
    """For a trace whose record has its tags already. From spans, the server stores them one query at a time."""
    attributes = {key: value for key, value in span.attributes.items() if not key.startswith(_TAG)}
    return dataclasses.replace(span, attributes=attributes, resource={})


def _preview(payload: Any, role: str) -> str:
    text = "" if payload is None else str(payload)
    with contextlib.suppress(ValueError, LookupError, TypeError):
        content = [each["content"] for each in orjson.loads(text)["messages"] if each["role"] == role][-1] or ""
        text = content if isinstance(content, str) else " ".join(each["text"] for each in content if "text" in each)
    return text


class Description(NamedTuple):
    """A trace's tags, and the request and the response in its row of MLflow's list."""

    tags: dict[str, str]
    request: str
    response: str


def describing_spans(spans: Sequence[SpanRecord], every_root: bool) -> dict[str, list[SpanRecord]]:
    """By MLflow's trace id, the spans that bear on a description."""
    found = defaultdict(list)
    for span in spans:
        if (span.parent_id is None and (every_root or span.kind == "rollout")) or span.late_identity:
            found[f"tr-{span.trace_id}"].append(span)
    return found


def described(stored: Description, spans: Sequence[SpanRecord]) -> Description:
    """`spans` are translated. A late identity is also kept in a tag of its own, since the root may arrive after it."""
    tags, request, response = stored
    request = _LABEL.sub("", request)
    late = orjson.loads(tags.get(_LATE_IDENTITY, "{}"))
    for span in spans:
        if span.parent_id is None:
            tags = tags | _root_tags(span)
            request = _preview(span.attributes.get(INPUTS), "user")
            response = _preview(span.attributes.get(OUTPUTS), "assistant")
        elif (stamp := span.attributes.get(keys.ANNOTATED_NS, 0)) >= late.get(keys.ANNOTATED_NS, 0):
            late |= {**span.late_identity, keys.ANNOTATED_NS: stamp}
    if late:
        tags = tags | {key: str(late[key]) for key in _TAGGED if key in late}
        tags[_LATE_IDENTITY] = orjson.dumps(late).decode()
    # The list has no room for tags, and hides the name, so the request is the one place for the identity.
    parts = [f"{word} {tags[key]}" for word, key in _LABELLED.items() if key in tags]
    request = (f"[{', '.join(parts)}] " if parts else "") + request
    request, response = (text.replace("\0", "\\0")[:_MAX_PREVIEW] for text in (request, response))
    return Description(tags, request.strip(), response)


def translate(span: SpanRecord) -> SpanRecord:
    name = span.name[:_MAX_NAME].replace("\0", "\\0")
    attributes = {key: json_safe(value) for key, value in span.attributes.items()}
    if span.kind:
        attributes["mlflow.spanType"] = _SPAN_TYPES.get(span.kind, "CHAIN")
    output = span.output or str(attributes.get(keys.METRICS) or attributes.pop(keys.CONFIG, "")).encode()
    for key, payload in ((INPUTS, span.input), (OUTPUTS, output)):
        if payload and payload != b"null":
            # The server decodes JSON text only for objects, arrays and strings, so other values go natively.
            attributes[key] = payload.decode() if payload[:1] in b'{["' else orjson.loads(payload)
    if span.parent_id is None:
        attributes |= {_TAG + key: value for key, value in (_tags(span) | {TRACE_NAME: name}).items()}
    # MLflow keeps a resource only as its trace's tags, and rewrites them for each batch. A rollout's are its root's.
    is_in_rollout = span.parent_id is not None and (keys.GROUP_ID in attributes or span.kind == "annotation")
    resource, status = {} if is_in_rollout else span.resource, span.status or STATUS_OK
    return dataclasses.replace(
        span, name=name, attributes=attributes, resource=resource, input=b"", output=b"", status=status
    )
