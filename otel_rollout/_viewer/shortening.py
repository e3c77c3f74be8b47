"""Shortens a rollout that is too large for a report. Every cut leaves a mark that says how much is missing."""

from typing import Any

from otel_rollout._viewer.json_text import to_json
from otel_rollout.analysis._database import Row

_LONGEST, _SHORTEST = 1 << 20, 128


def _cut(value: Any, characters: int) -> Any:
    if isinstance(value, str) and len(value) > characters:
        mark = f"[{len(value) - characters:,} characters left out of this report]"
        return f"{value[: characters // 2]}\n{mark}\n{value[-characters // 2 :]}"
    if isinstance(value, list | tuple):
        return [_cut(item, characters) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"image"} and str(value["image"]).startswith("data:") and len(value["image"]) > characters:
        return {"text": "[an image left out of this report]"}
    return {key: _cut(item, characters) for key, item in value.items()}


def _fewer_messages(thread: Row, most: int) -> Row:
    if (extra := len(thread["messages"]) - most) <= 1:
        return thread
    first, last = thread["messages"][: most // 2], thread["messages"][-most // 2 :]
    parts = [{"text": f"[{extra:,} messages left out of this report]"}]
    return thread | {
        "messages": [*first, {"role": "gap", "name": None, "reasoning": None, "parts": parts, "calls": []}, *last]
    }


def within(page: Row, size: int) -> Row:
    """The page with its longest texts, and then its longest lists, halved until it has about that many bytes."""
    shorter, characters = page, _LONGEST
    while len(to_json(shorter)) > size and characters >= _SHORTEST:
        most = max(characters // 32, 4)
        lists = {name: page[name][:most] for name in ("spans", "other_calls")}
        lists["threads"] = [_fewer_messages(thread, most) for thread in page["threads"][:most]]
        missing = {name: len(page[name]) - len(kept) for name, kept in lists.items()}
        shorter = _cut(page | lists, characters) | {"row": page["row"], "links": page["links"], "shortened": missing}
        characters //= 2
    return shorter
