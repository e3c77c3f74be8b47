"""One trace as a tree, with late values folded in."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from otel_rollout._base import keys
from otel_rollout._journal.damage import DAMAGED_PAYLOAD
from otel_rollout._journal.span_record import SpanRecord


@dataclass
class Span:
    """`input` and `output` are parsed JSON. `end_ns` is None while the span is open."""

    span_id: str
    name: str
    kind: str | None
    outcome: str
    message: str
    start_ns: int
    end_ns: int | None
    attributes: dict[str, Any]
    input: Any
    output: Any
    children: list["Span"] = field(default_factory=list)

    @property
    def duration_s(self) -> float | None:
        return None if self.end_ns is None else (self.end_ns - self.start_ns) / 1e9

    def walk(self) -> Iterator["Span"]:
        """This span and all below it, depth first."""
        pending = [self]
        while pending:
            yield (span := pending.pop())
            pending += reversed(span.children)


@dataclass
class Trace:
    trace_id: str
    root: Span
    # Chat messages, each with a "role" and a "content".
    transcript: list[dict[str, Any]]
    reward: float | None
    reward_parts: dict[str, float]
    # Late values by name, such as "advantage".
    annotations: dict[str, Any]


def _parsed(payload: bytes) -> Any:
    try:
        return json.loads(payload) if payload else None
    except ValueError:
        return json.loads(DAMAGED_PAYLOAD)


def build_trace(records: list[SpanRecord], open_outcomes: dict[str, str]) -> Trace:
    records = sorted(records, key=lambda record: (record.attributes.get(keys.ANNOTATED_NS, 0), record.start_ns))
    # Only annotations are here when the rollout was recorded on a host whose directory is missing.
    shown = [record for record in records if record.kind != "annotation"] or records
    spans = {
        record.span_id: Span(
            *(record.span_id, record.name, record.kind, open_outcomes.get(record.span_id, record.outcome)),
            *(record.message, record.start_ns, record.end_ns, record.attributes),
            *(_parsed(record.input), _parsed(record.output)),
        )
        for record in shown
    }
    first = next((record for record in shown if record.parent_id is None), shown[0])
    root = spans[first.span_id]
    for record in shown:
        if record is not first:
            spans.get(record.parent_id or "", root).children.append(spans[record.span_id])
    late = dict(root.attributes)
    for record in records:
        late |= record.attributes if record.kind == "annotation" else {}

    def under(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): value for key, value in late.items() if key.startswith(prefix)}

    return Trace(
        first.trace_id,
        root,
        _transcript(root),
        late.get(keys.REWARD),
        under(keys.REWARD_PART_PREFIX),
        under(keys.ANNOTATION_PREFIX),
    )


def _messages(payload: Any) -> list[dict[str, Any]]:
    messages = payload.get("messages") if isinstance(payload, dict) else payload
    is_chat = isinstance(messages, list) and all(isinstance(each, dict) and "role" in each for each in messages)
    return list(messages or ()) if is_chat else []


def _transcript(root: Span) -> list[dict[str, Any]]:
    if finished := _messages(root.output):
        return finished
    # A rollout that is still open, or was cut off, has only its turns to go by.
    transcript = _messages(root.input)
    for span in root.walk():
        output = span.output if isinstance(span.output, dict) else {}
        if not transcript and span.kind == "llm":
            prompt = output.get("prompt_text") or (span.input.get("prompt") if isinstance(span.input, dict) else None)
            transcript = _messages(span.input) or ([{"role": "user", "content": prompt}] if prompt else [])
        if span.kind in ("llm", "tool") and span.output is not None:
            content = output.get("response_text", output.get("text", span.output))
            transcript.append({"role": "assistant" if span.kind == "llm" else "tool", "content": content})
    return transcript


def message_text(message: dict[str, Any]) -> str:
    shown = [message[name] for name in ("content", "tool_calls") if message.get(name) is not None]
    return "\n".join(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in shown)
