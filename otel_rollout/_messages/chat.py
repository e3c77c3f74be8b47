"""Turns any library's messages, and the parts in them, into canonical messages."""

import base64
from collections.abc import Sequence
from typing import Any

from otel_rollout._messages.message import ROLES, Message, content_text, raw_message, raw_text, text_message, tool_call
from otel_rollout._messages.values import first, items, json_text, members, string

_TEXTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "server_tool_call", "function_call")
_RESULTS = ("tool_result", "tool_call_response", "_call_output")
_IMAGES = ("image", "image_url", "input_image", "image-url")
_CALL_ARGUMENTS = ("arguments", "args", "input", "action", "code", "queries", "operation", "server_tool_call")
_BODIES = ("content", "parts", "tool_calls", "function_call", "reasoning_content", "reasoning", "refusal", "text")


class MessageBuilder:
    """Collects one speaker's parts. A tool's result among them becomes a message of its own."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.finished: list[Message] = []
        self.parts: list[dict[str, Any]] = []
        self.reasoning: list[str] = []
        self.calls: list[dict[str, Any]] = []

    def add_text(self, text: str) -> None:
        if text:
            self.parts.append({"type": "text", "text": text})

    def add_content(self, content: Any) -> None:
        if content is None:
            return
        for part in content if isinstance(content, (list, tuple)) else (content,):
            if isinstance(part, str):
                self.add_text(part)
            elif not self._add_part(members(part)):
                self.add_text(raw_text(part))

    def add_call(self, call: Any) -> None:
        function = members(first(call, "function", "custom") or call)
        name = function.get("name") or string(call.get("type")).removesuffix("_call")
        made = tool_call(first(call, "call_id", "id"), name, first(function, *_CALL_ARGUMENTS))
        # LangChain keeps a call both in the content and in `tool_calls`.
        if not made["id"] or all((each["id"], each["function"]["name"]) != (made["id"], name) for each in self.calls):
            self.calls.append(made)

    def _add_part(self, part: Any) -> bool:
        kind = string(part.get("type"))
        if kind in _TEXTS:
            self.add_text(string(first(part, "text", "content", "refusal")))
        elif kind in ("thinking", "reasoning"):
            body = part.get("content") or part.get("summary") or first(part, "thinking", "reasoning", "text")
            self.reasoning += [string(body), *(string(members(each).get("text")) for each in items(body))]
        elif kind == "redacted_thinking":
            pass
        elif kind in _CALLS or kind.endswith("_call"):
            self.add_call(part)
            if (output := part.get("output")) is not None:  # a tool that the provider ran
                self._add_result(first(part, "call_id", "id"), part.get("name"), output)
        elif kind.endswith(_RESULTS):
            result = first(part, "content", "output", "response", "result")
            self._add_result(first(part, "tool_use_id", "call_id", "id"), part.get("name"), result)
        elif kind in _IMAGES or part.get("modality") == "image":
            self._add_image(part)
        elif kind in ("blob", "binary", "uri"):
            return self._add_media(part)
        else:
            return not kind and self._add_gemini_part(part)
        return True

    def _add_gemini_part(self, part: Any) -> bool:
        if isinstance(text := part.get("text"), str):
            (self.reasoning.append if part.get("thought") else self.add_text)(text)
        elif call := first(part, "function_call", "functionCall"):
            self.add_call(members(call))
        elif result := first(part, "function_response", "functionResponse"):
            result = members(result)
            self._add_result(result.get("id"), result.get("name"), result.get("response"))
        elif media := first(part, "inline_data", "inlineData", "file_data", "fileData"):
            return self._add_media(members(media))
        elif str(part.get("mime_type")).startswith("image/"):
            self._add_image(part)
        else:
            return first(part, "thought_signature", "thoughtSignature") is not None
        return True

    def _add_media(self, part: Any) -> bool:
        media_type = string(first(part, "mime_type", "mimeType", "media_type"))
        if media_type.startswith("image/"):
            self._add_image(part)
        else:
            self.add_text(f"[{media_type or 'file'}]")
        return True

    def _add_image(self, part: Any) -> None:
        source = first(part, "image_url", "source", "image") or part
        url = source if isinstance(source, str) else first(members(source), "url", "uri", "file_uri", "fileUri", "path")
        fields = members(source)
        data = first(fields, "data", "base64", "content")
        data = base64.b64encode(data).decode() if isinstance(data, bytes) else string(data)
        # The encoder keeps only the printed beginning of bytes, which is no image.
        if not url and data.startswith("data:image/"):  # the encoder's form of an image file's bytes
            url = data
        elif not url and data and not data.startswith(("b'", 'b"')):
            media_type = string(first(fields, "media_type", "mime_type", "mimeType")) or "image/*"
            url = f"data:{media_type};base64,{data.replace('-', '+').replace('_', '/')}"
        if url := string(url):
            self.parts.append({"type": "image_url", "image_url": {"url": url}})
        else:
            self.add_text("[image]")

    def _add_result(self, call_id: Any, name: Any, result: Any) -> None:
        self._finish_message()
        self.finished.append(tool_message(result, name, call_id))

    def _finish_message(self, even_if_empty: bool = False) -> None:
        reasoning = "\n\n".join(filter(None, self.reasoning))
        if not (self.parts or self.calls or reasoning or even_if_empty):
            return
        content: Any = self.parts
        if all(part["type"] == "text" for part in self.parts):
            # A model's text is split mid-sentence around citations. Other speakers' parts are paragraphs.
            content = ("" if self.role == "assistant" else "\n").join(part["text"] for part in self.parts)
        optional = {"reasoning": reasoning, "tool_calls": self.calls}
        self.finished.append({"role": self.role, "content": content, **{k: v for k, v in optional.items() if v}})
        self.parts, self.reasoning, self.calls = [], [], []

    def messages(self) -> list[Message]:
        self._finish_message(even_if_empty=not self.finished)
        return self.finished


def tool_message(result: Any, name: Any = None, call_id: Any = None) -> Message:
    if items(result) and all(members(part).get("type") in _TEXTS + _IMAGES for part in result):
        return _labelled(read_parts("tool", result)[0], name, call_id)
    return _labelled(text_message("tool", "" if result is None else json_text(result)), name, call_id)


def _labelled(message: Message, name: Any, call_id: Any) -> Message:
    for key, value in (("tool_call_id", call_id), ("name", name)):
        if string(value):
            message.setdefault(key, value)
    return message


def _role(fields: Any) -> str:
    if role := string(fields.get("role")):
        return ROLES.get(role, role)
    if (role := string(first(fields, "type", "from"))) in ROLES and first(fields, "content", "value") is not None:
        return ROLES[role]
    # Gemini leaves out the user's role. Other objects with parts say what `kind` they are.
    return "user" if items(fields.get("parts")) and fields.get("kind") is None else ""


def _is_responses_item(fields: Any) -> bool:
    kind = string(fields.get("type"))
    return kind == "reasoning" or kind.endswith(("_call", "_call_output"))


def _unwrapped(value: Any) -> Any:
    """LangChain's pairs and its two serialised forms."""
    if isinstance(value, (list, tuple)) and len(value) == 2 and string(value[0]) in ROLES:
        return {"role": ROLES[value[0]], "content": value[1]}
    fields = members(value)
    if fields.get("lc") == 1 or (string(fields.get("type")) in ROLES and type(fields.get("data")) is dict):
        return members(first(fields, "kwargs", "data"))
    return fields


