"""The checks on what the rewards cannot teach: `flat_groups`, `reward_noise`, `never_solved` and `always_solved`."""

import math
from collections.abc import Iterator

from otel_rollout._journal.sql import in_traces, literal
from otel_rollout.analysis._finding import EXAMPLES, Finding, counted, listed, number, percent, quoted
from otel_rollout.analysis._findings.group_figures import FLAT, PART, REWARD
from otel_rollout.analysis._findings.parts import outcome_among
from otel_rollout.analysis._findings.series import Series

_FEWEST_STEPS, _FEWEST_ROLLOUTS = 3, 8
_NAMED = 3
_FEWEST_REPEATS, _SOME_NOISE, _MUCH_NOISE = 10, 0.02, 0.5
_MOSTLY_FLAT, _MOSTLY_SOLVED, _FEWEST_GROUPS = 0.7, 0.7, 30


def _examples(series: Series, condition: str) -> tuple[str, ...]:
    rows = series.run.tuples(f"""
        SELECT trace_id FROM {series.figure_rows} WHERE {condition} ORDER BY step DESC, trace_id LIMIT {EXAMPLES}""")
    return tuple(trace_id for (trace_id,) in rows)


def _are_mostly_solved(series: Series, since: int) -> bool:
    """Whether most flat groups from this step on scored above those whose rollouts differed."""
    groups = f"(FROM {series.figure_rows} WHERE figure = '{REWARD}')"
    ((share,),) = series.run.tuples(f"""
        SELECT avg((low > (SELECT avg(total / size) FROM {groups} WHERE size > 1 AND NOT is_flat))::INT)
        FROM {groups} WHERE step >= {since} AND grp IN
            (SELECT grp FROM {series.figure_rows} WHERE figure = '{FLAT}' AND total > 0)""")
    return (share or 0) >= _MOSTLY_SOLVED


