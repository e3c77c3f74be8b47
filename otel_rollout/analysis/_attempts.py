"""Tells a run's attempts apart.

Each launch is an attempt, but launches that ran at the same time, as the ranks of mpirun do, are one.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from otel_rollout._base.launch import COMMAND_DIGITS
from otel_rollout._journal.layout import Segment
from otel_rollout._journal.sql import literal

Query = Callable[[str], list[dict[str, Any]]]


@dataclass
class _Period:
    segments: list[str] = field(default_factory=list)
    begin_ns: int = 2**63
    end_ns: int = 0
    has_work: bool = False
    # The first release stored no launches, so each of its processes stands alone here.
    is_known_launch: bool = False

    def add(self, other: "_Period") -> None:
        self.segments += other.segments
        self.begin_ns, self.end_ns = min(self.begin_ns, other.begin_ns), max(self.end_ns, other.end_ns)
        self.has_work |= other.has_work
        self.is_known_launch |= other.is_known_launch


def _launches(segments: Collection[Segment], query: Query) -> list[_Period]:
    owners = {segment.name: segment.launch_id[:COMMAND_DIGITS] or segment.writer for segment in segments}
    if len(set(owners.values())) < 2:
        return []
    by_name = {segment.name: segment for segment in segments}
    found: dict[str, _Period] = {}
    for row in query("""
        SELECT segment, max(coalesce(end_ns, start_ns)) AS end_ns,
               bool_or(kind IN ('rollout', 'step', 'metrics')) AS works
        FROM _stored GROUP BY segment"""):
        segment = by_name[row["segment"]]
        begin_ns = segment.writer_started_ns
        period = _Period(
            [segment.name], begin_ns, max(row["end_ns"], begin_ns), bool(row["works"]), bool(segment.launch_id)
        )
        found.setdefault(owners[segment.name], _Period()).add(period)
    return sorted(found.values(), key=lambda period: period.begin_ns)


def _repeats_a_rollout(earlier: _Period, later: _Period, query: Query) -> bool:
    def rollouts(period: _Period) -> str:
        return f"""
            SELECT experiment_name, trial, step, validate, sample_key, rollout_n FROM _stored
            WHERE kind = 'rollout' AND step IS NOT NULL AND segment IN ({", ".join(map(literal, period.segments))})"""

    return bool(query(f"({rollouts(earlier)}) INTERSECT ({rollouts(later)}) LIMIT 1"))


def later_attempts(segments: Collection[Segment], query: Query) -> dict[str, int]:
    """The attempt of each segment that is not of the first."""
    launches = _launches(segments, query)
    overlapping: list[_Period] = []
    for launch in (launch for launch in launches if launch.has_work):
        if not overlapping or launch.begin_ns > overlapping[-1].end_ns:
            overlapping.append(_Period())
        overlapping[-1].add(launch)
    attempts: list[_Period] = []
    for period in overlapping:
        if not attempts or period.is_known_launch or _repeats_a_rollout(attempts[-1], period, query):
            attempts.append(_Period())
        attempts[-1].add(period)
    numbers = {name: number for number, attempt in enumerate(attempts, 1) for name in attempt.segments}
    # A launch that only annotates or judges is no attempt. Its spans count with the one that had begun by then.
    for launch in (launch for launch in launches if not launch.has_work):
        numbers |= dict.fromkeys(launch.segments, sum(each.begin_ns <= launch.begin_ns for each in attempts))
    return {name: number for name, number in numbers.items() if number > 1}
