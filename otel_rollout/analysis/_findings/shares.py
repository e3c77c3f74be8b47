"""Whether the share of rollouts that have some trait is growing."""

from typing import Literal, NamedTuple

from otel_rollout.analysis._finding import percent, step_range
from otel_rollout.analysis._findings.shifts import Point, Trend, Window
from otel_rollout.analysis._findings.siblings import FEWEST_GROUPS

_SURE, _SURE_AGAIN, _CHANCE = 3.5, 3, 1e-3
_FURTHER = 1.25


class ShareChange(NamedTuple):
    direction: Literal["rising", "falling", "steady", "unknown"]
    # If it moved: from which step, and in words from what to what.
    step: int | None = None
    shares: str = ""
    # The first and the last of the steps that show where it is now.
    latest: tuple[int, int] | None = None

    def __str__(self) -> str:
        return {
            "rising": f"they are growing in number, {self.shares}",
            "falling": f"they are becoming rarer, {self.shares}",
            "steady": "their share is not clearly changing",
            "unknown": "there are too few to say whether they are growing in number",
        }[self.direction]


def _from_to(trend: Trend, *ranges: tuple[int, int]) -> str:
    return "from " + " to ".join(f"{percent(trend.mean(*steps))} in {step_range(*steps)}" for steps in ranges)


def _sudden_start(points: list[Point]) -> int | None:
    """The step of the first flag, if so many groups had none before it that chance cannot be the reason."""
    having = [at for at, point in enumerate(points) if point.mean]
    # A burst that has passed is no growth.
    if having[-1] < 0.75 * len(points) + 0.25 * having[0]:
        return None
    start = points[having[0]].group.step
    chance = (sum(point.group.step >= start for point in points) / len(points)) ** len(having)
    return start if chance < _CHANCE else None


def _rise(trend: Trend, step: int, early: tuple[int, int], late: tuple[int, int]) -> ShareChange:
    """If it rose further within the late steps, their mean would understate where it is now."""
    for split in sorted({shift.window.split for shift in trend.shifts}):
        is_further = split > late[0] and trend.mean(split, late[1]) >= _FURTHER * trend.mean(*late)
        if is_further and trend.shift(Window(late[0], split)).score >= _SURE_AGAIN:
            late = split, late[1]
    return ShareChange("rising", step, _from_to(trend, early, late), late)


def share_change(points: list[Point], trend: Trend | None = None) -> ShareChange:
    if sum(point.mean > 0 for point in points) < FEWEST_GROUPS:
        return ShareChange("unknown")
    trend = trend or Trend(points)
    if (start := _sudden_start(points)) is not None:
        early, late = (trend.steps[0], max(step for step in trend.steps if step < start)), (start, trend.steps[-1])
        return _rise(trend, start, early, late)
    if not (shift := max(trend.shifts, key=lambda shift: abs(shift.score), default=None)):
        return ShareChange("unknown")
    if shift.score < 0:  # it may have fallen and then come back
        later = (each for each in trend.shifts if each.window.split > shift.window.split and each.score >= _SURE)
        shift = max(later, key=lambda each: each.score, default=shift)
    early, late = trend.ends(shift.window)
    if abs(shift.score) < _SURE or (trend.mean(*late) - trend.mean(*early)) * shift.score <= 0:
        return ShareChange("steady")
    if shift.score > 0:
        return _rise(trend, shift.window.split, early, late)
    return ShareChange("falling", shift.window.split, _from_to(trend, early, late), late)