def is_message(value: Any) -> bool:
    fields = _unwrapped(value)
    return bool(_role(fields)) or _is_responses_item(fields)


def read_message(value: Any, default_role: str = "") -> list[Message]:
    """Usually one. Anthropic and Gemini put several tools' results in one message."""
    fields = _unwrapped(value)
    role = (string(fields.get("role")) and _role(fields)) or default_role or _role(fields)
    if not role:
        return [raw_message(value)]
    content = first(fields, "content", "parts", "value")
    if content is None and first(fields, *_BODIES) is None and type(value) is dict:
        known = ("role", "name", "tool_call_id", "id", "type", "index", "finish_reason")
        if any(item for key, item in value.items() if key not in known):
            return [raw_message(value)]
    name, call_id = fields.get("name"), fields.get("tool_call_id")
    if role == "tool" and fields.get("parts") is None:
        return [tool_message(content, name, call_id)]
    draft, extra = MessageBuilder(role), members(fields.get("additional_kwargs"))
    draft.add_content(fields.get("text") if content is None else content)
    draft.add_text(string(fields.get("refusal") or extra.get("refusal")))
    for source in (fields, extra):
        if not any(draft.reasoning):
            draft.reasoning = [string(source.get(key)) for key in ("reasoning_content", "reasoning", "thinking")]
            draft.reasoning = list(dict.fromkeys(draft.reasoning))
    if not any(draft.reasoning):
        draft.add_content(items(fields.get("thinking_blocks")))
    calls = [*items(fields.get("tool_calls")), *items(fields.get("invalid_tool_calls"))]
    for call in calls or items(extra.get("tool_calls")) or filter(None, [fields.get("function_call")]):
        draft.add_call(members(call))
    return [_labelled(message, name, call_id) for message in draft.messages()]


