"""The checks on figures that move: `parts_diverge`, `regression` and `length_drift`."""

import math
from collections import defaultdict
from collections.abc import Iterator

from otel_rollout._journal.sql import literal
from otel_rollout.analysis._finding import CHANGES, DIVERGES, GETS_WORSE, Finding, number, step_range
from otel_rollout.analysis._findings.series import Point, Series, field_value
from otel_rollout.analysis._findings.shifts import Shift, Trend, Window

# In standard errors. A run is tried at many splits and for many figures, so the usual 2 would cry wolf.
_SURE, _SURE_RISE = 4.2, 3.5
_SMALLEST_EFFECT = 0.2
_SMALLEST_LENGTH_RATIO = 1.4
_MOST_PARTS = 20


def _threshold(figures: int) -> float:
    return math.sqrt(_SURE**2 + 2 * math.log(max(figures, 1)))


def _moved(trend: Trend, window: Window, unit: str = "") -> str:
    early, late = trend.ends(window)
    before, after = (number(trend.mean(*steps)) for steps in (early, late))
    return f"from {before}{unit} in {step_range(*early)} to {after} in {step_range(*late)}"


def _really_moved(trend: Trend, shift: Shift, threshold: float) -> bool:
    """Its sign is that of the move. The plain means, which the sentence quotes, must agree."""
    if shift.score / threshold < 1 or abs(shift.effect) < _SMALLEST_EFFECT:
        return False
    early, late = trend.ends(shift.window)
    return (trend.mean(*late) - trend.mean(*early)) * threshold > 0


def _falls(trend: Trend, threshold: float) -> list[Shift]:
    found = [shift for shift in trend.shifts() if _really_moved(trend, shift, -threshold)]
    return sorted(found, key=lambda shift: shift.score)


def _part(name: str) -> str:
    return f"JOIN (SELECT trace_id, value AS part FROM _parts WHERE name = {literal(name)}) USING (trace_id)"


def _part_trends(series: Series) -> dict[str, Trend]:
    series.run.query("CREATE TABLE IF NOT EXISTS _parts AS SELECT trace_id, name, value FROM reward_parts")
    names = series.run.tuples(f"""
        SELECT name FROM {series.rollouts} JOIN _parts USING (trace_id) GROUP BY name
        ORDER BY count(*) DESC, name LIMIT {_MOST_PARTS}""")
    return {name: Trend(series.points("part", _part(name))) for (name,) in names}


def parts_diverge(training: Series, validations: list[Series]) -> Iterator[Finding]:
    """One finding, with all that fell while the figure that rose most did so."""
    parts = _part_trends(training)
    rising = {f"the reward part {name}": (trend, "part", _part(name)) for name, trend in parts.items()}
    falling = [(f"the part {name}", trend, training, _part(name)) for name, trend in parts.items()]
    for series in validations:
        falling.append((f"the {series.name} reward", Trend(series.points("reward")), series, ""))
        falling += [
            (f"{name} in {series.name}", each, series, _part(name)) for name, each in _part_trends(series).items()
        ]
    total = {"the training reward": (Trend(training.points("reward")), "reward", "")} if validations else {}
    pairs: dict[str, list[tuple[Shift, Shift, int]]] = defaultdict(list)
    for at, (_, trend, series, _) in enumerate(falling):
        falls = _falls(trend, _threshold(len(falling)))
        for name, (other, _, _) in (rising | (total if series.is_validation else {})).items():
            both = ((other.shift(fall.window), fall) for fall in falls)
            if found := next(((rise, fall) for rise, fall in both if _really_moved(other, rise, _SURE_RISE)), None):
                pairs[name].append((*found, at))
    if not pairs:
        return
    name = max(pairs, key=lambda name: (len(pairs[name]), max(rise.score for rise, _, _ in pairs[name])))
    trend, value, joined = (rising | total)[name]
    worst = sorted(pairs[name], key=lambda pair: pair[1].score)
    rise, fall, at = worst[0]
    # Each set once: its reward and the part that makes that reward say the same.
    told = list(
        {
            (falling[at][2].name if falling[at][2].is_validation else at): (fall, at) for _, fall, at in worst[::-1]
        }.values()
    )
    told.sort(key=lambda each: each[0].score)
    fell = ", and ".join(f"{falling[at][0]} fell {_moved(falling[at][1], fall.window)}" for fall, at in told[:3])
    _, fallen, series, fallen_part = falling[at]
    late = f"step >= {rise.window.split}"
    if series.is_validation:
        examples = series.examples(late, f"{'part' if fallen_part else 'reward'}, step DESC", fallen_part)
    else:
        also_fallen = fallen_part.replace("value AS part", "value AS fallen")
        examples = training.examples(late, f"fallen, {value} DESC, step DESC", f"{joined} {also_fallen}")
    text = f"{training.prefix}{name} rose {_moved(trend, rise.window)}, while {fell}"
    details = {"validation": any(falling[at][2].is_validation for _, at in told)}
    yield Finding(
        "parts_diverge",
        text,
        DIVERGES,
        fall.window.split,
        fallen.rollouts_from(fall.window.split),
        examples,
        0,
        details,
    )


