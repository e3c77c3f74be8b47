"""What an op's token ids tell: drift, padding, and the text to decode."""

import itertools
from typing import Any

import orjson

from otel_rollout._journal.span_record import merge_text
from otel_rollout._messages.rollout_threads import GENERATED_IDS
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
    for name in GENERATED_IDS:
        if (ids := field_of(output, name)) is not None:
            return token_list(ids)
    return None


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


def without_padding(ids: list[int], mask: Any) -> list[int]:
    kept = token_list(mask)
    return list(itertools.compress(ids, kept)) if kept and len(kept) == len(ids) else ids


def special_tokens(tokenizer: Any) -> tuple[str, ...]:
    found = getattr(tokenizer, "all_special_tokens", None)
    return tuple(map(str, found)) if isinstance(found, list) else ()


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
