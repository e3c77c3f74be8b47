"""Progress as versioned JSON. Loading it runs no code and imports nothing."""

import json
from typing import Any

from otel_rollout._base.interruptions import reraise_interruption
from otel_rollout._payload import arrays

FORMAT = "otel_rollout.pipeline"
VERSION = 1


def _plain(value: Any) -> Any:
    if arrays.is_array(value) and not value.shape:
        return value.item()
    raise TypeError(f"a {type(value).__name__} is not JSON")


def _require_text_keys(value: Any) -> None:
    # json would turn them into strings without a word, and the resumed action would not find them.
    if isinstance(value, dict):
        if wrong := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"the key {wrong[0]!r} is not a string")
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        _require_text_keys(item)


def dump(progress: dict[str, Any]) -> bytes:
    try:
        data = json.dumps({"format": FORMAT, "version": VERSION, "action": progress}, default=_plain).encode()
        _require_text_keys(progress)
    except (TypeError, ValueError) as error:
        reraise_interruption(error)
        raise TypeError(
            f"cannot save the progress of {progress['name']!r}: {error}. Pass JSON values between actions, "
            "such as a checkpoint's path in place of the model"
        ) from None
    return data


def load(data: bytes | str) -> Any:
    try:
        saved = json.loads(data)
    except (ValueError, TypeError) as error:
        reraise_interruption(error)
        raise ValueError(f"this is not saved pipeline state, which is JSON: {error}") from None
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError("this JSON is not saved pipeline state: it did not come from dumps()")
    if saved.get("version") != VERSION:
        raise ValueError(f"this state has version {saved.get('version')!r}, not {VERSION}: upgrade otel-rollout")
    return saved.get("action")
