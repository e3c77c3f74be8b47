"""Rewrites a span's attributes into the ones from which MLflow makes tags, types, inputs and previews."""

import dataclasses

import orjson

from otel_rollout._export import STATUS_OK, SpanRecord, keys
from otel_rollout_exporters._shared.feedback import json_safe

INPUTS, OUTPUTS = "mlflow.spanInputs", "mlflow.spanOutputs"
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
_MAX_NAME = 500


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
        # str(), as verl wrote its tags: filters such as tags.validate = 'False' depend on it.
        attributes |= {_TAG + key: str(attributes[key]) for key in _TAGGED if key in attributes}
        attributes[_TAG + "mlflow.traceName"] = name
    return dataclasses.replace(
        span, name=name, attributes=attributes, input=b"", output=b"", status=span.status or STATUS_OK
    )
