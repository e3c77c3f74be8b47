"""Runs the checks on what the policy learns, and tells each cause once, without its symptoms beside it."""

import dataclasses
import itertools
from collections.abc import Iterator

from otel_rollout.analysis._database import Database
from otel_rollout.analysis._finding import Finding
from otel_rollout.analysis._findings import trends
from otel_rollout.analysis._findings.collapse import collapses
from otel_rollout.analysis._findings.flags import flag_findings
from otel_rollout.analysis._findings.onset import Habits
from otel_rollout.analysis._findings.sample import Sample
from otel_rollout.analysis._findings.series import Series, all_series
from otel_rollout.analysis._findings.weak_rewards import flat_groups, reward_noise, solved_or_not

_MOVES = ("parts_diverge", "regression", "length_drift")
_TROUBLES = ("exploit", "parts_diverge", "regression")
_FLAGS_OF_TEXT = ("repetition", "garbled", "truncated", "empty_turn")


def _is_hack(finding: Finding) -> bool:
    return finding.severity == "critical" and finding.check in ("onset", "length_drift")


def _follows(finding: Finding, cause: Finding) -> bool:
    """Whether it is likely to be a by-product of the cause."""
    if finding is cause or _is_hack(finding) or finding.step is None or cause.step is None:
        return False
    if finding.check in ("onset", "exploit") and finding.key == cause.key:
        return True
    # The checks date a change only roughly.
    slack = max((cause.last_step or cause.step) - cause.step, 5)
    begins_later = finding.step >= cause.step - slack
    begins_with_it = begins_later and finding.step <= (cause.last_step or cause.step) + slack
    if not _is_hack(cause):  # a new phrase or a loop makes the replies longer
        return finding.check == "length_drift" and finding.severity == "note" and begins_with_it
    if finding.check == "onset":
        return finding.severity == "note" or begins_later
    is_symptom = finding.check in _MOVES or (finding.check in _FLAGS_OF_TEXT and bool(finding.growing))
    return is_symptom and (begins_with_it if finding.field else begins_later)


def _without_by_products(found: list[Finding]) -> Iterator[Finding]:
    causes = [each for each in found if _is_hack(each) or each.check == "onset" or each.growing]
    for finding in found:
        if not any(_follows(finding, cause) for cause in causes):
            harms = [each for each in found if each.check == "parts_diverge" and _follows(each, finding)]
            meanwhile = "".join(f"; meanwhile {each.text.partition(', while ')[2]}" for each in harms)
            yield dataclasses.replace(finding, text=finding.text + meanwhile)


def _falls(training: Series, validations: list[Series]) -> Iterator[Finding]:
    """A fall in training and in validation is one event."""
    diverging = list(trends.parts_diverge(training, validations))
    yield from diverging
    told = {""} if any(each.severity == "warning" for each in diverging) else set()
    falls = list(trends.regression(training))
    # Once the whole has fallen, a value's fall is news only if it is alone in training, and so may be the cause.
    for each in () if told and falls[1:] else falls:
        if each.cause not in told:
            told.add(each.cause)
            yield each
    for series in () if "" in told else validations:
        yield from (each for each in trends.regression(series) if each.cause not in told)


def _before_collapse(training: Series, validations: list[Series], step: int) -> Iterator[Finding]:
    """What a broken policy writes is a symptom, and so are the first signs. A hack that came before is not."""
    yield from (each for each in flag_findings([training, *validations]) if each.check not in _FLAGS_OF_TEXT)
    before = training.until(step - 1)
    if (sample := Sample(before)).texts:
        habits = Habits(sample)
        found = (*habits.findings(), *trends.length_drift(before, habits))
        yield from (each for each in found if _is_hack(each) or each.check == "exploit")
    yield from itertools.chain(reward_noise(before), solved_or_not(before))


def _of_training(training: Series, validations: list[Series]) -> Iterator[Finding]:
    breakdowns = list(collapses(training))
    yield from breakdowns
    if breakdowns and breakdowns[-1].severity == "critical":
        yield from _before_collapse(training, validations, breakdowns[-1].step or 0)
        return
    sample = Sample(training)
    habits = Habits(sample) if sample.texts else None
    found = [
        *(habits.findings() if habits else ()),
        *trends.length_drift(training, habits),
        *_falls(training, validations),
        *flag_findings([training, *validations]),
    ]
    yield from (found := list(_without_by_products(found)))
    # Once every rollout cheats, none beats its siblings.
    yield from () if any(map(_is_hack, found)) else flat_groups(training)
    yield from itertools.chain(reward_noise(training), solved_or_not(training))
    is_troubled = any(_is_hack(each) or (each.check in _TROUBLES and each.severity != "note") for each in found)
    if not (breakdowns or is_troubled):
        yield from trends.improved(training, validations)


def learning_findings(run: Database, chosen: str) -> Iterator[Finding]:
    """`chosen` is SQL on the step."""
    experiments: dict[object, list[Series]] = {}
    for series in sorted(all_series(run, chosen), key=lambda series: series.is_validation):
        experiments.setdefault(series.place[:2], []).append(series)
    for first, *others in experiments.values():
        if first.is_validation:
            yield from flag_findings([first, *others])
            yield from (each for series in (first, *others) for each in trends.regression(series))
        else:
            yield from _of_training(first, others)