def _regression(series: Series, trend: Trend, fall: Shift, field: str = "", value: str = "") -> Finding:
    which = f" for {field} = {field_value(value)[:80]}" if field else ""
    reward = f"the {series.name} reward" if series.is_validation else "the reward"
    joined = f"JOIN (FROM _fields WHERE field = {literal(field)} AND value = {literal(value)}) USING (trace_id)"
    split = fall.window.split
    return Finding(
        "regression",
        f"{series.prefix}{reward}{which} fell {_moved(trend, fall.window)}",
        GETS_WORSE,
        split,
        trend.rollouts_from(split),
        series.examples(f"step >= {split}", "reward, step DESC", joined if field else ""),
        -fall.effect,
        {"field": field or None, "value": field_value(value) if field else None, "validation": series.is_validation},
    )


def regression(series: Series, whole_fall_is_told: bool) -> Iterator[Finding]:
    points = series.points("reward")
    by_value: dict[tuple[str, str], list[Point]] = defaultdict(list)
    for point in points:
        for field, value in point.group.fields.items():
            by_value[field, value].append(point)
    by_value = {key: some for key, some in by_value.items() if len(some) < len(points)}
    threshold, found = _threshold(len(by_value) + 1), []
    for key, some in by_value.items():
        if falls := _falls(trend := Trend(some), threshold):
            found.append((falls[0], trend, key))
    # The sharpest first. A field that goes with it, or the run as a whole, falls only if it does without those groups.
    whole = Trend(points)
    whole_fall = next(iter(_falls(whole, threshold)), None)
    found.sort(key=lambda each: each[0].score)
    if whole_fall and found:
        others = Trend([point for point in points if point.group.fields.get(found[0][2][0]) != found[0][2][1]])
        rest = others.shift(whole_fall.window)
        whole_fall = whole_fall if rest.score < -2 and rest.effect < found[0][0].effect / 2 else None
    if whole_fall:
        if not whole_fall_is_told:
            yield _regression(series, whole, whole_fall)
        return
    told: set[int] = set()
    for fall, trend, key in found[:10]:
        if not told or _falls(Trend([point for point in by_value[key] if point.group.id not in told]), threshold):
            told.update(point.group.id for point in by_value[key])
            yield _regression(series, trend, fall, *key)


def length_drift(series: Series, explained: str) -> Iterator[Finding]:
    """`explained` is SQL for the rollouts whose length another finding accounts for."""
    ((has_tokens,),) = series.run.tuples(f"SELECT count(output_tokens) > 0.9 * count(*) FROM {series.rollouts}")
    value, unit = ("output_tokens", "tokens") if has_tokens else ("characters", "characters")
    trend = Trend(series.points(value))

    def ratio(of: Trend, shift: Shift) -> float:
        early, late = (max(of.mean(*steps), 1) for steps in of.ends(shift.window))
        return late / early

    def drifts(of: Trend) -> list[Shift]:
        sure = [shift for shift in of.shifts() if _really_moved(of, shift, math.copysign(_SURE, shift.score))]
        return [shift for shift in sure if abs(math.log(ratio(of, shift))) >= math.log(_SMALLEST_LENGTH_RATIO)]

    if not (found := drifts(trend)):
        return
    shift = max(found, key=lambda shift: abs(math.log(ratio(trend, shift))) * min(abs(shift.score), 2 * _SURE))
    rest = Trend(series.points(f"if({explained}, NULL, {value})"))
    if rest.rollouts_from(shift.window.split) and not drifts(rest):
        return
    grew, split = shift.score > 0, shift.window.split
    ((correlation,),) = series.run.tuples(f"""
        SELECT corr(longer, better) FROM (
            SELECT {value} - avg({value}) OVER (PARTITION BY grp) AS longer,
                   reward - avg(reward) OVER (PARTITION BY grp) AS better
            FROM {series.rollouts}
            WHERE reward IS NOT NULL AND {value} IS NOT NULL AND step >= {shift.window.first})""")
    moved = _moved(trend, shift.window, f" {unit}")
    text = f"{series.prefix}the policy's output {'grew' if grew else 'shrank'} {moved}"
    if correlation is not None and abs(correlation) >= 0.2 and math.isfinite(correlation):
        text += f", and within a group the {'longer' if correlation > 0 else 'shorter'} rollouts score higher"
        text += f" (correlation {correlation:.2f})"
    examples = series.examples(f"step >= {split}", f"{value} {'DESC' if grew else ''} NULLS LAST")
    yield Finding("length_drift", text, CHANGES, split, trend.rollouts_from(split), examples)
