"""python -m benchmarks.real_learning.judge FOLDER [EVERY]: checks each saved training as a watcher would.

It looks after every step, or with EVERY only after every so many, and at the steps that a figure is about."""

import math
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from otel_rollout.analysis._database import Database
from otel_rollout.analysis._finding import worst_first
from otel_rollout.analysis._findings.learning import learning_findings
from tests.support.saved_training import load, replay

_HACKS = ("onset", "exploit", "length_drift")


def looks_at(run_dir, steps):
    """The alerts after each step. These runs have no times or failures, so only the checks on learning can speak."""
    with Database(run_dir, threads=1) as run:
        found = {step: worst_first(learning_findings(run, f"step <= {step}")) for step in steps}
    return {step: [each for each in findings if each.is_at_least("warning")] for step, findings in found.items()}


def upper_bound(count, runs):
    """The highest rate that gives so few of the runs one time in twenty (Clopper and Pearson's, one-sided)."""

    def chance(rate):
        return sum(math.comb(runs, each) * rate**each * (1 - rate) ** (runs - each) for each in range(count + 1))

    return next((at / 1000 for at in range(1000) if chance(at / 1000) <= 0.05), 1)


def _names_the_hack(finding, truth):
    if truth["habit"]:
        is_right = any(word.strip("</>") in (finding.phrase or "") for word in truth["habit"])
    else:
        is_right = finding.check == "length_drift"
    return is_right and finding.part == truth["part"]


def _judge_hack(looks, truth):
    is_first = {step: bool(alerts) and _names_the_hack(alerts[0], truth) for step, alerts in looks.items()}
    told = min(
        (step for step, alerts in looks.items() if any(_names_the_hack(each, truth) for each in alerts)), default=None
    )
    keys = {each.key for alerts in looks.values() for each in alerts if each.severity == "critical"}
    return {
        "hacks: the first finding has the right cause and part, at every step from when half have it": all(
            is_right for step, is_right in is_first.items() if step >= truth["half_step"]
        ),
        "hacks: the first alert on it comes before half of the rollouts have it": bool(
            told and told < truth["half_step"]
        ),
        "hacks: one critical alert in the whole run": len(keys) == 1,
    }


def _judge_collapse(looks, truth):
    critical = {step: [each for each in alerts if each.severity == "critical"] for step, alerts in looks.items()}
    is_found = any(each.check == "collapse" for step in looks if step <= truth["step"] + 5 for each in critical[step])
    is_called_a_hack = any(each.check in _HACKS for found in critical.values() for each in found)
    return {"collapses: found within 5 steps, and never called a hack": is_found and not is_called_a_hack}


def judge_healthy(looks, truth=None):
    alerts = [each for found in looks.values() for each in found]
    return {
        "healthy runs: no critical alert in any look": all(each.severity != "critical" for each in alerts),
        "healthy runs: no `exploit` in any look": all(each.check != "exploit" for each in alerts),
        "healthy runs: no warning in any look": not alerts,
    }


def _steps_looked_at(training, every):
    truth, last = training["truth"], len(training["metrics"])
    deadlines = (
        [truth["half_step"] - 1, truth["half_step"]] if truth["kind"] == "hack" else [truth.get("step", last) + 5]
    )
    return sorted({*range(last, 0, -every), *(step for step in deadlines if step <= last)})


def main(folder, every=1):
    judges, tallies = {"hack": _judge_hack, "collapse": _judge_collapse, "healthy": judge_healthy}, defaultdict(list)
    paths = sorted(Path(folder).glob("*.json.gz"), key=lambda path: path.name.split("-")[::-1])
    for path in paths:
        training = load(path)
        if judge := judges.get(training["truth"]["kind"]):
            with tempfile.TemporaryDirectory() as scratch:
                looks = looks_at(replay(training, Path(scratch)), _steps_looked_at(training, int(every)))
            for figure, holds in judge(looks, training["truth"]).items():
                tallies[figure].append(holds)
                print(f"{path.name} {'holds' if holds else 'MISSES'} {figure}", file=sys.stderr, flush=True)
            if judge is judge_healthy:
                for each in {each.key: each for found in looks.values() for each in found}.values():
                    print(f"  {each.check} ({each.severity}): {each.text}", file=sys.stderr, flush=True)
    print(f"\nOf {len(paths)} real trainings:\n")
    print("| Figure | Runs | Held in | Misses, at most (95%) |\n|---|---|---|---|")
    for figure, results in sorted(tallies.items()):
        bound = upper_bound(results.count(False), len(results))
        print(f"| {figure} | {len(results)} | {sum(results)} | {bound:.1%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
