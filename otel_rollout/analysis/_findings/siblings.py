"""Whether the rollouts that have some trait beat those of the same group that lack it. That is what training sees."""

import math
import statistics
from typing import NamedTuple

from otel_rollout._journal.sql import literal
from otel_rollout.analysis._finding import counted, number
from otel_rollout.analysis._findings.series import Series

_GROUPS_FOR_A_PAIR, _ROLLOUTS_FOR_A_PAIR = 30, 64


class Contest(NamedTuple):
    groups: int
    difference: float
    # 1 if the trait is rewarded, -1 if it is penalised, and 0 if chance could explain the difference.
    verdict: int
    # A rollout with the trait, and a sibling without it.
    pair: list[str]

    def __str__(self) -> str:
        if not self.groups:
            return "no group has scored rollouts both with and without it, so it is not known whether it is rewarded"
        groups = f"in {counted(self.groups, 'group')}"
        if not self.verdict:
            signed = f"{'+' * (self.difference > 0)}{number(self.difference)}"
            return f"it is not clearly rewarded or penalised ({signed} against siblings without it, {groups})"
        how = "rewarded: rollouts with it beat" if self.verdict > 0 else "penalised: rollouts with it trail"
        return f"it is {how} their siblings without it by {number(abs(self.difference))}, {groups}"


def contest(series: Series, has_trait: str) -> Contest:
    """`has_trait` is SQL on the rollouts."""
    scored = f"(SELECT *, {has_trait} AS has FROM {series.rollouts} WHERE reward IS NOT NULL)"
    rows = series.run.tuples(f"""
        SELECT avg(reward) FILTER (has) - avg(reward) FILTER (NOT has) AS difference, grp
        FROM {scored} GROUP BY grp, step HAVING difference IS NOT NULL ORDER BY step, grp""")
    if not rows:
        return Contest(0, 0, 0, [])
    differences = [row[0] for row in rows]
    mean = statistics.fmean(differences)
    error = statistics.stdev(differences) / math.sqrt(len(rows)) if len(rows) > 2 else math.inf
    # Few groups say little about their own spread.
    verdict = int(math.copysign(1, mean)) if abs(mean) > max((2.5 + 6 / len(rows)) * error, 1e-9) else 0
    # A typical pair of recent ones. The widest would differ in much else too, and overstate the case.
    recent = [group for difference, group in rows if difference * verdict > 0 or not verdict][-_GROUPS_FOR_A_PAIR:]
    (pair,) = series.run.tuples(f"""
        WITH near AS MATERIALIZED (
            FROM {scored} WHERE grp IN ({", ".join(map(str, recent))})
            QUALIFY row_number() OVER (PARTITION BY grp, has ORDER BY trace_id) <= {_ROLLOUTS_FOR_A_PAIR})
        SELECT one.trace_id, other.trace_id FROM near one JOIN near other USING (grp) WHERE one.has AND NOT other.has
        ORDER BY (one.reward - other.reward) * {verdict} <= 0,
                 abs(one.reward - other.reward) < {literal(repr(abs(mean) * 0.75))}::DOUBLE,
                 abs(one.reward - other.reward - {literal(repr(mean))}::DOUBLE), one.step DESC, 1, 2 LIMIT 1""")
    return Contest(len(rows), mean, verdict, list(pair))
