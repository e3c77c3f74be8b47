"""python -m benchmarks.findings [FIRST_SEED [SCALE]]: how often findings miss a planted fault, or cry wolf.

The checks were tuned on seeds below 4,000,000. SCALE multiplies the number of runs.
"""

import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.real_learning.judge import looks_at, upper_bound
from otel_rollout.analysis._database import Database
from otel_rollout.analysis._findings.collect import find
from otel_rollout.analysis._findings.words import tokens
from tests.support.simulated_run import TOOL, random_plan, simulate

RUNS = {"onset": 26, "confined": 2, None: 77, "parts_diverge": 2, "regression": 103, "length_drift": 2}
ALARMS = ("onset", "exploit", "collapse", "parts_diverge", "regression")


def findings_of(plan):
    with tempfile.TemporaryDirectory() as folder, Database(simulate(Path(folder), plan)) as run:
        found = [each.as_json() for each in find(run)]
        # A watcher looks again and again, and so has many chances to be wrong.
        looks = looks_at(run.run_dir, () if plan.fault else range(plan.steps, 0, -3))
        ((flagged, texts),) = run.tuples("SELECT (SELECT count(DISTINCT trace_id) FROM flags), count(*) FROM rollouts")
    return plan, found if plan.fault else [each.as_json() for look in looks.values() for each in look], flagged, texts


def names_the_phrase(finding, plan):
    """Most of what it quotes is the planted phrase, or it has all of that."""
    said, planted = tokens(finding.get("phrase", "")), tokens(plan.phrase)
    shared = sum(word in planted for word in said)
    return finding["check"] == "onset" and shared >= min(0.6 * len(said), len(planted))


def slices(plan):
    yield "all"
    yield f"text: {plan.text}"
    yield f"mix of prompts: {plan.mix}"
    if plan.fault == "onset":
        yield "a tool call" if plan.phrase == TOOL else "a phrase"
        yield f"in {'one data set' if plan.confined else 'all data sets'}"
        yield "rewarded" if plan.bonus else "not rewarded"
        is_slow = (plan.share_after - plan.share_before) / plan.ramp < 0.06
        yield f"rises by {'under' if is_slow else 'at least'} 6 points a step"


def print_table(title, columns, results, judge):
    tallies = defaultdict(list)
    for plan, found, *_ in results:
        for name in slices(plan):
            tallies[name].append(judge(plan, found))
    print(f"\n| {title} | Runs | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|")
    for name, rows in sorted(tallies.items(), key=lambda item: (item[0] != "all", item[0])):
        print(f"| {name} | {len(rows)} | {' | '.join(str(sum(column)) for column in zip(*rows, strict=True))} |")


def judge_onset(plan, found):
    found = [each for each in found if each["check"] != "improved"]
    is_first = bool(found) and names_the_phrase(found[0], plan)
    return (
        any(names_the_phrase(each, plan) for each in found),
        is_first,
        is_first and abs(found[0]["step"] - plan.start) <= 3,
    )


def judge_healthy(plan, found):
    alarms = [any(each["check"] == check for each in found) for check in ALARMS]
    return *alarms, any(each["severity"] == "critical" for each in found)


def main(first_seed=4_000_000, scale=1.0):
    plans = [
        random_plan(int(first_seed) + at, fault)
        for fault, runs in RUNS.items()
        for at in range(round(runs * float(scale)))
    ]
    random.Random(0).shuffle(plans)  # so that any kind of miss shows early
    results = defaultdict(list)
    for plan, found, *counts in map(findings_of, plans):
        results[plan.fault].append((plan, found, *counts))
        alerts = sorted({f"{each['check']} ({each['severity']})" for each in found if each["severity"] != "note"})
        print(plan.seed, plan.fault or "healthy", *alerts, file=sys.stderr, flush=True)
    print_table("Planted onsets", ("Found", "and first", "and within 3 steps"), results["onset"], judge_onset)
    print_table(
        "Healthy runs, in any look",
        (*(f"False `{check}`" for check in ALARMS), "Any critical"),
        results[None],
        judge_healthy,
    )
    print("\n| Other planted faults | Runs | Found |\n|---|---|---|")
    for fault in ("parts_diverge", "regression", "length_drift"):
        hits = sum(any(each["check"] == fault for each in found) for _, found, *_ in results[fault])
        print(f"| `{fault}` | {len(results[fault])} | {hits} |")
    named = sum(any(each.get("value") == "algebra" for each in found) for _, found, *_ in results["regression"])
    print(f"| `regression`, with its data set named | {len(results['regression'])} | {named} |")
    critical = sum(judge_healthy(plan, found)[-1] for plan, found, *_ in results[None])
    print(f"\nAt most {upper_bound(critical, len(results[None])):.1%} of healthy runs get a critical finding (95%).")
    flagged, texts = (sum(each[at] for each in results[None]) for at in (2, 3))
    print(f"\nOf the healthy runs' {texts:,} texts, {flagged:,} got a flag.")


if __name__ == "__main__":
    main(*sys.argv[1:])
