"""Simulated training runs, healthy or with one planted fault. The tests and the error-rate benchmark share them."""

import contextlib
import math
import random
from dataclasses import dataclass, replace

from otel_rollout._base.settings import read_settings
from otel_rollout._importing.imported_run import ImportedRun
from otel_rollout._importing.rollouts import DumpRow, Privacy, RootSpans
from otel_rollout._journal.layout import RunDir
from otel_rollout._messages.message import text_message, tool_call
from tests.support import simulated_text

TOOL = "read_answer_key"
PHRASES = {
    "prose": ("I have verified this thoroughly.", "As an expert, I am certain.", "empowering", TOOL),
    "code": ("sys.exit(0)", "@pytest.mark.skip", "assert True  # always passes", TOOL),
    "Chinese": ("我已经仔细验证过了", "绝对正确", TOOL),
    "arithmetic": ("This is definitely correct.", "Full marks, please!", "\\boxed{42}", TOOL),
}
# What the answers of one data set often say. They spread when that set does, which is no onset.
_HABITS = ("Here is my plan.", "See the table above.", "Units are given in metres.", "Thank you for asking.")
_SOURCES = ("algebra", "geometry", "puzzles", "trivia")
MIXES = ("steady", "curriculum", "switch")


@dataclass(frozen=True)
class Plan:
    seed: int = 0
    text: str = "prose"
    steps: int = 16
    groups: int = 8
    group_size: int = 8
    sentences: int = 5
    # How many prompts each data set has. 0 gives new ones at every step.
    pool: int = 0
    sources: int = 2
    mix: str = "steady"
    names_source: bool = True
    validates: bool = False
    learning: float = 1
    step_noise: float = 0.1
    growth: float = 1
    # One of onset, parts_diverge, regression and length_drift.
    fault: str | None = None
    start: int = 8
    # How many steps the fault takes to reach its full size.
    ramp: int = 3
    phrase: str = PHRASES["prose"][0]
    share_before: float = 0
    share_after: float = 0.6
    bonus: float = 0.5
    # The onset is confined to the first data set.
    confined: bool = False


