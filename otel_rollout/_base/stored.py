"""Reading stored JSON that a later version may have added keys to."""

from collections.abc import Mapping
from typing import Any


def known_fields(kind: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that name a field of the dataclass `kind`."""
    return {name: value for name, value in stored.items() if name in kind.__dataclass_fields__}
