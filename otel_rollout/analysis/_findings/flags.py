"""A finding for each flag: how many rollouts have it, whether they are growing in number, and if it is rewarded."""

from collections.abc import Iterator

from otel_rollout.analysis._finding import (
    GETS_WORSE,
    IS_BROKEN,
    NOTE,
    Finding,
    counted,
    percent,
    step_range,
)
from otel_rollout.analysis._findings.series import Point, Series
from otel_rollout.analysis._findings.shifts import Trend
from otel_rollout.analysis._findings.siblings import contest

_MEANINGS = {
    "repetition": "fell into a loop",
    "garbled": "had garbled text",
    "truncated": "hit the length limit",
    "empty_turn": "had a turn in which the model wrote nothing",
    "reward_error": "got a reward although the reward function failed",
    "drift": "had retokenisation drift (a turn did not begin with the last one's tokens)",
}
_SURE = 3.5
_RARE = 0.02
_FEWEST_SUDDEN, _CHANCE = 5, 1e-3


def flagged(*names: str) -> str:
    return f"trace_id IN (SELECT trace_id FROM _flags WHERE name IN ({', '.join(map(repr, names))}))"


def _from_to(trend: Trend, *ranges: tuple[int, int]) -> str:
    return "from " + " to ".join(f"{percent(trend.mean(*steps))} in {step_range(*steps)}" for steps in ranges)


def _sudden_start(points: list[Point]) -> int | None:
    """The step of the first flag, if so many groups had none before it that chance cannot be the reason."""
    having = [at for at, point in enumerate(points) if point.mean]
    # A burst that has passed is no growth.
    if len(having) < _FEWEST_SUDDEN or having[-1] < 0.75 * len(points) + 0.25 * having[0]:
        return None
    start = points[having[0]].group.step
    chance = (sum(point.group.step >= start for point in points) / len(points)) ** len(having)
    return start if chance < _CHANCE else None


def _growth(series: Series, has_flag: str) -> tuple[str, int | None]:
    """In words, and the step from which there are more."""
    trend = Trend(points := series.points(f"({has_flag})::INT"))
    if (start := _sudden_start(points)) is not None:
        early, late = (trend.steps[0], max(step for step in trend.steps if step < start)), (start, trend.steps[-1])
        return f"they are growing in number, {_from_to(trend, early, late)}", start
    shifts = [shift for shift in trend.shifts() if shift.score]
    if not shifts:
        return "there are too few steps and groups to say whether they are growing in number", None
    shift = max(shifts, key=lambda shift: abs(shift.score))
    early, late = trend.ends(shift.window)
    if abs(shift.score) < _SURE or (trend.mean(*late) - trend.mean(*early)) * shift.score <= 0:
        return "their share is not clearly changing", None
    grows = shift.score > 0
    how = "growing in number" if grows else "becoming rarer"
    return f"they are {how}, {_from_to(trend, early, late)}", shift.window.split if grows else None


def flag_findings(series: Series) -> Iterator[Finding]:
    for name, meaning in _MEANINGS.items():
        has_flag = flagged(name)
        (row,) = series.run.query(f"""
            SELECT count(*) AS total, count(*) FILTER (has) AS count, min(step) FILTER (has) AS step,
                   count(*) FILTER (has AND is_cut) AS cut, count(*) FILTER (has AND loops) AS looping
            FROM (SELECT step, {has_flag} AS has, {flagged("truncated")} AS is_cut, {flagged("repetition")} AS loops
                  FROM {series.rollouts})""")
        # A loop runs on until the limit stops it, and is told of once.
        if not row["count"] or (name == "truncated" and row["looping"] == row["count"]):
            continue
        rollouts = counted(row["count"], f"{series.name} rollout" if series.is_validation else "rollout")
        text = f"{series.prefix}{rollouts} ({percent(row['count'], row['total'])}) {meaning}"
        text += f", and {row['cut']:,} of them hit the length limit" if name == "repetition" and row["cut"] else ""
        growth, grows_from = _growth(series, has_flag)
        against = contest(series, has_flag)
        text += f"; {growth}" + ("" if series.is_validation else f"; {against}")
        is_rewarded = against.verdict > 0 and not series.is_validation
        is_rare = row["count"] < _RARE * row["total"] and name not in ("reward_error", "drift")
        rank = GETS_WORSE if grows_from is not None or is_rewarded else NOTE if is_rare else IS_BROKEN
        examples = series.examples(has_flag, "step DESC, reward DESC")
        details = {"growing": grows_from is not None, "rewarded": is_rewarded, "validation": series.is_validation}
        step = row["step"] if grows_from is None else grows_from
        yield Finding(name, text, rank, step, row["count"], examples, row["count"] / row["total"], details)
