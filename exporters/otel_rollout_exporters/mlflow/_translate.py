"""Rewrites a span's attributes into the ones from which MLflow makes tags, types, inputs and previews."""

import contextlib
import dataclasses
import re
from typing import Any

import orjson

from otel_rollout._export import STATUS_OK, SpanRecord, fields_of, keys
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
_MAX_NAME = 500
_MAX_TAG_KEY, _MAX_TAG_VALUE, _MAX_PREVIEW = 250, 4096, 1000
_NOT_IN_TAG_KEYS = re.compile(r"[^\w.\- :]|^\.+")


def _tags(root: SpanRecord) -> dict[str, str]:
    fields = fields_of(root.attributes) if root.kind == "rollout" else {}
    tags = {_NOT_IN_TAG_KEYS.sub("_", key)[:_MAX_TAG_KEY]: value for key, value in fields.items()}
    tags |= {key: root.attributes[key] for key in _TAGGED if key in root.attributes}
    # str(), as verl wrote its tags: filters such as tags.validate = 'False' depend on it.
    return {
        key: str(value).replace("\0", "\\0")[:_MAX_TAG_VALUE]
        for key, value in tags.items()
        if key and not key.startswith("mlflow.")
    }


def tags_of(root: SpanRecord) -> dict[str, str]:
    """For a store that does not read them from a translated root by itself."""
    own = {key.removeprefix(_TAG): value for key, value in root.attributes.items() if key.startswith(_TAG)}
    return {key: str(value) for key, value in root.resource.items() if not key.startswith("telemetry.sdk.")} | own


def _preview(payload: Any, role: str) -> str:
    text = "" if payload is None else str(payload)
    with contextlib.suppress(ValueError, LookupError, TypeError):
        content = [each["content"] for each in orjson.loads(text)["messages"] if each["role"] == role][-1] or ""
        text = content if isinstance(content, str) else " ".join(each["text"] for each in content if "text" in each)
    return text


def previews_of(root: SpanRecord) -> tuple[str, str]:
    """The request and the response in a row of MLflow's list, from a translated root."""
    # The list has no room for tags, and hides the name, so the request is the one place for the identity.
    parts = [f"{word} {root.attributes[key]}" for word, key in _LABELLED.items() if key in root.attributes]
    label = f"[{', '.join(parts)}] " if parts else ""
    request = label + _preview(root.attributes.get(INPUTS), "user")
    response = _preview(root.attributes.get(OUTPUTS), "assistant")
    return request.replace("\0", "\\0")[:_MAX_PREVIEW].strip(), response.replace("\0", "\\0")[:_MAX_PREVIEW]


def translate(span: SpanRecord) -> SpanRecord:
    name = span.name[:_MAX_NAME].replace("\0", "\\0")
    attributes = {key: json_safe(value) for key, value in span.attributes.items()}
    if span.kind:
        attributes["mlflow.spanType"] = _SPAN_TYPES.get(span.kind, "CHAIN")
    output = span.output or str(attributes.get(keys.METRICS, "")).encode()
    for key, payload in ((INPUTS, span.input), (OUTPUTS, output)):
        if payload and payload != b"null":
            # The server decodes JSON text only for objects, arrays and strings, so other values go natively.
            attributes[key] = payload.decode() if payload[:1] in b'{["' else orjson.loads(payload)
    if span.parent_id is None:
        attributes |= {_TAG + key: value for key, value in (_tags(span) | {TRACE_NAME: name}).items()}
    return dataclasses.replace(
        span, name=name, attributes=attributes, input=b"", output=b"", status=span.status or STATUS_OK
    )
