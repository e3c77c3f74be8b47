"""The canonical message, which is a dict in OpenAI's chat form: making, comparing and showing one."""

import re
from collections.abc import Hashable
from typing import Any

import orjson

from otel_rollout._base.interruptions import ignoring
from otel_rollout._messages.values import json_text, parsed, string

Message = dict[str, Any]

RAW_NAME = "raw_data"
RAW_LABEL = "[raw data] "
ROLES = {
    **dict.fromkeys(("system", "developer", "SystemMessageChunk"), "system"),
    **dict.fromkeys(("user", "human", "HumanMessageChunk"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "gpt", "AIMessageChunk"), "assistant"),
    **dict.fromkeys(("tool", "function", "ToolMessageChunk"), "tool"),
}
_BASE64 = re.compile(r"(?<=;base64,)[\w+/=-]{16,}", re.ASCII)
# An escaped backslash, or a run of escapes for characters outside ASCII.
_ESCAPES = re.compile(r"\\\\|(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+")
_ENCODED_FIELD = re.compile(r'("\w*(?:data|base64|b64_json|content|result|bytes)": ?")[\w+/=-]{200,}', re.ASCII)


def text_message(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def raw_text(value: Any) -> str:
    return RAW_LABEL + _ENCODED_FIELD.sub(r"\1...", json_text(value))


def raw_message(value: Any) -> Message:
    """Chat views refuse a role of our own, and `tool` is the one that claims no speaker."""
    return {"role": "tool", "name": RAW_NAME, "content": raw_text(value)}


def is_raw(message: Message) -> bool:
    return message.get("name") == RAW_NAME


def role_of(message: Message) -> str:
    role: str = message["role"]
    return "raw" if is_raw(message) else ROLES.get(role, role)


def tool_call(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    function = {"name": string(name), "arguments": "{}" if arguments is None else json_text(arguments)}
    return {"id": string(call_id), "type": "function", "function": function}


def _image_placeholder(url: str) -> str:
    if url.startswith("data:"):
        return f"[image: {re.split('[;,]', url[5:40])[0]}]"
    return f"[image: {url[:200]}]" if url.startswith(("http", "/", "file:", "gs:", "s3:")) else "[image]"


def _without_data_urls(text: str) -> str:
    return _BASE64.sub("...", text) if ";base64," in text else text


def without_base64(text: str) -> str:
    """For JSON text that may hold an image."""
    text = _without_data_urls(text)
    return _ENCODED_FIELD.sub(r"\1...", text) if len(text) > 200 else text


def content_text(message: Message) -> str:
    """The content alone, with a placeholder for each image."""
    content = message["content"]
    if not isinstance(content, str):
        content = "\n".join(
            part["text"] if part["type"] == "text" else _image_placeholder(part["image_url"]["url"]) for part in content
        )
    return _without_data_urls(content)


def _spelled(escapes: re.Match[str]) -> str:
    with ignoring(ValueError):  # half of a surrogate pair stays an escape
        return orjson.loads(f'"{escapes[0]}"') if escapes[0] != "\\\\" else escapes[0]
    return escapes[0]


def _readable_json(text: str) -> str:
    """By default json.dumps writes all that is not ASCII as escapes, which nobody can read or search for."""
    is_json = "\\u" in text and ("<tool_response>" in text or parsed(text) is not text)
    return _without_data_urls(_ESCAPES.sub(_spelled, text) if is_json else text)


def _shown_content(message: Message) -> str:
    return _readable_json(content_text(message)) if role_of(message) == "tool" else content_text(message)


def message_text(message: Message) -> str:
    """All of a message, for a terminal. The caller escapes control characters."""
    lines = [f"[reasoning] {message['reasoning']}"] if message.get("reasoning") else []
    lines += [text] if (text := _shown_content(message)) else []
    for call in message.get("tool_calls", ()):
        lines.append(f"[tool call] {call['function']['name']}({_readable_json(call['function']['arguments'])})")
    return "\n".join(lines)


def message_row(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call["id"], **call["function"], "arguments": _readable_json(call["function"]["arguments"])}
        for call in message.get("tool_calls", ())
    ]
    return {
        "role": role_of(message),
        "text": _shown_content(message),
        "reasoning": message.get("reasoning"),
        "tool_calls": calls or None,
    }


def without_thinking(text: str) -> str:
    """As a chat template rewrites an earlier turn. The opening tag may have been the prompt's last token."""
    if "think>" not in text:
        return text.strip()
    before, opened, _ = text.partition("<think>")
    _, closed, after = text.rpartition("</think>")
    return ((before if opened else "") + (after.lstrip() if closed else "")).strip() if opened or closed else text


def _same_arguments(arguments: str) -> Hashable:
    with ignoring(TypeError):
        return orjson.dumps(parsed(arguments or "{}"), option=orjson.OPT_SORT_KEYS)
    return arguments


def message_key(message: Message) -> tuple[str, str, Hashable]:
    """Equal for messages that differ only in what clients change in passing: ids, spacing, the reasoning field."""
    content = message["content"]
    role: str = message["role"]
    text = content.strip() if isinstance(content, str) else json_text(content)
    if calls := message.get("tool_calls"):
        calls = tuple((call["function"]["name"], _same_arguments(call["function"]["arguments"])) for call in calls)
    return ROLES.get(role, role), text, calls
