"""Where the rollouts of one group part ways."""

import itertools
import operator
from typing import Any

from otel_rollout.analysis._trace import Trace, message_text


def first_difference(one: Trace, other: Trace) -> dict[str, Any] | None:
    """The first place where `other`'s transcript differs from `one`'s, or None if they are the same."""
    absent: dict[str, Any] = {}
    for number, (ours, theirs) in enumerate(itertools.zip_longest(one.transcript, other.transcript, fillvalue=absent)):
        our_text, their_text = message_text(ours), message_text(theirs)
        if our_text != their_text or ours.get("role") != theirs.get("role"):
            offset = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, our_text, their_text)))
            return {
                "message": number,
                "role": theirs.get("role") or ours.get("role"),
                "character": offset,
                "shared": their_text[max(offset - 30, 0) : offset],
                "then": their_text[offset : offset + 40],
                "instead_of": our_text[offset : offset + 40],
            }
    return None
