"""Shares a payload's limit out among its long fields."""

from dataclasses import dataclass
from typing import Any

# The order in which fields give way.
FLOATS, INTEGERS, TEXT = 0, 1, 2


def cut_mark(count: int, unit: str) -> str:
    return f"[cut: {count} more {unit}]"


@dataclass
class LongField:
    """A long string or number list, held by reference until its share is known."""

    value: Any
    rank: int
    bytes_per_item: float
    share: float
    # An argument or one of its members.
    shallow: bool
    recorded: Any = None


def share_out(fields: list[LongField], room: float) -> None:
    """Shrink the largest first: logprobs, then ids, then text. Modest fields are touched only after all three."""
    # Small arguments stay whole even beside thousands of fields of their own size.
    spared = {id(field) for field in [each for each in fields if each.shallow and each.share <= room / 128][:32]}
    room -= sum(field.share for field in fields if id(field) in spared)
    fields = [field for field in fields if id(field) not in spared]
    modest = room / 16
    for rank in (FLOATS, INTEGERS, TEXT):
        ranked = [field for field in fields if field.rank == rank]
        _level(ranked, room - sum(field.share for field in fields if field.rank != rank), modest)
    _level(fields, room, 0)


def _level(fields: list[LongField], room: float, floor: float) -> None:
    """Give all fields the same maximum size, chosen so that they fit, but not less than `floor`."""
    fields = sorted(fields, key=lambda field: field.share)
    for position, field in enumerate(fields):
        field.share = min(field.share, max(room / (len(fields) - position), floor))
        room -= field.share
