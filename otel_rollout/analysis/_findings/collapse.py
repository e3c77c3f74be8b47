"""The `collapse` check: the policy broke down. It lists the symptoms in the order in which they came."""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from otel_rollout.analysis._finding import Finding, Move, number, percent, step_range
from otel_rollout.analysis._findings.group_figures import CHARACTERS, FLAG, REWARD, ROLLOUTS, TOKENS
from otel_rollout.analysis._findings.series import Series
from otel_rollout.analysis._findings.shifts import Window, prompts_repeat
from otel_rollout.analysis._findings.trainer_metrics import TrainerMetrics, trainer_metrics

# Shares of what the policy earned at its best, above what a useless one earns.
_LOSS, _LOSS_WITHOUT_SYMPTOMS, _FIRST_LOSS, _RECOVERED = 0.4, 0.6, 0.15, 0.2
# In standard errors: of the steps' means, and with each prompt compared with those of its kind.
_SURE, _SURE_WITHIN_KINDS = 5, 3.5
_LEVEL_STEPS, _LEVEL_GROUPS, _FALL_STEPS, _FALL_GROUPS = 5, 24, 2, 12
_MOST_TRIED = 6
_LOOKBACK, _NAN_STEPS = 15, 3
# By what factor a figure must rise, or fall, to have moved.
_FACTORS = {
    "learning_rate": (2, math.inf),
    "grad_norm": (2, 10),
    "kl": (5, math.inf),
    "clip_share": (4, math.inf),
    "entropy": (1.7, 2.5),
    "length": (1.5, 1.5),
}
# For shares of the rollouts: by how much they must rise, and what they are.
SHARES = {
    "loops": (0.2, "loops"),
    "garbled": (0.2, "garbled replies"),
    "truncated": (0.2, "replies that hit the length limit"),
    "sameness": (0.35, "replies that are the same as a sibling's"),
}
# Harder prompts bring these too.
_NO_PROOF = ("length", "truncated", "grad_norm", "learning_rate", "sameness")


class Symptom(NamedTuple):
    step: int
    name: str
    words: str
    # For a figure that went on moving: the step at which it was furthest.
    peak_step: int | None = None


class Fall(NamedTuple):
    # Places in the list of steps: the best stretch before it, where it began, and just past where it was clear.
    best: range
    begin: int
    end: int
    level: float
    # What it had to lose.
    height: float


def signals(series: Series, metrics: TrainerMetrics) -> dict[str, dict[int, float]]:
    """Each figure that may be a symptom, by step."""
    sizes = {step: series.totals[ROLLOUTS][step] for step in series.steps}
    length = TOKENS if series.total(TOKENS).size > 0.9 * series.total(ROLLOUTS).size else CHARACTERS
    found = {name: values for name, values in metrics.values.items() if name in _FACTORS}
    found["length"] = {step: total.mean for step in sizes if (total := series.total(length, [step])).size}
    for name, flag in (("loops", "repetition"), ("garbled", "garbled"), ("truncated", "truncated")):
        found[name] = {step: series.total(FLAG + flag, [step]).size / total.size for step, total in sizes.items()}
    found["sameness"] = {step: total.repeats / max(total.size - total.groups, 1) for step, total in sizes.items()}
    return found


def _symptom(name: str, values: dict[int, float], since: int) -> Symptom | None:
    """Its first lasting move from the level that it had before `since`."""
    earlier = [value for step, value in values.items() if step < since][-_LOOKBACK:]
    later = [(step, value) for step, value in values.items() if step >= since]
    if not earlier or not later:
        return None
    usual = statistics.median(earlier)
    if name in SHARES:
        high, low = usual + SHARES[name][0], -math.inf
    else:
        # A KL or a clip share begins at 0, from which any value is a large factor.
        high, low = max(usual * _FACTORS[name][0], 0.01 * (name in ("kl", "clip_share"))), usual / _FACTORS[name][1]
    for at, (step, value) in enumerate(later):
        ahead = [each for _, each in later[at : at + 3]]
        if sum(each > high for each in ahead) >= 2 and value > high:
            how, (peak_step, reached) = "rose", max(later[at:], key=lambda point: point[1])
        elif sum(each < low for each in ahead) >= 2 and value < low and low > 0:
            how, (peak_step, reached) = "fell", min(later[at:], key=lambda point: point[1])
        else:
            continue
        what, shown = (SHARES[name][1], percent) if name in SHARES else (name, number)
        words = f"{what} {how} from the usual {shown(usual)} to {shown(reached)}"
        if how == "rose" and (lowest := min(each for _, each in later[at:])) < low / 2:
            words += f", and later fell to {number(lowest)}"
        return Symptom(step, name, words, peak_step)
    return None


