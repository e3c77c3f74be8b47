"""Reads what a model call returned as choices, each a list of canonical messages."""

from collections.abc import Sequence
from typing import Any

from otel_rollout._messages.chat import is_message, plain_text, read_message, read_messages, read_parts
from otel_rollout._messages.message import Message, message_key, raw_message, text_message
from otel_rollout._messages.streams import assemble, is_chunk_list
from otel_rollout._messages.values import first, is_placeholder, items, members, string

Choices = list[list[Message]]

_WRAPPERS = ("message", "response", "completion", "reply", "output", "result")
_BLOCKS = ("text", "thinking", "tool_use", "reasoning", "output_text")


def read_reply(output: Any, prompt: Sequence[Message] = (), streamed: bool | None = None) -> Choices:
    """`prompt` is left out of an output that repeats it. `streamed` says whether a list of strings is one reply."""
    if output is None:
        return []
    if items(output) and all(isinstance(each, str) for each in output) and len(output) > 1:
        if streamed is None and not any(each[:1] == " " or each[-1:] == " " for each in output):
            return [[raw_message(output)]]  # as likely a batch as a stream
        streamed = streamed is not False
    if items(output) and (streamed or (not isinstance(output[0], str) and is_chunk_list(output))):
        if (assembled := assemble(output)) is None:
            return [[raw_message(output)]]
        output = assembled
    return _choices(output, prompt, 0) or [[raw_message(output)]]


def _after_prompt(messages: list[Message], prompt: Sequence[Message]) -> list[Message]:
    if prompt:
        last = message_key(prompt[-1])
        # A separate system prompt is in only one of the two.
        spoken = sum(each["role"] != "system" for each in prompt)
        for position in range(max(spoken - 1, 0), len(messages)):
            if message_key(messages[position]) == last:
                return messages[position + 1 :]
    return messages


def _each(values: Sequence[Any], prompt: Sequence[Message], depth: int) -> Choices | None:
    found = [_choices(value, prompt, depth + 1) for value in values]
    if not any(found):
        return None
    return [choice for value, each in zip(values, found, strict=True) for choice in each or [[raw_message(value)]]]


def _choices(output: Any, prompt: Sequence[Message], depth: int) -> Choices | None:
    if isinstance(output, str):
        return None if is_placeholder(output) else [[text_message("assistant", output)]]
    if depth > 6 or output is None:
        return None
    if isinstance(output, (list, tuple)):
        return _list_choices(output, prompt, depth) if output else None
    fields = members(output)
    if isinstance(text := fields.get("response_text"), str):
        return [[text_message("assistant", text)]]
    if listed := items(first(fields, "choices", "generations", "outputs")):
        return _each(listed, prompt, depth)
    if candidates := items(fields.get("candidates")):
        contents = [members(members(each).get("content")).get("parts") for each in candidates]
        is_gemini = all(first(members(each), "content", "finish_reason", "finishReason") for each in candidates)
        return [read_parts("assistant", parts) for parts in contents] if is_gemini else None
    if (listed := items(fields.get("output"))) and (fields.get("object") == "response" or is_message(listed[0])):
        return [read_messages(listed)]
    if is_message(output):
        return [read_messages([output])]
    if (listed := items(fields.get("messages"))) and is_message(listed[-1]):
        return [_after_prompt(read_messages(listed), prompt)]
    if (generated := fields.get("generated_text")) is not None:
        if isinstance(generated, str):
            generated = generated.removeprefix(plain_text(prompt) or "")
        elif items(generated) and not prompt:
            generated = generated[-1]
        return _choices(generated, prompt, depth + 1)
    if (message := fields.get("message")) is not None and not isinstance(message, str):
        if is_message(message) or first(members(message), "content", "tool_calls") is not None:
            return [read_message(message, "assistant")]
        return None
    return _bare_reply(fields, prompt, depth)


def _bare_reply(fields: Any, prompt: Sequence[Message], depth: int) -> Choices | None:
    if fields.get("error") or fields.get("object") == "error":
        return None
    content = fields.get("content")
    content = fields.get("text") if content is None else content
    if content == "" and len(items(first(fields, "token_ids", "output_ids"))) > 1:  # the engine did not decode
        return None
    is_blocks = items(content) and members(content[0]).get("type") in _BLOCKS
    if isinstance(content, str) or is_blocks or items(fields.get("tool_calls")):
        names = ("reasoning_content", "reasoning", "thinking", "tool_calls")
        return [read_message({"content": content or "", **{name: fields.get(name) for name in names}}, "assistant")]
    if first(fields, "status", "status_code", "code") not in (None, 0, 200, "ok", "success", "completed"):
        return None
    for name in _WRAPPERS:
        if found := _choices(fields.get(name), prompt, depth + 1):
            return found
    return None


def _list_choices(output: Sequence[Any], prompt: Sequence[Message], depth: int) -> Choices | None:
    if all(map(is_message, output)):
        messages = _after_prompt(read_messages(output), prompt)
        is_samples = len(messages) == len(output) and all(each["role"] == "assistant" for each in messages)
        return [[each] for each in messages] if is_samples else [messages]
    if all(members(each).get("type") in _BLOCKS for each in output):
        return [read_parts("assistant", output)]
    texts = sum(isinstance(each, str) for each in output)
    if 0 < texts < len(output):  # as in `return text, usage`
        return _choices(output[0], prompt, depth + 1) if texts == 1 and isinstance(output[0], str) else None
    return _each(output, prompt, depth)


def engine_output_as_data(output: Any) -> Any:
    """vLLM's RequestOutput as a dict, since the encoder would record only the beginning of its repr.

    Anything else comes back as it is.
    """
    if type(output) is list and output and type(output[0]).__name__ == "RequestOutput":
        return [engine_output_as_data(each) for each in output]
    if type(output).__name__ != "RequestOutput" or not items((fields := members(output)).get("outputs")):
        return output
    names = ("request_id", "prompt", "prompt_token_ids", "outputs", "finished", "num_cached_tokens")
    return {name: fields.get(name) for name in names} | {"request_id": string(fields.get("request_id"))}
