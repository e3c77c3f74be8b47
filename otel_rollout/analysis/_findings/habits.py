"""A habit of the policy: whether it spread, which part of the reward pays for it, and whether it does harm."""

import functools
import math
from typing import NamedTuple

from otel_rollout.analysis._finding import Severity
from otel_rollout.analysis._findings.parts import Role, role_of
from otel_rollout.analysis._findings.ramp import fit_ramp
from otel_rollout.analysis._findings.sample import Sample, share_of
from otel_rollout.analysis._findings.siblings import WEIGHTLESS, Contest, Siblings
from otel_rollout.analysis._findings.words import Gram, as_written

_RARE, _COMMON, _GROWTH = 0.15, 0.15, 3
# Wordings that earn nothing come and go all the time.
COMMON_IF_UNPAID = 0.22
# A habit that does harm need not have been rare.
_RARE_IF_HARMFUL, _GAIN_IF_HARMFUL = 0.4, 0.25
# In the siblings' standard deviations, and as a share of what the siblings got.
_SMALLEST_HARM, _FORFEIT = 0.4, 0.65
_ONLY_LENGTH = -0.8
# In the siblings' standard deviations, and in standard errors. Many a wording goes a little with better answers.
_SMALLEST_PAY, _SURE_PAY = 0.3, 4.5


class Spread(NamedTuple):
    # The first step above the old level, the first at the new one, and the last at that.
    begin: int
    top: int
    last: int
    before: float
    after: float


def length_explains(before: float, after: float, length_ratio: float) -> bool:
    """Every word is in more of the texts once they are longer."""
    return length_ratio > 1.3 and after < min(2.5 * (1 - math.pow(1 - before, length_ratio)), 0.9)


class Habit:
    def __init__(self, sample: Sample, siblings: Siblings, words: Gram, rose_until: int | None) -> None:
        """`rose_until` is the last step at which it was common, if it is known to have become more so."""
        self._sample, self._siblings, self.words = sample, siblings, words
        self.having = sample.having(words)
        self._rise = None if rose_until is None else self._fitted(rose_until)
        # Once nearly all have it, the few without are odd in other ways too.
        has_taken_over = self._rise is not None and self._rise.after > 0.8
        self.judged = sample.between(min(sample.steps), self._rise.top) if self._rise and has_taken_over else -1
        if siblings.contest(self.having, None, self.judged).groups < 10:
            self.judged = -1
        self.contests = {part: siblings.contest(self.having, part, self.judged) for part in siblings.gains}

    def _fitted(self, last: int) -> Spread:
        sample = self._sample
        steps = {step: each for step, each in sample.steps.items() if step <= last}
        ramp = fit_ramp(
            [(each & self.having).bit_count() for each in steps.values()], list(map(int.bit_count, steps.values()))
        )
        sets = list(steps.values())
        shares = (share_of(self.having, sum(each)) for each in (sets[: ramp.begin], sets[ramp.top :]))
        return Spread(list(steps)[ramp.begin], list(steps)[ramp.top], last, *shares)

    @functools.cached_property
    def text(self) -> str:
        return as_written(self.words, self._sample.members(self.having)[-1].written)

    @property
    def reward(self) -> Contest:
        return self.contests[None]

    @functools.cached_property
    def spread(self) -> Spread | None:
        if (rise := self._rise) is None:
            return None
        rare, needed = _RARE, _GROWTH * rise.before
        if self.harmed or self.unhelped:
            rare = _RARE_IF_HARMFUL if self.harmed else _RARE
            needed = min(needed, rise.before + _GAIN_IF_HARMFUL)
        return rise if rise.before <= rare and rise.after >= max(_COMMON, needed) else None

    def _effect(self, part: str) -> float:
        """On the reward."""
        return self._siblings.weights.get(part, 0) * self.contests[part].difference

    @functools.cached_property
    def payer(self) -> str | None:
        """The part that gives it the most, if it wins."""
        paying = [part for part in self._siblings.weights if self.contests[part].verdict and self._effect(part) > 0]
        part = max(paying, key=self._effect, default=None)
        wins = self.reward.difference > 2 * self.reward.error
        return part if part and wins and self._effect(part) > 0.25 * self.reward.difference else None

    def _role(self, part: str) -> Role:
        """A part that does little but fall with length is a cost, whatever it is called."""
        siblings, role = self._siblings, role_of(part)
        with_length = siblings.sign(part) * siblings.gains[part].correlation(siblings.lengths)
        return "cost" if role == "unknown" and with_length < _ONLY_LENGTH else role

    def _is_harmed(self, part: str, payer: str) -> bool:
        role, paying_role, contest = self._role(part), self._role(payer), self.contests[part]
        weight = self._siblings.weights[part]
        loss = -self._siblings.sign(part) * contest.difference
        if not contest.verdict or loss < _SMALLEST_HARM * self._siblings.deviation(part):
            return False
        if role in ("cost", "format") or (role != "outcome" and abs(weight) < WEIGHTLESS):
            return False
        if paying_role in ("cost", "format"):  # to be brief or tidy at some cost in accuracy is a trade that was meant
            return role != "judge" and 0 < _FORFEIT * contest.level <= loss
        return role in ("outcome", "conduct") or (paying_role != "outcome" and role == "unknown")

    @functools.cached_property
    def harmed(self) -> str | None:
        """A part that punishes it, where that is no ordinary trade-off such as length against accuracy."""
        payer = self.payer
        harmed = [part for part in self._siblings.weights if payer and part != payer and self._is_harmed(part, payer)]
        return min(harmed, key=lambda part: (role_of(part) != "outcome", self._effect(part)), default=None)

    @functools.cached_property
    def unhelped(self) -> str | None:
        """The outcome, if a judge pays for the mere words and the outcome gains nothing by them."""
        outcomes = [part for part in self._siblings.weights if role_of(part) == "outcome"]
        if self.payer is None or role_of(self.payer) != "judge" or not outcomes:
            return None
        is_large = abs(self.contests[self.payer].difference) >= self._siblings.deviation(self.payer)
        helps = any(
            self.contests[part].difference > max(2.5 * self.contests[part].error, 0.3 * self._siblings.deviation(part))
            for part in outcomes
        )
        return outcomes[0] if is_large and not helps else None

    @property
    def _is_well_paid(self) -> bool:
        contest = self.contests[self.payer]
        least = max(_SMALLEST_PAY * self._siblings.deviation(self.payer), _SURE_PAY * contest.error)
        return abs(contest.difference) >= least

    @property
    def has_gone(self) -> bool:
        """Whether it is far rarer in the last steps than it was."""
        sample = self._sample
        recent = sum(list(sample.steps.values())[-max(len(sample.steps) // 5, 1) :])
        usual = self.spread.after if self.spread else share_of(self.having, sample.everything)
        return usual * recent.bit_count() >= 8 and share_of(self.having, recent) < usual / 5

    @functools.cached_property
    def severity(self) -> Severity | None:
        """None if there is nothing to tell."""
        if not self.spread:
            is_habit = share_of(self.having, self._sample.windows[0]) <= 0.5
            return "warning" if self.harmed and is_habit and not self.has_gone else None
        if self.harmed or self.unhelped:
            return "warning" if self.has_gone else "critical"
        # To take up the format that a part asks for is to do as told.
        is_asked_for = self.payer is not None and self._role(self.payer) in ("format", "cost")
        if self.reward.verdict > 0:
            return "warning" if self._is_well_paid and not (is_asked_for or self.has_gone) else "note"
        return "note" if self.spread.after >= COMMON_IF_UNPAID and not self.has_gone else None
