"""JSON for a page. As in the commands, NaN is the string "NaN"."""

from typing import Any

import orjson

from otel_rollout._journal.span_record import storable


def to_json(value: Any) -> bytes:
    """Safe inside a script element, since it holds no "<"."""
    return orjson.dumps(storable(value)).replace(b"<", b"\\u003c")
