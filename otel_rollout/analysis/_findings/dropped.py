"""The `dropped` check: much of what was generated was not trained on."""

import itertools
from collections import Counter
from collections.abc import Iterator

from otel_rollout._base import fates
from otel_rollout.analysis._database import Database, Row
from otel_rollout.analysis._finding import Finding, Severity, counted, number, percent, shortened
from otel_rollout.analysis._findings.group_figures import WAS_TRAINED_ON
from otel_rollout.analysis._findings.places import finding_at
from otel_rollout.analysis._views import HAS_ENDED, SCORED, STEP_KEY

_SOME, _MUCH = 0.1, 0.3
# Dynamic sampling throws these away by design, so it takes twice as many of them for a warning.
_BY_DESIGN = (fates.EQUAL_REWARDS, fates.SURPLUS, fates.REWARD_OUT_OF_RANGE)
_FEWEST_FOR_A_WARNING = 32
_REASONS_TOLD = 3

_CELLS = f"""
    SELECT {STEP_KEY}, fate, fate_reason AS reason, NOT {WAS_TRAINED_ON} AS is_left_out, count(*) AS rollouts,
           count(output_tokens) AS counted, coalesce(sum(output_tokens), 0)::BIGINT AS tokens,
           count(*) {SCORED} AS scored, coalesce(sum(reward) {SCORED}, 0) AS rewards, min(trace_id) AS trace_id
    FROM these WHERE NOT (validate OR superseded) AND {HAS_ENDED} GROUP BY ALL"""


def _total(cells: list[Row], name: str) -> int:
    return sum(cell[name] for cell in cells)


def _share(cells: list[Row], unit: str, discount: float = 1) -> float:
    left_out = (cell for cell in cells if cell["is_left_out"])
    wasted = sum(cell[unit] * (discount if cell["reason"] in _BY_DESIGN else 1) for cell in left_out)
    return float(wasted / (_total(cells, unit) or 1))


def _reasons(left_out: list[Row], unit: str, whole: int) -> tuple[list[str], tuple[str, ...]]:
    """The commonest, and the latest rollout with each."""
    sizes: Counter[tuple[str, str | None]] = Counter()
    examples = {}
    for cell in left_out:
        sizes[cell["fate"], cell["reason"]] += cell[unit]
        examples[cell["fate"], cell["reason"]] = cell["trace_id"]
    told = sizes.most_common(_REASONS_TOLD)
    clauses = [
        f"{percent(size, whole)} {fate} ({shortened(reason or 'no reason was given', 100)})"
        for (fate, reason), size in told
    ]
    return clauses + ["and others"] * (len(sizes) > len(told)), tuple(examples[key] for key, _ in told)


def _finding(run: Database, cells: list[Row]) -> Iterator[Finding]:
    # A step whose update is still to come has no fates yet.
    settled = {cell["step"] for cell in cells if cell["fate"]}
    last = max(settled - {None}, default=None)
    cells = [
        cell for cell in cells if cell["step"] in settled or (None not in (cell["step"], last) and cell["step"] < last)
    ]
    unit = (
        "tokens"
        if _total(cells, "counted") >= 0.9 * _total(cells, "rollouts") and _total(cells, "tokens")
        else "rollouts"
    )
    steps = sorted({cell["step"] for cell in cells} - {None})
    late_steps = steps[len(steps) * 3 // 4 :]
    late = [cell for cell in cells if late_steps and cell["step"] is not None and cell["step"] >= late_steps[0]]
    share, late_share = _share(cells, unit), _share(late, unit)
    has_risen = _total(late, "rollouts") >= _FEWEST_FOR_A_WARNING and late_share >= max(1.5 * share, _SOME)
    if share < _SOME and not has_risen:
        return
    left_out, used = ([cell for cell in cells if cell["is_left_out"] is wanted] for wanted in (True, False))
    count, rollouts = _total(left_out, "rollouts"), _total(cells, "rollouts")
    reasons, examples = _reasons(left_out, unit, _total(cells, unit))
    headline = f"{percent(share)} of the generated {unit} were not trained on"
    text = f"{headline} ({count:,} of {counted(rollouts, 'rollout')}): {', '.join(reasons)}"
    if has_risen:
        headline = f"{percent(late_share)} of the generated {unit} from step {late_steps[0]} were not trained on"
        text += f"; from step {late_steps[0]} it was {percent(late_share)}"
    if _total(used, "scored") and _total(left_out, "scored"):
        means = (number(_total(each, "rewards") / _total(each, "scored")) for each in (left_out, used))
        text += "; their mean reward was {}, and that of the others {}".format(*means)
    is_much = rollouts >= _FEWEST_FOR_A_WARNING and _share(late if has_risen else cells, unit, 0.5) >= _MUCH
    severity: Severity = "warning" if is_much else "note"
    details = {"count": count, "trace_ids": examples, "weight": share}
    yield finding_at(run, left_out[0], "dropped", severity, headline, text, **details)


def dropped(run: Database, chosen: str) -> Iterator[Finding]:
    cells = run.query(f"FROM {run.by_step(_CELLS)} WHERE {chosen} ORDER BY {STEP_KEY}, trace_id")
    for _, own in itertools.groupby(cells, lambda cell: (cell["experiment_name"], cell["trial"])):
        yield from _finding(run, list(own))
