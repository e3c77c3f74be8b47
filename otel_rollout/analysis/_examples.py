"""One rollout as the chats that TRL's trainers load, or the reason why it is unfit to train on."""

import re
from typing import Any

from otel_rollout._base import keys
from otel_rollout._index.trace import Trace
from otel_rollout._messages import POLICY, Message, SpanData, Thread, content_text, is_raw
from otel_rollout._messages.message import role_of
from otel_rollout._messages.rollout_threads import read_call
from otel_rollout._messages.values import json_text, members, parsed
from otel_rollout._payload.images import NAME_START
from otel_rollout._payload.shapes import MASK
from otel_rollout.analysis._database import Row

Example = dict[str, Any]
_CHATS = ("messages", "prompt", "chosen", "rejected")
_LOST_IMAGE = re.compile(r"^\[image\]$|<\|image_pad\|>", re.MULTILINE)
_GAP = re.compile(rf"\[cut: |\[not recorded: |\[payload damaged|{re.escape(NAME_START.decode())}")
_INCOMPLETE = "had a transcript that was cut or not wholly recorded"


class Unfit(Exception):
    """Its message ends the sentence "3 rollouts ..."."""


def _for_training(message: Message) -> Message:
    """As chat templates take it: with a call's arguments as an object, and with no key that they do not know."""
    found = {"role": role_of(message), "content": message["content"]}
    if message.get("reasoning"):
        found["reasoning_content"] = message["reasoning"]
    for call in message.get("tool_calls", ()):
        arguments = parsed(text := call["function"]["arguments"])
        function = {"name": call["function"]["name"], "arguments": arguments if isinstance(arguments, dict) else text}
        with_id = {"id": call["id"]} if call["id"] else {}
        found.setdefault("tool_calls", []).append({**with_id, "type": "function", "function": function})
    return found | {
        key: message[key] for key in ("name", "tool_call_id") if found["role"] == "tool" and message.get(key)
    }


def _offered_tools(trace: Trace, messages: list[Message]) -> Any:
    """A prompt that was decoded from ids has the schemas in its text, and a template must not add them again."""
    tools = parsed(trace.root.attributes.get(keys.TOOL_DEFINITIONS))
    system = "".join(content_text(message) for message in messages if role_of(message) in ("system", "developer"))
    return None if '"parameters"' in system or "namespace functions" in system else tools


def _conversation(trace: Trace, thread: Thread) -> Example | None:
    """Up to its last reply. None if the model never spoke in it."""
    replies = [at for at, message in enumerate(thread.messages) if role_of(message) == "assistant"]
    if any(map(is_raw, thread.messages)):
        raise Unfit("had a message in a shape that is not known")
    if not replies:
        return None
    messages = thread.messages[: replies[-1] + 1]
    last = next(span for span in trace.root.walk() if span.span_id == thread.span_ids[replies[-1]])
    if thread.number:
        # A later thread leaves out what earlier ones show, so its context is taken from its last call.
        events = () if last.input is None else None
        call = read_call(SpanData(last.span_id, 0, "llm", POLICY, (), last.attributes, last.input, last.output, events))
        if call.from_ids or not call.prompt or any(map(is_raw, call.prompt)):
            raise Unfit("began a new thread whose context is not known as a chat")
        reply = next((each for each in call.choices if each and each[-1] == messages[-1]), messages[-1:])
        messages = [*call.prompt, *reply]
    if _GAP.search(json_text(messages)):
        raise Unfit(_INCOMPLETE)
    if role_of(messages[0]) == "assistant":
        raise Unfit("had no recorded prompt")
    if any(MASK in json_text(each) for each in messages if role_of(each) == "assistant"):
        raise Unfit("had a reply that masking rewrote")
    given = [each for each in messages if role_of(each) != "assistant"]
    texts = (each["content"] if isinstance(each["content"], str) else "" for each in given)
    parts = (part.get("text", "") for each in given if not isinstance(each["content"], str) for part in each["content"])
    if any(map(_LOST_IMAGE.search, (*texts, *parts))):
        raise Unfit("had an image that was not recorded")
    if any(role_of(each) == "tool" and _has_image(each) for each in given):
        raise Unfit("had an image in a tool's result, which TRL takes from no column")
    tools = members(last.input).get("tools") or _offered_tools(trace, messages)
    has_tools = isinstance(tools, list) and tools and all("function" in members(tool) for tool in tools)
    return {"messages": list(map(_for_training, messages))} | (
        {"tools": tools} if has_tools and not _GAP.search(json_text(tools)) else {}
    )


def conversations(row: Row, trace: Trace | None) -> list[Example]:
    if row["outcome"] != "ok":
        raise Unfit("had failed or not ended")
    if row["hit_length_limit"]:
        raise Unfit("hit the length limit")
    if trace is None:
        raise Unfit(_INCOMPLETE)
    spans = {span.span_id: span for span in trace.root.walk()}
    threads = [thread for thread in trace.threads if thread.source == POLICY]
    speakers = [
        spans[span_id]
        for thread in threads
        for span_id, message in zip(thread.span_ids, thread.messages, strict=True)
        if role_of(message) == "assistant"
    ]
    if any(span.outcome != "ok" or span.attributes.get(keys.CLOSED_EARLY) for span in speakers):
        raise Unfit("had a reply that was broken off")
    found = [each for thread in threads if (each := _conversation(trace, thread))]
    if not found:
        raise Unfit("had no recorded reply")
    if trace.root not in speakers and len(speakers) < (row["turns"] or 0) - row["failed_spans"]:
        raise Unfit(_INCOMPLETE)
    return found


def _has_image(message: Message) -> bool:
    return not isinstance(message["content"], str) and any(part["type"] != "text" for part in message["content"])


def has_images(example: Example) -> bool:
    return any(_has_image(message) for name in _CHATS for message in example.get(name, ()))


def with_images_column(example: Example) -> Example:
    """TRL gives a model pixels only from this column. Each message then has parts, where an image is a placeholder."""
    found, images = dict(example), []
    for name in (name for name in _CHATS if name in example):
        found[name] = []
        for message in example[name]:
            given = message["content"]
            parts: list[Any] = [{"type": "text", "text": given}] if isinstance(given, str) else given
            images += [part["image_url"]["url"] for part in parts if part["type"] != "text"]
            content = [part if part["type"] == "text" else {"type": "image"} for part in parts]
            found[name].append(message | {"content": content})
    return found | {"images": images}
