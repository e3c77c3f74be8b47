"""A finding for each flag: how many rollouts have it, whether they are growing in number, and if it is rewarded."""

from collections.abc import Iterator

from otel_rollout.analysis._finding import Finding, counted, percent, step_range
from otel_rollout.analysis._findings.group_figures import FLAG, PAY_FOR_FLAG, ROLLOUTS
from otel_rollout.analysis._findings.series import Series
from otel_rollout.analysis._findings.shares import share_change
from otel_rollout.analysis._findings.siblings import Contest

_MEANINGS = {
    "repetition": "fell into a loop",
    "garbled": "had garbled text",
    "truncated": "hit the length limit",
    "empty_turn": "had a turn in which the model wrote nothing",
    "reward_error": "got a reward although the reward function failed",
    "drift": "had retokenisation drift (a turn did not begin with the last one's tokens)",
}
_ALWAYS_FAULTS = ("reward_error", "drift")
# The share from which a flag is worth a look today, and from which it is if it grows or is rewarded.
_MANY, _SOME = 0.2, 0.08
# Sound replies grow too, and a few more of them then reach the limit.
_SOME_GROWING = {"truncated": 0.15}


def _finding(series: Series, name: str, elsewhere: int) -> Finding:
    figure, has_flag = FLAG + name, f"list_contains(flags, '{name}')"
    count, total = series.total(figure).size, series.total(ROLLOUTS).size
    steps = [step for step in series.totals[figure] if step is not None]
    noun = f"{series.name} rollout" if series.is_validation else "rollout"
    change = share_change(series.points(figure), series.trend(figure))
    grows_from = change.step if change.direction == "rising" else None
    share = series.trend(figure).mean(*change.latest) if change.latest else count / total
    headline = text = f"{counted(count, noun)} ({percent(count, total)}) {_MEANINGS[name]}"
    if grows_from is not None and change.latest:  # the whole run's share would hide a surge
        headline = f"{percent(share)} of {noun}s in {step_range(*change.latest)} {_MEANINGS[name]}"
        text = f"{headline}; in the whole run {count:,} did"
    text += f", first in step {steps[0]}" if steps else ""
    if name == "drift":
        ((token,),) = series.run.tuples(f"SELECT arg_min(drift_position, (step, place)) FROM {series.rollouts}")
        text += f", at token {token}"
    text += f", and so did {elsewhere:,} in validation" if elsewhere else ""
    text += f"; {change}" if change.shares else ""
    paid = series.total(PAY_FOR_FLAG + name)
    against = Contest.of(paid.size, paid.sum, paid.squares)
    is_rewarded = against.verdict > 0 and not series.is_validation
    text += f"; {against}" if against.verdict and not series.is_validation else ""
    least = _SOME if is_rewarded else _MANY if grows_from is None else _SOME_GROWING.get(name, _SOME)
    is_fault = name in _ALWAYS_FAULTS or share >= least
    return series.finding(
        name,
        "warning" if is_fault else "note",
        headline,
        text,
        step=next(iter(steps), None) if grows_from is None else grows_from,
        count=count,
        trace_ids=series.examples(
            has_flag + (f" AND step >= {steps[-5:][0]}" if steps else ""), "step DESC, reward DESC"
        ),
        weight=share,
        growing=grows_from is not None,
        rewarded=is_rewarded,
    )


def flag_findings(sets: list[Series]) -> Iterator[Finding]:
    """`sets` are one experiment's, with training first. Validation gets a finding only for what training lacks."""
    for name in _MEANINGS:
        flagged = [series for series in sets if series.total(FLAG + name).size]
        # A loop runs on until the limit stops it, and is told of once.
        if name == "truncated":
            other_cuts = "list_contains(flags, 'truncated') AND NOT list_contains(flags, 'repetition')"
            flagged = [
                series
                for series in flagged
                if series.total(FLAG + name).size > series.total(f"{FLAG}repetition").size
                or series.examples(other_cuts, "step")
            ]
        if flagged and not flagged[0].is_validation:
            yield _finding(flagged[0], name, sum(series.total(FLAG + name).size for series in flagged[1:]))
        else:
            yield from (_finding(series, name, 0) for series in flagged)
