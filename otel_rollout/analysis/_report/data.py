"""Chooses what goes into the report, so that it stays small on any run."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from otel_rollout._journal.layout import RunError
from otel_rollout._journal.span_record import storable
from otel_rollout._messages import message_text
from otel_rollout._messages.message import role_of
from otel_rollout.analysis._database import Database, Row
from otel_rollout.analysis._queries.summary import phase_times, step_key, summarise
from otel_rollout.analysis._trace import Trace

Item = TypeVar("Item")

MAX_DATA_BYTES = 17_000_000
_MAX_STEPS = 2000
_MAX_PHASES = 12
_MAX_DETAILED_STEPS = 40
_MIN_STEP_SHARE = 4
_HEAT_MAP_PROMPTS = 100
_HEAT_MAP_CELLS = 40_000
_MAX_MESSAGES = 60
_MAX_MESSAGE_CHARACTERS = 3000
_MAX_BARS = 200
_ROLLOUTS_PER_READ = 256


def to_json(value: Any) -> str:
    """Safe inside a script element, since it holds no "<"."""
    return json.dumps(storable(value), separators=(",", ":"), ensure_ascii=False).replace("<", "\\u003c")


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of them, the first and the last among them."""
    if len(items) <= count:
        return list(items)
    return [items[round(i * (len(items) - 1) / (count - 1))] for i in range(count)]


