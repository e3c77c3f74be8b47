"""A finding: one plain sentence with its numbers, and the rollouts that show it."""

from dataclasses import dataclass, field
from typing import Any

EXAMPLES = 5
# Worst first.
LEARNS_A_TRICK, DIVERGES, GETS_WORSE, CHANGES, IS_BROKEN, WASTES, NOTE = range(7)


@dataclass
class Finding:
    check: str
    text: str
    rank: int = NOTE
    step: int | None = None
    count: int = 0
    trace_ids: list[str] = field(default_factory=list)
    # Orders the findings of one rank, the heaviest first.
    weight: float = 0
    details: dict[str, Any] = field(default_factory=dict)
    # For a straggler, the span that took the time.
    cause: str | None = None

    def as_json(self) -> dict[str, Any]:
        shared = {"check": self.check, "text": self.text, "step": self.step, "count": self.count}
        return shared | {"trace_ids": self.trace_ids} | self.details


def percent(part: float, whole: float = 1) -> str:
    """Only none is 0%, and only all is 100%."""
    share = 100 * part / whole if whole else 0
    return "under 1%" if 0 < share < 1 else "over 99%" if 99 < share < 100 else f"{share:.0f}%"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}" if abs(value) >= 0.1 else f"{value + 0:.2g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def step_range(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"


def shortened(text: str, limit: int = 200) -> str:
    return f"{text[: limit - 1]}…" if len(text) > limit else text


def quoted(text: str, limit: int = 100) -> str:
    return f'"{shortened(" ".join(text.split()), limit)}"'