def read_messages(values: Sequence[Any]) -> list[Message]:
    messages: list[Message] = []
    # The Responses API spreads one turn over several items.
    turn: MessageBuilder | None = None
    for value in values:
        plain = type(value) is dict and len(value) == 2 and type(value.get("content")) is type(value.get("role")) is str
        if plain and turn is None:
            messages.append(value)
            continue
        fields = members(value)
        if _is_responses_item(fields):
            turn = turn or MessageBuilder("assistant")
            turn.add_content([value])
        elif fields.get("role") == "assistant" and fields.get("type") == "message":
            turn = turn or MessageBuilder("assistant")
            turn.add_content(fields.get("content"))
        else:
            messages += turn.messages() if turn else ()
            messages += [value] if plain else read_message(value, "user" if isinstance(value, str) else "")
            turn = None
            if isinstance(value, str):
                messages[-1] = raw_message(value) if value.startswith("[cut: ") else {"role": "user", "content": value}
    return messages + (turn.messages() if turn else [])


class ChatReader:
    """`read_messages` for a rollout's calls, most of which begin with the messages of the call before."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._messages: list[Message] = []

    def __call__(self, values: Sequence[Any]) -> list[Message]:
        known = len(self._values)
        if values[:known] != self._values:
            self._values, self._messages, known = [], [], 0
        # The items of a Responses turn are read together, and the next call may add to them.
        settled = len(values)
        while settled > known and _may_join_a_turn(values[settled - 1]):
            settled -= 1
        self._values += values[known:settled]
        self._messages += read_messages(values[known:settled])
        return self._messages + read_messages(values[settled:])


def _may_join_a_turn(value: Any) -> bool:
    fields = members(value)
    return fields.get("type") == "message" or _is_responses_item(fields)


def read_parts(role: str, content: Any) -> list[Message]:
    """Content that comes without a message around it, such as a system prompt."""
    draft = MessageBuilder(role)
    draft.add_content(members(content).get("parts") or content)
    return draft.messages()


def plain_text(messages: Sequence[Message]) -> str | None:
    """The text of a prompt that is nothing else."""
    if len(messages) == 1 and messages[0]["role"] == "user" and isinstance(messages[0]["content"], str):
        return messages[0]["content"]
    return None


def first_user_text(messages: Sequence[Message]) -> str | None:
    return next((content_text(each) for each in messages if ROLES.get(each["role"]) == "user"), None)
