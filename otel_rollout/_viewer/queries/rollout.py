"""One trace as its page shows it: the conversation, the tool calls and the spans."""

import json
import re
import time
from collections.abc import Iterator
from typing import Any

from otel_rollout._base import keys
from otel_rollout._index.trace import Span, Trace
from otel_rollout._messages import Message, Thread
from otel_rollout._messages.message import role_of, without_base64
from otel_rollout._messages.values import parsed
from otel_rollout._viewer import shapes
from otel_rollout._viewer.queries.tokens import has_tokens
from otel_rollout._viewer.queries.tool_calls import ToolCalls, ToolRun
from otel_rollout.analysis._database import NotFound

# Only these are drawn. Any other address stays text, since loading it would tell its server what is being read.
_IMAGE = re.compile(r"data:image/(?:png|jpe?g|gif|webp);base64,[A-Za-z0-9+/]+=*")
_NUMBER_LIST = re.compile(r"\[\n(?: +[-0-9.e+]+,?\n)+ *\]")
_SHORT_LINE = 100


def readable(value: Any) -> str | None:
    """As text, so that JavaScript rounds no large number in it."""
    if value is None or isinstance(value, str):
        return value and without_base64(value)
    text = json.dumps(value, ensure_ascii=False)
    if len(text) > _SHORT_LINE:
        text = _NUMBER_LIST.sub(
            lambda found: " ".join(found[0].split()), json.dumps(value, ensure_ascii=False, indent=2)
        )
    return without_base64(text)


def _parts(message: Message) -> list[shapes.Part]:
    if isinstance(content := message["content"], str):
        return [{"text": content}] if content else []
    parts: list[shapes.Part] = []
    for part in content:
        if part["type"] == "text":
            parts.append({"text": part["text"]})
        elif _IMAGE.fullmatch(url := part["image_url"]["url"]):
            parts.append({"image": url})
        else:
            parts.append({"text": f"[image: {without_base64(url)}]"})
    return parts


def _arguments(value: Any) -> list[tuple[str, str | None]]:
    """One by one, so that a script or a query among them keeps its lines."""
    if isinstance(value, dict):
        return [(name, "null" if item is None else readable(item)) for name, item in value.items()]
    return [] if value is None else [("", readable(value))]


def _ran(run: ToolRun) -> shapes.ToolResult:
    return {
        "span_id": run.span.span_id,
        "outcome": run.span.outcome,
        "error": run.span.message,
        "duration_s": run.span.duration_s,
        "result": readable(run.result),
    }


def _unasked(run: ToolRun) -> shapes.ToolCall:
    return {"name": run.name, "arguments": _arguments(run.arguments), "written": None, "ran": _ran(run)}


def _asked(function: dict[str, str], run: ToolRun | None) -> shapes.ToolCall:
    """Searches and findings read the arguments as they were written."""
    name, written = function["name"], function["arguments"]
    return {
        "name": name,
        "arguments": _arguments(parsed(written)),
        "written": written,
        "ran": _ran(run) if run else None,
    }


def _message(thread: Thread, at: int, tools: ToolCalls) -> shapes.Message:
    message, place = thread.messages[at], (thread.number, at)
    asked = enumerate(message.get("tool_calls", ()))
    calls = [_asked(call["function"], tools.matched.get((place, number))) for number, call in asked]
    role = role_of(message)
    return {
        "role": role,
        "name": readable(message.get("name")) if role != "raw" else None,
        "reasoning": message.get("reasoning"),
        "parts": _parts(message),
        "calls": calls + list(map(_unasked, tools.others.get(place, ()))),
    }


def _spans(root: Span) -> Iterator[shapes.Span]:
    depths = {root.span_id: 0}
    for span in root.walk():
        depths |= dict.fromkeys((child.span_id for child in span.children), depths[span.span_id] + 1)
        yield {
            "span_id": span.span_id,
            "name": span.name,
            "kind": span.kind,
            "outcome": span.outcome,
            "error": span.message,
            "depth": depths[span.span_id],
            "start": (span.start_ns - root.start_ns) / 1e9,
            "duration_s": span.duration_s,
            "input_tokens": span.attributes.get(keys.INPUT_TOKENS),
            "output_tokens": span.attributes.get(keys.OUTPUT_TOKENS),
            "drift": span.attributes.get(keys.DRIFT_POSITION),
            "hit_length_limit": bool(span.attributes.get(keys.HIT_LENGTH_LIMIT)),
        }


def rollout_page(trace: Trace, row: shapes.Row | None, links: dict[str, str]) -> shapes.Rollout:
    """`row` is its line in the list. Other traces have none, nor has a rollout that is newer than the index."""
    root, found, tools = trace.root, trace.root.attributes, ToolCalls(trace)
    return {
        "trace_id": trace.trace_id,
        "name": root.name,
        "is_rollout": root.kind == "rollout",
        "step": found.get(keys.STEP),
        "sample": readable(found.get(keys.SAMPLE_INDEX)),
        "rollout_n": found.get(keys.ROLLOUT_N),
        "validate": bool(found.get(keys.VALIDATE)),
        "row": row,
        "outcome": root.outcome,
        "start_s": None if root.start_ns == keys.UNKNOWN_TIME_NS else root.start_ns / 1e9,
        "duration_s": root.duration_s,
        "as_of_s": time.time(),
        "batch_timed": bool(found.get(keys.BATCH_TIMED)),
        "reward": trace.reward,
        "reward_parts": dict(sorted(trace.reward_parts.items())),
        "annotations": {
            name: value if type(value) is float else readable(value) for name, value in trace.annotations.items()
        },
        "fields": {name: readable(value) for name, value in trace.fields.items()},
        "labels": row["labels"] if row else {},
        "links": {name: link for name, link in links.items() if link.startswith(("http://", "https://"))},
        "threads": [
            {"source": thread.source, "messages": [_message(thread, at, tools) for at in range(len(thread.messages))]}
            for thread in trace.threads
        ],
        "prompt_length": trace.prompt_length,
        "other_calls": list(map(_unasked, tools.others.get(None, ()))),
        "spans": list(_spans(root)),
        "has_tokens": has_tokens(trace) or bool(row and row["has_token_values"]),
        "shortened": None,
    }


def span_details(trace: Trace, span_id: str) -> shapes.SpanDetails:
    for span in trace.root.walk():
        if span.span_id == span_id:
            attributes = {name: readable(value) for name, value in span.attributes.items()}
            return {"input": readable(span.input), "output": readable(span.output), "attributes": attributes}
    raise NotFound(f"Trace {trace.trace_id} has no span {span_id}.")
