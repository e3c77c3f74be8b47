"""A rollout's conversation in the shape that Weave's chat view reads: a request, and its completion."""

from typing import Any

import orjson


def _in_weaves_spelling(message: dict[str, Any]) -> dict[str, Any]:
    return {"reasoning_content" if key == "reasoning" else key: value for key, value in message.items()}


def as_chat_call(inputs: bytes, output: bytes) -> tuple[bytes, bytes]:
    """The view shows `inputs.messages` and then `output.choices`. The rollout's own messages stay beside them."""
    given, result = orjson.loads(inputs), orjson.loads(output)
    messages = result.get("messages") if isinstance(result, dict) and "choices" not in result else None
    if not (
        messages and isinstance(messages, list) and all(type(each) is dict and "role" in each for each in messages)
    ):
        return inputs, output
    shown = [_in_weaves_spelling(message) for message in messages]
    result["choices"] = [{"index": 0, "message": shown.pop()}] if shown[-1]["role"] == "assistant" else []
    if "messages" in given:
        given["first_messages"] = given["messages"]
    return orjson.dumps(given | {"messages": shown}), orjson.dumps(result)