def _shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[-limit // 2 :]}"


def _label(value: Any) -> str:
    return str(value)[:80]


def _rollout(row: Row, trace: Trace, origin_ns: int) -> Row:
    def seconds(ns: int | None) -> float:
        latest = max(span.end_ns or span.start_ns for span in trace.root.walk()) if ns is None else ns
        return round((latest - origin_ns) / 1e9, 4)

    spans = [span for span in trace.root.walk() if span.kind in ("llm", "tool", "reward")][:_MAX_BARS]
    messages = [[_label(role_of(each)), message_text(each)] for each in trace.transcript]
    if len(messages) > _MAX_MESSAGES:
        messages[_MAX_MESSAGES // 2 : -_MAX_MESSAGES // 2] = [
            ["…", f"[{len(messages) - _MAX_MESSAGES} messages left out]"]
        ]
    failed = [f"{span.name}: {span.message}"[:300] for span in trace.root.walk() if span.message]
    return {
        **{name: row[name] for name in ("trace_id", "rollout_n", "reward", "advantage", "outcome")},
        "group": _label(row["group_id"]),
        "sample": _label(row["sample_index"]),
        "parts": dict(itertools.islice(trace.reward_parts.items(), 20)),
        "start": seconds(row["start_ns"]),
        "end": seconds(row["end_ns"]),
        "bars": [[span.kind, _label(span.name), seconds(span.start_ns), seconds(span.end_ns)] for span in spans],
        "failures": failed[-3:],
        "messages": [[role, _shorten(text, _MAX_MESSAGE_CHARACTERS)] for role, text in messages],
    }


def _by_interest(rows: list[Row]) -> list[Row]:
    """Group by group: the slowest and the worst take turns, in case not all fit."""
    slowest = sorted(rows, key=lambda row: -(row["end_ns"] or 2**63))
    worst = sorted(rows, key=lambda row: (row["reward"] is not None, row["reward"] or 0))
    groups = dict.fromkeys(row["group_id"] for pair in zip(slowest, worst, strict=True) for row in pair)
    order = {group: position for position, group in enumerate(groups)}
    return sorted(rows, key=lambda row: (order[row["group_id"]], row["rollout_n"] or 0))


def _detail(run: Database, step: Row, budget: int) -> tuple[list[Row], int]:
    rows = run.query(
        "FROM _current WHERE NOT validate AND experiment_name IS NOT DISTINCT FROM ? "
        "AND trial IS NOT DISTINCT FROM ? AND step IS NOT DISTINCT FROM ?",
        step_key(step),
    )
    origin_ns, rows = min(row["start_ns"] for row in rows), _by_interest(rows)
    rollouts: list[Row] = []
    used = 0
    for begin in range(0, len(rows), _ROLLOUTS_PER_READ):
        chunk = rows[begin : begin + _ROLLOUTS_PER_READ]
        traces = run.traces([row["trace_id"] for row in chunk])
        for row in (row for row in chunk if row["trace_id"] in traces):  # the others are in a damaged file
            rollout = _rollout(row, traces[row["trace_id"]], origin_ns)
            if used + (size := len(to_json(rollout).encode()) + 1) > budget:
                return rollouts, used
            rollouts.append(rollout)
            used += size
    return rollouts, used


def _steps_by_interest(steps: list[Row]) -> Iterator[int]:
    positions = range(len(steps))
    yield len(steps) - 1
    yield max(positions, key=lambda i: steps[i]["tail_s"] or 0)
    yield min(positions, key=lambda i: (steps[i]["reward_min"] is None, steps[i]["reward_min"]))
    for count in (2, 5, 9, 17, _MAX_DETAILED_STEPS):
        yield from evenly(positions, count)


def _heat_map(run: Database, steps: list[Row]) -> dict[str, Any]:
    """The prompts that come up most often, and of those the hardest."""
    cells = run.query(f"""
        WITH seen AS (
            FROM groups WHERE NOT (validate OR superseded) AND reward_mean IS NOT NULL AND sample_index IS NOT NULL),
        top AS (SELECT sample_index, avg(reward_mean) AS overall FROM seen GROUP BY ALL
                ORDER BY count(*) DESC, overall LIMIT {_HEAT_MAP_PROMPTS})
        SELECT experiment_name, trial, step, sample_index, avg(reward_mean) AS reward
        FROM seen JOIN top USING (sample_index) GROUP BY experiment_name, trial, step, sample_index, overall
        ORDER BY overall, sample_index""")
    columns = {step_key(step): position for position, step in enumerate(steps)}
    cells = [cell for cell in cells if step_key(cell) in columns][:_HEAT_MAP_CELLS]
    prompts = {sample: row for row, sample in enumerate(dict.fromkeys(cell["sample_index"] for cell in cells))}
    return {
        "prompts": list(map(_label, prompts)),
        "cells": [[columns[step_key(cell)], prompts[cell["sample_index"]], round(cell["reward"], 4)] for cell in cells],
        "prompt_count": run.query("SELECT count(DISTINCT sample_index) AS n FROM groups WHERE NOT validate")[0]["n"],
    }


def _phases(run: Database, steps: list[Row], totals: dict[str, float]) -> dict[str, list[float]]:
    seconds: dict[str, dict[Any, float]] = defaultdict(dict)
    for row in phase_times(run):
        if row["outermost"]:
            seconds[row["name"]][step_key(row)] = round(row["seconds"], 4)
    names = [name for name in totals if name in seconds][:_MAX_PHASES]
    return {_label(name): [seconds[name].get(step_key(step), 0) for step in steps] for name in names}


def report_data(run: Database, wanted_steps: Sequence[int]) -> dict[str, Any]:
    summary = summarise(run)
    all_steps = summary["steps"]
    if not all_steps:
        raise RunError(f"run {run.run_id} has no training rollouts to report; `otel-rollout status` shows what it has")
    if missing := set(wanted_steps) - {step["step"] for step in all_steps}:
        raise RunError(f"run {run.run_id} has no training rollouts in step {min(missing)}")
    detailed = [i for i, step in enumerate(all_steps) if step["step"] in wanted_steps]
    detailed = (detailed or list(dict.fromkeys(_steps_by_interest(all_steps))))[: _MAX_STEPS // 2]
    kept = sorted({*evenly(range(len(all_steps)), _MAX_STEPS), *detailed})
    steps = [all_steps[i] for i in kept]
    several = len({step_key(step)[:2] for step in steps}) > 1
    figures = ("rollouts", "reward_mean", "reward_std", "reward_min", "reward_max", "duration_s")
    data: dict[str, Any] = {
        "run_id": run.run_id,
        "step_count": len(all_steps),
        "verdicts": [verdict[:500] for verdict in summary["verdicts"]],
        "steps": [
            {"label": _label(f"{step['trial'] or step['experiment_name']} {step['step']}" if several else step["step"])}
            | {name: step[name] for name in figures}
            for step in steps
        ],
        "phases": _phases(run, steps, summary["phases"]),
        "heat_map": _heat_map(run, steps),
        "details": {},
    }
    left = MAX_DATA_BYTES - len(to_json(data).encode())
    step_budget = left // (len(detailed) if wanted_steps else min(len(detailed), _MIN_STEP_SHARE))
    for position in detailed:
        rollouts, used = _detail(run, all_steps[position], min(step_budget, left))
        if len(rollouts) < all_steps[position]["rollouts"] and left < step_budget:
            break
        if rollouts:
            data["details"][str(kept.index(position))] = rollouts
        left -= used + 10
    return data
