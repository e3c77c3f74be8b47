"""What an op's token ids tell: usage, drift, the length limit, and the text to decode."""

from collections.abc import Mapping
from typing import Any

import orjson

from otel_rollout._base import keys
from otel_rollout._journal.span_record import merge_text
from otel_rollout._payload import arrays
from otel_rollout._payload.encoder import CutJsonText, Encoder
from otel_rollout._runtime.decoder import DecodedText
from otel_rollout._tracing.values import field_of

# Far past any model's context. Copying more would cost time that grows with the excess.
MAX_TOKENS = 2_000_000


def token_list(value: Any) -> list[int] | None:
    """A private copy of one sequence of ids."""
    if value is None:
        return None
    if arrays.is_array(value):
        value = arrays.array_values(value)
    if not isinstance(value, list | tuple):
        return None
    if len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    return list(value) if len(value) <= MAX_TOKENS and (not value or hasattr(value[0], "__index__")) else None


def generated_ids(output: Any) -> list[int] | None:
    ids = field_of(output, "response_ids")
    return token_list(field_of(output, "token_ids") if ids is None else ids)


def drift_position(expected: list[int], prompt: list[int]) -> int | None:
    """Where a prompt stops repeating the previous turn's prompt and generated ids."""
    if prompt[: len(expected)] == expected:
        return None
    # Bisect with slice comparisons: a Python step for each token would cost more than the whole span.
    low, high = 0, min(len(expected), len(prompt))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if prompt[low:middle] == expected[low:middle] else (low, middle - 1)
    return low


def requested_limit(inputs: Mapping[str, Any]) -> int | None:
    for source in (inputs, inputs.get("sampling_params")):
        for name in ("max_tokens", "max_new_tokens"):
            if source is not None and type(limit := field_of(source, name)) is int:
                return limit
    return None


def turn_attributes(
    output: Any, prompt: list[int] | None, generated: list[int] | None, limit: int | None
) -> dict[str, Any]:
    counts = {
        keys.INPUT_TOKENS: prompt and len(prompt),
        keys.OUTPUT_TOKENS: None if generated is None else len(generated),
    }
    if generated is None and (usage := field_of(output, "usage")) is not None:
        counts[keys.INPUT_TOKENS] = field_of(usage, "prompt_tokens") or field_of(usage, "input_tokens")
        counts[keys.OUTPUT_TOKENS] = field_of(usage, "completion_tokens") or field_of(usage, "output_tokens")
    attributes: dict[str, Any] = {key: count for key, count in counts.items() if type(count) is int}
    reason = field_of(output, "stop_reason") or field_of(output, "finish_reason")
    reached = limit is not None and attributes.get(keys.OUTPUT_TOKENS, -1) >= limit
    if (reached and reason != "stop") or (isinstance(reason, str) and reason == "length"):
        attributes[keys.HIT_LENGTH_LIMIT] = True
    return attributes


def added_text(encoder: Encoder, output: str | None, members: dict[str, Any], input: Any = None) -> DecodedText:
    """Members to add to an output, within the payload's limit."""
    input_json = b"" if input is None else encoder.encode(input).encode()
    text = encoder.encode(members)
    if not text.startswith("{"):  # the user's mask function put something else in its place
        return DecodedText(input_json)
    merged = merge_text((output or "").encode(), text.encode())
    if len(merged) <= encoder.limit and type(text) is not CutJsonText:
        return DecodedText(input_json, text.encode())
    return DecodedText(input_json, encoder.encode_unmasked(orjson.loads(merged)).encode(), whole=True)
