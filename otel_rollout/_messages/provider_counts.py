"""Each provider's names for token counts and finish reasons."""

from typing import Any

from otel_rollout._messages.values import first, integer, members, string

Counts = tuple[int | None, int | None, int | None, int | None]

_NO_COUNTS: Counts = (None, None, None, None)
_LENGTH_REASONS = frozenset(("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"))


def _total(*counts: int | None) -> int | None:
    """None if the first, which the others add to, is unknown."""
    return None if counts[0] is None else sum(filter(None, counts))


def read_counts(usage: Any) -> Counts:
    """Input, output, cached and reasoning tokens in any provider's usage object."""
    if usage is None:
        return _NO_COUNTS
    fields = members(usage)
    get = fields.get
    given, written = get("prompt_tokens"), get("completion_tokens")
    if given is not None or written is not None:  # OpenAI, LiteLLM, SGLang
        cached = members(get("prompt_tokens_details")).get("cached_tokens")
        cached = first(fields, "cached_tokens", "prompt_cache_hit_tokens") if cached is None else cached
        reasoning = members(get("completion_tokens_details")).get("reasoning_tokens")
        reasoning = get("reasoning_tokens") if reasoning is None else reasoning
        return integer(given), integer(written), integer(cached), integer(reasoning)
    given, written = integer(get("input_tokens")), integer(get("output_tokens"))
    if given is not None or written is not None:  # Anthropic, Responses, LangChain
        read = integer(get("cache_read_input_tokens"))
        given = _total(given, read, integer(get("cache_creation_input_tokens")))
        cached = first(
            members(first(fields, "input_tokens_details", "input_token_details")), "cached_tokens", "cache_read"
        )
        details = members(first(fields, "output_tokens_details", "output_token_details"))
        reasoning = first(details, "reasoning_tokens", "reasoning", "thinking_tokens")
        return given, written, integer(cached) if read is None else read, integer(reasoning)
    if get("prompt_token_count") is None and get("promptTokenCount") is None:
        return _NO_COUNTS
    thoughts = integer(first(fields, "thoughts_token_count", "thoughtsTokenCount"))
    written = integer(first(fields, "candidates_token_count", "candidatesTokenCount"))
    given = integer(first(fields, "prompt_token_count", "promptTokenCount"))
    from_tools = integer(first(fields, "tool_use_prompt_token_count", "toolUsePromptTokenCount"))
    cached = integer(first(fields, "cached_content_token_count", "cachedContentTokenCount"))
    return _total(given, from_tools), thoughts if written is None else _total(written, thoughts), cached, thoughts


def finish_reason(fields: Any) -> str:
    reason = fields.get("finish_reason") or first(fields, "finishReason", "stop_reason", "done_reason")
    if reason is None:
        if fields.get("object") != "response" and fields.get("incomplete_details") is None:
            return ""
        status = string(members(fields.get("incomplete_details")).get("reason") or fields.get("status"))
        return {"completed": "stop", "in_progress": "", "queued": ""}.get(status, status)
    return string(reason) or string(members(reason).get("type"))


def is_length_reason(reason: str) -> bool:
    return reason.lower() in _LENGTH_REASONS