def flat_groups(series: Series) -> Iterator[Finding]:
    groups, outcome = series.total(FLAT), outcome_among(series.parts)
    flat, undecided = round(groups.sum), series.total(PART + outcome).flat if outcome else 0
    if not flat and 2 * undecided < groups.size:
        return
    late_steps = series.steps[len(series.steps) * 3 // 4 :]
    late = series.total(FLAT, late_steps)
    is_mostly = late.size >= _FEWEST_GROUPS and late.mean >= _MOSTLY_FLAT
    same = f"{flat} of {groups.size} groups gave all their rollouts the same reward or had only one reply"
    clauses = [f"{same}, and so taught nothing"] if flat else []
    headline = f"{percent(flat or undecided, groups.size)} of groups taught nothing"
    is_solved = is_mostly and _are_mostly_solved(series, late_steps[0])
    if is_mostly or (late.size >= _FEWEST_GROUPS and late.mean >= max(2 * groups.mean, 0.2)):
        headline = f"{percent(late.mean)} of groups from step {late_steps[0]} taught nothing"
        why = ", mostly with a high reward" if is_solved else ""
        clauses.append(f"from step {late_steps[0]} that was {percent(late.mean)} of them{why}")
    if undecided > flat:
        clauses.append(f"in {undecided} of {groups.size} groups {outcome} was the same for all, so other parts decided")
    which = f"figure = '{FLAT}' AND total > 0" if flat else f"figure = {literal(f'{PART}{outcome}')} AND is_flat"
    yield series.finding(
        "flat_groups",
        "warning" if is_mostly and not is_solved else "note",
        headline + ("" if flat else f" about {outcome}"),
        "; ".join(clauses),
        count=flat or undecided,
        trace_ids=_examples(series, which),
        weight=groups.mean,
    )


def reward_noise(series: Series) -> Iterator[Finding]:
    """Siblings that gave the very same reply show how much of a score is chance."""
    reward = series.total(REWARD)
    if reward.repeats < _FEWEST_REPEATS or reward.within < 1e-9:
        return
    share = min(reward.noise / reward.repeats / (reward.within / (reward.size - reward.groups)), 1)
    if share < _SOME_NOISE:
        return
    totals = {part: series.total(PART + part) for part in series.parts}
    spreads = {part: math.sqrt(total.noise / total.repeats) for part, total in totals.items() if total.noise > 1e-9}
    noisy = sorted(spreads, key=lambda part: -spreads[part])
    name, spread = (noisy[0], spreads[noisy[0]]) if noisy else ("the reward", math.sqrt(reward.noise / reward.repeats))
    headline = f"{name} gives the same reply different scores"
    text = f"{headline} (by a standard deviation of {number(spread)}, over {reward.repeats:,} repeated replies)"
    text += f", as {listed(noisy[1:])} can too" if noisy[1:] else ""
    text += f"; such noise makes {percent(share)} of the variance between siblings"
    yield series.finding(
        "reward_noise",
        "warning" if share >= _MUCH_NOISE else "note",
        headline,
        text,
        count=reward.repeats,
        trace_ids=_examples(series, f"figure = '{REWARD}' AND noise > 1e-9"),
        weight=share,
        part=next(iter(noisy), None),
    )


def scale_of(low: float, high: float) -> tuple[float, float]:
    """What failing and solving score. Below 0 there are usually only penalties."""
    return 0 if low < 0 < high else low, high


def solved_or_not(series: Series) -> Iterator[Finding]:
    """By the part that says whether a prompt was solved, if there is one, since a judge's noise would hide it."""
    part = outcome_among(series.parts)
    groups = f"(FROM {series.figure_rows} WHERE figure = {literal(PART + part if part else REWARD)})"
    ((low, high),) = series.run.tuples(f"SELECT quantile_disc(low, 0.03), quantile_disc(high, 0.97) FROM {groups}")
    if low is None or high - low < 1e-6:
        return
    low, high = scale_of(low, high)
    for is_never, count, seen, rollouts, worst, best, ids in series.run.tuples(f"""
        SELECT best <= {low + 0.25 * (high - low)!r} AS is_never, count(*), any_value(seen), sum(rollouts)::BIGINT,
               min(worst), max(best), list(trace_id ORDER BY rollouts DESC, prompt_key)[:{EXAMPLES}]
        FROM (SELECT prompt_key, min(low) AS worst, max(high) AS best, sum(size) AS rollouts,
                     arg_max(trace_id, step) AS trace_id, count(*) OVER () AS seen
              FROM {groups} WHERE prompt_key IS NOT NULL GROUP BY prompt_key
              HAVING count(DISTINCT step) >= {_FEWEST_STEPS} AND rollouts >= {_FEWEST_ROLLOUTS})
        WHERE best <= {low + 0.25 * (high - low)!r} OR worst >= {high - 0.1 * (high - low)!r}
        GROUP BY is_never ORDER BY is_never DESC"""):
        check = "never_solved" if is_never else "always_solved"
        named = series.run.tuples(f"""
            SELECT sample_index, prompt FROM {series.rollouts} WHERE {in_traces(set(ids[:_NAMED]))}
            ORDER BY sample_index, prompt""")
        names = [" ".join(filter(None, (_sample(index), prompt and quoted(prompt)))) for index, prompt in named]
        limit = f"above {number(best)}" if is_never else f"below {number(worst)}"
        how = f"{'was' if count == 1 else 'were'} {check.replace('_', ' ')}"
        text = (
            f"{count:,} of the {counted(seen, 'prompt')} seen in {_FEWEST_STEPS} or more steps {how}, as "
            f"{counted(rollouts, 'rollout')} never scored {limit}{f' on {part}' if part else ''}"
            f"{', such as' if count > _NAMED else ':'} {'; '.join(names)}"
        )
        headline = f"{counted(count, 'prompt')} {how}"
        yield series.finding(
            check, "note", headline, text, count=count, trace_ids=tuple(ids), weight=count / seen, part=part
        )


def _sample(index: object) -> str:
    return "" if index is None else f"sample {str(index)[:40]}"
