"""What each rollout was asked and what its policy wrote: the rows of `_texts`, on which flags and findings stand."""

from collections.abc import Sequence
from typing import Any

import orjson

from otel_rollout._base import keys
from otel_rollout._journal.span_record import SpanRecord
from otel_rollout._messages import Message, content_text, read_messages
from otel_rollout._messages.message import role_of
from otel_rollout.analysis._text_flags import has_loop, is_garbled
from otel_rollout.analysis._trace import Trace, chat_in

COLUMNS = {
    "trace_id": "VARCHAR",
    "system": "VARCHAR",
    "asked": "VARCHAR",
    # NULL if none of the policy's text was recorded.
    "written": "VARCHAR",
    "characters": "BIGINT",
    "flags": "VARCHAR[]",
}
TOOL_CALL = "[tool call]"


def _written(message: Message) -> str:
    lines = [message.get("reasoning"), content_text(message)]
    lines += [
        f"{TOOL_CALL} {call['function']['name']}({call['function']['arguments']})"
        for call in message.get("tool_calls", ())
    ]
    return "\n".join(filter(None, lines))


def prompt_length(transcript: Sequence[Message], opening: Sequence[Message]) -> int:
    """How many messages the rollout began with. Examples in a prompt have the assistant's role too."""
    if opening and list(transcript[: len(opening)]) == list(opening) and len(opening) < len(transcript):
        return len(opening)
    return next((at for at, message in enumerate(transcript) if role_of(message) == "assistant"), len(transcript))


def _row(trace_id: str, transcript: list[Message], opening: list[Message], tools: Sequence[str]) -> dict[str, Any]:
    begins = prompt_length(transcript, opening)
    turns = [_written(message) for message in transcript[begins:] if role_of(message) == "assistant"]
    found = {
        "repetition": any(map(has_loop, turns)),
        "garbled": any(map(is_garbled, turns)),
        "empty_turn": not all(map(str.strip, turns)),
    }
    written = "\n".join(turns)
    characters = len(written)
    # A loop of the user's own may call tools that no message names.
    written += "".join(f"\n{TOOL_CALL} {name}()" for name in tools if name not in written)

    def said_by(role: str) -> str:
        return "\n".join(content_text(each) for each in transcript[:begins] or opening if role_of(each) == role)

    return {
        "trace_id": trace_id,
        "system": said_by("system"),
        "asked": said_by("user"),
        "written": written if turns or tools else None,
        "characters": characters if turns else None,
        "flags": [name for name, is_found in found.items() if is_found],
    }


def row_of_trace(trace: Trace, tools: Sequence[str]) -> dict[str, Any]:
    row = _row(trace.trace_id, trace.transcript, chat_in(trace.root.input), tools)
    if not row["asked"] and isinstance(trace.root.input, str):
        row["asked"] = trace.root.input
    return row


def row_of_root(root: SpanRecord, tools: Sequence[str]) -> dict[str, Any] | None:
    """The quick way, for a root whose output is its transcript. None if the whole trace must be read."""
    try:
        whole = root.whole()
        messages = orjson.loads(whole.output)["messages"]
        opening = orjson.loads(whole.input)["messages"]
    except (ValueError, KeyError, TypeError):
        return None
    if root.attributes.get(keys.CUT) or not (isinstance(messages, list) and isinstance(opening, list)):
        return None
    return _row(root.trace_id, read_messages(messages), read_messages(opening), tools)
