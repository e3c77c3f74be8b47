"""Reading stored JSON that a later version may have added keys to."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any


def known_fields(kind: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that name a field of the dataclass `kind`."""
    return {field.name: stored[field.name] for field in fields(kind) if field.name in stored}