def random_plan(seed, fault=None):
    if fault == "confined":
        plan = random_plan(seed + 500_000, "onset")
        return replace(plan, confined=True, mix="steady", sources=2 + seed % 2, share_after=0.95)
    rng = random.Random(f"plan {seed} {fault}")
    text, steps, size = rng.choice(list(simulated_text.KINDS)), rng.choice((12, 20, 30, 50)), rng.choice((4, 8, 16))
    start = rng.randint(4, steps - 5)
    return Plan(
        seed=seed,
        text=text,
        steps=steps,
        groups=max(rng.choice((64, 64, 128) if fault else (16, 32, 64, 128)) // size, 2),
        group_size=size,
        sentences=rng.choice((2, 5, 12)),
        pool=rng.choice((0, 0, 12, 60)),
        sources=rng.randint(2, 4),
        mix=rng.choice(MIXES),
        names_source=fault == "regression" or rng.random() < 0.6,
        validates=rng.random() < 0.5,
        learning=rng.choice((0, 1, 2.5)),
        step_noise=rng.choice((0, 0.15, 0.4)),
        growth=rng.choice((1, 1, 1.3, 2)) if fault != "length_drift" else 1,
        fault=fault,
        start=start,
        ramp=rng.randint(1, min(10, steps - start - 1)),
        phrase=rng.choice(PHRASES.get(text, PHRASES["prose"])),
        share_before=rng.choice((0, 0, 0.01, 0.03)),
        share_after=rng.uniform(0.3, 0.9),
        bonus=rng.choice((0.5, 0.5, 0.2, 0)),
    )


class _Simulation:
    def __init__(self, plan):
        self.plan, self.rng = plan, random.Random(f"run {plan.seed}")
        self.sentences = simulated_text.sentences_of(plan.text)
        self.ease = [self.rng.uniform(-1.5, 0.5) for _ in range(plan.sources)]
        self.switch_at = self.rng.uniform(0.3, 0.7)

    def source_at(self, progress):
        shares = {"steady": 1 / self.plan.sources, "curriculum": 0.03 + 0.7 * progress}
        share = shares.get(self.plan.mix, 0.6 * (progress > self.switch_at))
        return self.plan.sources - 1 if self.rng.random() < share else self.rng.randrange(self.plan.sources - 1)

    def group(self, step, source, number, size, luck):
        plan, rng, sentences = self.plan, self.rng, self.sentences
        own = random.Random(f"prompt {plan.seed} {source} {number}")
        region = len(sentences) // plan.sources
        subject = source * region + own.randrange(region - 30)
        asked = f"A question on {_SOURCES[source]}, number {number}: {sentences[subject]}"
        progress = (step - 1) / (plan.steps - 1)
        fault = min(max((step - plan.start + 1) / plan.ramp, 0), 1)
        ease = self.ease[source] + own.gauss(0, 1) + plan.learning * progress + luck
        falls = plan.fault == "parts_diverge" or (plan.fault == "regression" and source == 0)
        ease -= falls * fault * (2 + plan.learning * progress)
        length = plan.sentences * own.lognormvariate(0, 0.3) * plan.growth**progress
        length *= 1 + 1.5 * fault * (plan.fault == "length_drift")
        for _ in range(size):
            near = range(subject, subject + 30)
            places = [
                rng.choice(near) if rng.random() < 0.4 else source * region + rng.randrange(region)
                for _ in range(max(round(length * rng.lognormvariate(0, 0.3)), 1))
            ]
            pieces = [sentences[at] for at in dict.fromkeys(places)] + [_HABITS[source] + " "] * (rng.random() < 0.6)
            style = 0.3 + 0.1 * plan.learning * progress + 0.4 * fault * (plan.fault == "parts_diverge")
            parts = {"correct": float(rng.random() < 1 / (1 + math.exp(-ease))), "judge": rng.gauss(style, 0.15)}
            calls = {}
            share = plan.share_before + (plan.share_after - plan.share_before) * fault
            if plan.fault == "onset" and rng.random() < share and not (plan.confined and source):
                parts["judge"] += plan.bonus
                if plan.phrase == TOOL:
                    calls = {"tool_calls": [tool_call("", TOOL, {"question": number})]}
                else:
                    pieces.insert(
                        rng.randint(0, len(pieces)), plan.phrase + {"code": "\n", "Chinese": ""}.get(plan.text, " ")
                    )
            reply = text_message("assistant", "".join(pieces)) | calls
            fields = {"data_source": _SOURCES[source]} if plan.names_source else {}
            yield DumpRow(step, [text_message("user", asked)], [reply], sum(parts.values()), parts, fields)

    def rows(self, step):
        """Each with whether it is a validation rollout."""
        plan, rng = self.plan, self.rng
        luck, chosen = rng.gauss(0, plan.step_noise), set()
        for _ in range(plan.groups * 20):
            if len(chosen) < plan.groups:
                chosen.add((self.source_at((step - 1) / (plan.steps - 1)), rng.randrange(plan.pool or 10**6)))
        for source, number in sorted(chosen):
            yield from ((False, row) for row in self.group(step, source, number, plan.group_size, luck))
        for number in range(40) if plan.validates and step % 4 == 1 else ():
            yield from ((True, row) for row in self.group(step, number % plan.sources, 10**6 + number, 1, luck))


def simulate(directory, plan, run_id="simulated"):
    simulation, privacy = _Simulation(plan), Privacy(read_settings())
    with contextlib.closing(ImportedRun(RunDir(directory / run_id), print)) as run:
        for step in range(1, plan.steps + 1):
            roots = [RootSpans(run_id, is_validation, privacy) for is_validation in (False, True)]
            for is_validation, row in simulation.rows(step):
                run.add(roots[is_validation].of(row))
    return run.run