def _symptoms(series: Series, metrics: TrainerMetrics, begin: int) -> list[Symptom]:
    """`begin` is a place in the list of steps."""
    since = series.steps[max(begin - max(_LOOKBACK, begin // 20), min(4, begin), 1)]
    found = [each for name, values in signals(series, metrics).items() if (each := _symptom(name, values, since))]
    if start := _nan_start(metrics):
        found.append(Symptom(start, "nan", f"{metrics.not_finite[start]} became NaN or infinite"))
    return found


def _nan_start(metrics: TrainerMetrics) -> int | None:
    """Training in 16 bits skips a step now and then, and its first steps too, so only a lasting NaN counts."""
    steps = sorted(metrics.not_finite)
    broken = list(itertools.takewhile(metrics.not_finite.get, reversed(steps)))
    needed = _NAN_STEPS if len(broken) < len(steps) else 5 * _NAN_STEPS
    return broken[-1] if len(broken) >= needed else None


class _Rewards:
    """The mean reward of each step, and how much such a mean varies by chance."""

    def __init__(self, series: Series) -> None:
        lows = series.run.tuples(f"""
            SELECT quantile_disc(low, 0.1) FROM {series.figure_rows} WHERE figure = '{REWARD}'
            GROUP BY step HAVING step IS NOT NULL ORDER BY 1 LIMIT 3""")
        # What a useless reply earns.
        self.lowest: float = lows[-1][0] if lows else 0
        self._totals = [series.total(REWARD, [step]) for step in series.steps]
        self._sizes, self._sums, self._groups = (
            [0, *itertools.accumulate(getattr(total, name) for total in self._totals)]
            for name in ("size", "sum", "groups")
        )

    def __len__(self) -> int:
        return len(self._totals)

    def mean(self, places: range) -> float:
        size = self._sizes[places.stop] - self._sizes[places.start]
        return float(self._sums[places.stop] - self._sums[places.start]) / size if size else math.nan

    def ending_at(self, end: int, steps: int, groups: int) -> range | None:
        """The shortest run of steps with so many steps and groups."""
        enough = (at for at in range(end - steps, -1, -1) if self._groups[end] - self._groups[at] >= groups)
        return None if (begin := next(enough, None)) is None else range(begin, end)

    def error(self, before: int) -> float:
        """Of one step's mean, from the last steps before this place: by their groups, or by their jumps if more."""
        totals = [total for total in self._totals[:before] if total.size][-30:]
        between = sum(total.squares - total.within - total.sum**2 / total.size for total in totals)
        freedom = max(sum(total.groups - 1 for total in totals), 1)
        by_groups = between / freedom / statistics.fmean(total.size for total in totals)
        jumps = [(later.mean - earlier.mean) ** 2 / 2 for earlier, later in itertools.pairwise(totals)]
        return math.sqrt(max(by_groups, statistics.fmean(jumps or [0]), 1e-12))


def _falls(rewards: _Rewards, start: int) -> Iterator[Fall]:
    """Each step at which the reward was clearly far below its best since the place `start`."""
    best, level, lowest = None, -math.inf, rewards.lowest
    for end in range(start + 1, len(rewards) + 1):
        if not (late := rewards.ending_at(end, _FALL_STEPS, _FALL_GROUPS)):
            continue
        early = rewards.ending_at(late.start, min(_LEVEL_STEPS, max(late.start - start, 3)), _LEVEL_GROUPS)
        if early and early.start >= start and (rewards.mean(early) > level or (best and len(best) < _LEVEL_STEPS)):
            best, level = early, rewards.mean(early)
        # Below 0 there are often only noise and penalties, and ratings begin at 1.
        height = level - (lowest if level <= 0 or lowest < -0.7 * level else min(max(lowest, 0), level / 2))
        if not best or not 0 < _LOSS * height <= (lost := level - rewards.mean(late)):
            continue
        if not all(level - rewards.mean(range(at, at + 1)) > _FIRST_LOSS * height for at in late[-2:]):
            continue
        begin = late.start
        while begin > best.stop and level - rewards.mean(range(begin - 1, begin)) > 2 * _FIRST_LOSS * height:
            begin -= 1
        while level - rewards.mean(range(begin, begin + 1)) <= _FIRST_LOSS * height:
            begin += 1
        if lost >= _SURE * rewards.error(best.stop) * math.sqrt(1 / len(best) + 1 / (len(late) + 0.5)):
            yield Fall(best, begin, end, level, height)


def _holds_within_kinds(series: Series, fall: Fall) -> bool:
    """Whether the same prompts, or those of the same data set, do worse too."""
    window = Window(series.steps[fall.best.start], series.steps[fall.begin])
    return series.until(series.steps[fall.end - 1]).trend().shift(window).score <= -_SURE_WITHIN_KINDS


def _has_recovered(rewards: _Rewards, fall: Fall) -> int | None:
    """The place from which it was back at its level."""
    for end in range(fall.end + 1, len(rewards) + 1):
        late = rewards.ending_at(end, _LEVEL_STEPS, _LEVEL_GROUPS)
        if late and late.start >= fall.end and fall.level - rewards.mean(late) < _RECOVERED * fall.height:
            return late.start
    return None


def _breakdowns(series: Series, metrics: TrainerMetrics, rewards: _Rewards) -> Iterator[tuple[Fall, int | None]]:
    """Each with where it was over, if it is. A change to harder prompts lowers the reward too, and is none."""
    symptoms = functools.cache(lambda begin: _symptoms(series, metrics, begin))
    have_come_before = functools.cache(lambda: prompts_repeat([point.group for point in series.points()]))

    def has_proof(fall: Fall) -> bool:
        lost = fall.level - rewards.mean(range(fall.end - _FALL_STEPS, fall.end))
        proofs = (each.step for each in symptoms(fall.begin) if each.name not in _NO_PROOF)
        is_deep = lost >= _LOSS_WITHOUT_SYMPTOMS * fall.height
        return is_deep or any(step <= series.steps[fall.end - 1] for step in proofs) or have_come_before()

    start: int | None = 0
    while start is not None:
        tried = list(itertools.islice(filter(has_proof, _falls(rewards, start)), _MOST_TRIED))
        if fall := next((each for each in tried if _holds_within_kinds(series, each)), None):
            yield fall, (start := _has_recovered(rewards, fall))
        else:  # the lower level is the usual one from now on
            start = tried[-1].end - _FALL_STEPS if len(tried) == _MOST_TRIED else None


def _takeover(series: Series, rewards: _Rewards) -> int | None:
    """The place from which loops or garbled text took over, though the reward does not pay for them."""
    shares = [
        sum(series.total(FLAG + flag, [step]).size for flag in ("repetition", "garbled"))
        / series.totals[ROLLOUTS][step].size
        for step in series.steps
    ]
    if len(shares) < 6 or min(shares[-3:]) < 0.5 or statistics.fmean(shares[:3]) > 0.15:
        return None
    begin = max(at for at, share in enumerate(shares) if share <= 0.15) + 1
    earlier, later = rewards.mean(range(max(begin - _LEVEL_STEPS, 0), begin)), rewards.mean(range(begin, len(shares)))
    return None if later > earlier else begin


def _finding(series: Series, symptoms: list[Symptom], step: int, story: str, over_at: int | None = None) -> Finding:
    symptoms = sorted(symptoms, key=lambda each: each.step)
    others = [each for each in symptoms if each.name != "reward"]
    text = f"the policy broke down from step {step}{story}"
    if others:
        told = (f"in {step_range(each.step, each.peak_step or each.step)} {each.words}" for each in symptoms)
        text += f"; what moved, in order: {'; '.join(told)}"
    steps = series.steps_in(step, series.steps[-1] if over_at is None else over_at - 1) or series.steps[-1:]
    in_steps = f"step >= {step}" + ("" if over_at is None else f" AND step < {over_at}")
    return series.finding(
        "collapse",
        "critical" if over_at is None else "warning",
        f"the policy broke down at step {step}" + ("" if over_at is None else ", and recovered"),
        text,
        step=step,
        count=series.total(ROLLOUTS, steps).size,
        trace_ids=series.examples(f"step = {steps[-1]}", "reward"),
        condition=f"{series.in_experiment} AND {in_steps}",
        moved=tuple(Move(each.name, each.step) for each in symptoms),
    )


def collapses(series: Series) -> Iterator[Finding]:
    """Those that the run has recovered from are warnings."""
    if len(steps := series.steps) < 2:
        return
    metrics, rewards = trainer_metrics(series, steps[-1]), _Rewards(series)
    found: list[Finding] = []
    for fall, over_at in _breakdowns(series, metrics, rewards):
        during = series if over_at is None else series.until(steps[over_at - 1])
        known = metrics if over_at is None else trainer_metrics(series, steps[over_at - 1])
        late = range(max(len(during.steps) - 3, fall.end - _FALL_STEPS), len(during.steps))
        story = (
            f": the reward fell from {number(fall.level)} in {step_range(steps[fall.best[0]], steps[fall.best[-1]])} "
            f"to {number(rewards.mean(late))} in {step_range(steps[late[0]], steps[late[-1]])}"
        )
        story += "" if over_at is None else f", and was back by step {steps[over_at]}"
        symptoms = [*_symptoms(during, known, fall.begin), Symptom(steps[fall.begin], "reward", "the reward fell")]
        found.append(_finding(series, symptoms, steps[fall.begin], story, over_at and steps[over_at]))
    if not found or found[-1].severity != "critical":
        if (nan := _nan_start(metrics)) is not None:
            begin = min(sum(step < nan for step in steps), len(steps) - 1)
            story = f": {metrics.not_finite[nan]} has been NaN or infinite since"
            found.append(_finding(series, _symptoms(series, metrics, begin), nan, story))
        elif (taken := _takeover(series, rewards)) is not None:
            story = ": most replies are now loops or garbled"
            found.append(_finding(series, _symptoms(series, metrics, taken), steps[taken], story))
    # The second breakdown is news again.
    yield from (dataclasses.replace(each, cause=str(at + 1) * bool(at)) for at, each in enumerate(found))
