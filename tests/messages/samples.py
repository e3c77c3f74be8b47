"""One reply, with reasoning and a tool call, in each provider's wire form."""

import json

from otel_rollout._payload.encoder import Encoder


def recorded(value):
    return json.loads(Encoder(8 << 20, quiet=True, hurried=False).encode(value))


def said(role):
    return lambda content, **more: {"role": role, "content": content, **more}


system, user, assistant, tool = map(said, ("system", "user", "assistant", "tool"))


def call(arguments='{"city":"Lima"}', id="c1", name="weather"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


REPLY = assistant("Let me see.", reasoning="Ask the tool.", tool_calls=[call()])
COUNTS = (30, 9, 20, 4)

CHAT_USAGE = {
    "prompt_tokens": 30,
    "completion_tokens": 9,
    "total_tokens": 39,
    "prompt_tokens_details": {"cached_tokens": 20},
    "completion_tokens_details": {"reasoning_tokens": 4},
}
CHAT_MESSAGE = assistant("Let me see.", reasoning_content="Ask the tool.", tool_calls=[call()])
CHAT = {
    "id": "r1",
    "object": "chat.completion",
    "created": 1,
    "model": "m",
    "usage": CHAT_USAGE,
    "choices": [{"index": 0, "finish_reason": "tool_calls", "message": CHAT_MESSAGE}],
}


def chat_chunk(delta, reason=None, index=0):
    choices = [{"index": index, "delta": delta, "finish_reason": reason}]
    return {"id": "r1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices}


CHAT_STREAM = [
    chat_chunk({"role": "assistant", "reasoning_content": "Ask the "}),
    chat_chunk({"reasoning_content": "tool."}),
    chat_chunk({"content": "Let me "}),
    chat_chunk({"content": "see."}),
    chat_chunk({"tool_calls": [{"index": 0, **call('{"city":')}]}),
    chat_chunk({"tool_calls": [{"index": 0, "function": {"arguments": '"Lima"}'}}]}),
    chat_chunk({}, "tool_calls"),
    chat_chunk({}) | {"choices": [], "usage": CHAT_USAGE},
]

ITEMS = [
    {"type": "reasoning", "id": "i0", "summary": [{"type": "summary_text", "text": "Ask the tool."}]},
    {
        "type": "message",
        "id": "i1",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": "Let me see.", "annotations": []}],
    },
    {"type": "function_call", "id": "i2", "call_id": "c1", "name": "weather", "arguments": '{"city":"Lima"}'},
]
RESPONSE = {
    "id": "r1",
    "object": "response",
    "created_at": 1,
    "model": "m",
    "status": "completed",
    "output": ITEMS,
    "text": {"format": {"type": "text"}},
    "usage": {
        "input_tokens": 30,
        "output_tokens": 9,
        "total_tokens": 39,
        "input_tokens_details": {"cached_tokens": 20},
        "output_tokens_details": {"reasoning_tokens": 4},
    },
}
RESPONSE_STREAM = [
    {"type": "response.created", "response": RESPONSE | {"status": "in_progress", "output": [], "usage": None}},
    {"type": "response.output_item.added", "output_index": 0, "item": ITEMS[0] | {"summary": []}},
    {"type": "response.reasoning_summary_text.delta", "output_index": 0, "summary_index": 0, "delta": "Ask the tool."},
    {"type": "response.output_item.added", "output_index": 1, "item": ITEMS[1] | {"content": []}},
    {
        "type": "response.content_part.added",
        "output_index": 1,
        "content_index": 0,
        "part": {"type": "output_text", "text": "", "annotations": []},
    },
    {
        "type": "response.output_text.delta",
        "output_index": 1,
        "content_index": 0,
        "item_id": "i1",
        "delta": "Let me see.",
    },
    {"type": "response.output_item.added", "output_index": 2, "item": ITEMS[2] | {"arguments": ""}},
    {"type": "response.function_call_arguments.delta", "output_index": 2, "item_id": "i2", "delta": '{"city":"Lima"}'},
    {"type": "response.completed", "response": RESPONSE},
]

BLOCKS = [
    {"type": "thinking", "thinking": "Ask the tool.", "signature": "s"},
    {"type": "text", "text": "Let me see."},
    {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Lima"}},
]
ANTHROPIC_USAGE = {
    "input_tokens": 7,
    "cache_read_input_tokens": 20,
    "cache_creation_input_tokens": 3,
    "output_tokens": 9,
}
ANTHROPIC = {
    "id": "r1",
    "type": "message",
    "role": "assistant",
    "model": "m",
    "content": BLOCKS,
    "stop_reason": "tool_use",
    "usage": ANTHROPIC_USAGE,
}


def block_events(index, empty, *deltas):
    start = {"type": "content_block_start", "index": index, "content_block": BLOCKS[index] | empty}
    middle = [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
    return [start, *middle, {"type": "content_block_stop", "index": index}]


ANTHROPIC_STREAM = [
    {
        "type": "message_start",
        "message": ANTHROPIC | {"content": [], "stop_reason": None, "usage": ANTHROPIC_USAGE | {"output_tokens": 1}},
    },
    *block_events(0, {"thinking": ""}, {"type": "thinking_delta", "thinking": "Ask the tool."}),
    *block_events(1, {"text": ""}, *({"type": "text_delta", "text": text} for text in ("Let me ", "see."))),
    *block_events(
        2, {"input": {}}, *({"type": "input_json_delta", "partial_json": text} for text in ('{"city":', '"Lima"}'))
    ),
    {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 9}},
    {"type": "message_stop"},
]

PARTS = [
    {"text": "Ask the tool.", "thought": True},
    {"text": "Let me "},
    {"text": "see."},
    {"functionCall": {"id": "c1", "name": "weather", "args": {"city": "Lima"}}},
]


def gemini(parts, last=True):
    usage = {"promptTokenCount": 30, "candidatesTokenCount": 5, "thoughtsTokenCount": 4, "cachedContentTokenCount": 20}
    candidate = {"content": {"role": "model", "parts": parts}} | ({"finishReason": "STOP"} if last else {})
    return {"responseId": "r1", "modelVersion": "m", "candidates": [candidate]} | (
        {"usageMetadata": usage} if last else {}
    )


GEMINI = gemini(PARTS)
GEMINI_STREAM = [gemini([part], part is PARTS[-1]) for part in PARTS]
