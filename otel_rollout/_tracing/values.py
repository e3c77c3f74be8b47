"""Users' values as attributes and as numbers."""

import hashlib
import numbers
from collections.abc import Mapping
from typing import Any

import orjson

from otel_rollout._payload import arrays
from otel_rollout._payload.encoder import Encoder
from otel_rollout._payload.secrets import MASK
from otel_rollout._payload.walk import clean_text

_attribute_encoder = Encoder(64_000)
_prompt_encoder = Encoder(8 << 20)


def attribute_value(value: Any) -> Any:
    """Keep native types, unwrap numpy and tensor scalars, and write anything else as JSON text."""
    if arrays.is_array(value) and not value.shape and (item := arrays.array_values(value)) is not None:
        value = item
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else str(value)
    if isinstance(value, float):
        return float(value)
    text = _attribute_encoder.encode(value)
    return orjson.loads(text.encode()) if text.startswith('"') else str(text)


def attribute_values(attributes: Mapping[str, Any], encoder: Encoder) -> dict[str, Any]:
    cleaned = ((clean_text(str(key)), value) for key, value in attributes.items() if value is not None)
    return {key: MASK if encoder.secrets.hides(key, value) else attribute_value(value) for key, value in cleaned}


def as_number(value: Any) -> float | None:
    """None for anything that is not one number."""
    try:
        if arrays.is_array(value):
            value = value.item()
        return float(value) if isinstance(value, numbers.Number | str) else None  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError, RuntimeError, AttributeError):
        return None


def key_part(name: object) -> str:
    # A dot would make "format" a prefix of "format.strict".
    return clean_text(str(name))[:100].replace(".", "_") or "_"


def field_of(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return value.get(name)
    try:
        return getattr(value, name, None)
    except Exception:  # the user's own __getattr__
        return None


def prompt_hash(prompt: Any) -> int:
    """The same on every host and run. 53 bits, which JavaScript and so every backend's page holds exactly."""
    canonical = orjson.dumps(orjson.loads(_prompt_encoder.encode(prompt).encode()), option=orjson.OPT_SORT_KEYS)
    return int.from_bytes(hashlib.blake2b(canonical, digest_size=8).digest(), "big") >> 11
