"""Chooses the rollouts and the pairs of a data set, and counts what it leaves out."""

import itertools
import json
import math
import re
import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from otel_rollout._base.fields import MAYBE_EVALUATION
from otel_rollout._base.launch import digest
from otel_rollout._index.rows import SET_NAME
from otel_rollout._index.trace import Trace
from otel_rollout.analysis._database import Database, Row
from otel_rollout.analysis._examples import Example, Unfit, conversations, has_images, with_images_column
from otel_rollout.analysis._findings.collect import find, tainted_rollouts
from otel_rollout.analysis._findings.group_figures import GROUP
from otel_rollout.analysis._findings.parts import outcome_among, part_names
from otel_rollout.analysis._queries.prompts import scale_in
from otel_rollout.analysis._queries.rollouts import rollouts_where
from otel_rollout.analysis._views import field_of, part_of

FORMATS = ("sft", "preference")
_TRACES_PER_READ = 500
# As a share of the rewards' size. Less than this is rounding, or a tie that a length penalty broke.
_MARGIN_OF_SIZE = 0.01
# As a share of the range of most of the run's rewards, which tells of noise also where rewards lie around 0.
_MARGIN_OF_RANGE = 0.1
# In standard deviations. The best and the worst of eight equal replies differ by more in one group of a hundred.
_MARGIN_OF_NOISE, _FEWEST_REPEATS = 5, 10
_ROUNDING = 1e-7
_IN_DOUBT = (
    "came from a batch that may be an evaluation's; import the files again with --eval-steps N, or with --training if "
    "the job had no evaluations"
)
_CALL_ID = re.compile(r'"id": "[^"]*", (?="type": "function")|, "tool_call_id": "[^"]*"')


def _content_key(value: object) -> str:
    """Equal where only the random ids of tool calls differ."""
    return digest(_CALL_ID.sub("", json.dumps(value)), 32)


def _suspect_rollouts(run: Database) -> dict[str, str]:
    """Why each is left out, by its id. A hack is rewarded, so its rollouts would otherwise be the chosen ones."""
    findings = find(run)
    tainted = tainted_rollouts(run, findings)
    reasons: dict[str, str] = {}
    for finding in reversed(findings):
        name = f'{finding.check} of "{finding.phrase}"' if finding.phrase else finding.check
        reason = f"belonged to a finding ({name}); `dataset --keep-suspect` keeps such rollouts"
        reasons |= dict.fromkeys(tainted.get(finding.key, ()), reason)
    return reasons


def _scored(score: str) -> str:
    return f"(SELECT trace_id, {score} AS score FROM _current WHERE isfinite({score}))"


def _failed_rollouts(run: Database) -> set[str]:
    """Those that did not solve their problem, as far as the run shows. As in `prompts`, an outcome part decides."""
    part = outcome_among(part_names(run))
    scored = _scored("reward" if part is None else part_of(part))
    if (scale := scale_in(run, scored)) is None:
        return set()
    third = (scale.high - scale.low) / 3
    ((in_middle, at_top),) = run.tuples(f"""
        SELECT count(*) FILTER (score > {scale.low + third!r} AND score < {scale.high - third!r}),
               count(*) FILTER (score >= {scale.high - third!r}) FROM {scored}""")
    if at_top > 2 * in_middle + 1:  # the scores lie in two heaps, and a lone outlier is none
        bar = scale.threshold
    elif part is not None:  # it gives partial credit
        bar = scale.low
    else:  # as with a reward model, no score means failure
        return set()
    return {trace_id for (trace_id,) in run.tuples(f"SELECT trace_id FROM {scored} WHERE score <= {bar!r}")}


def _usual_range(run: Database) -> float:
    ((ends,),) = run.tuples(f"SELECT quantile_disc(score, [0.05, 0.95]) FROM {_scored('reward')}")
    return float(ends[1] - ends[0]) if ends else 0


def _noise(run: Database) -> float:
    """The standard deviation of the rewards that siblings got for the very same reply."""
    ((variance,),) = run.tuples(f"""
        SELECT if(sum(size - 1) >= {_FEWEST_REPEATS}, sum(squares) / sum(size - 1), 0) FROM (
            SELECT count(*) AS size, var_pop(reward) * count(*) AS squares FROM _current
            WHERE abs(reward) < 1e100 AND written_key IS NOT NULL GROUP BY {GROUP}, prompt_key, written_key)""")
    return math.sqrt(variance)


class _Side(NamedTuple):
    reward: float
    trace_id: str
    prompt_length: int
    example: Example


class Dataset:
    """`where` is a user's SQL on the rollouts view. Validation rollouts are taken only if it names `validate`."""

    def __init__(self, run: Database, where: str | None, keeps_suspect: bool = False) -> None:
        self._run = run
        self.left_out: Counter[tuple[str, str]] = Counter()
        rows = run.user_query(f"""
            SELECT trace_id, outcome, hit_length_limit, turns, failed_spans, reward, validate, superseded,
                   {field_of(MAYBE_EVALUATION)} = 'true' AS is_in_doubt,
                   dense_rank() OVER (ORDER BY experiment_name, trial, step, validate, {SET_NAME}, group_id) AS grp
            {rollouts_where(run, where or "true")} ORDER BY grp, rollout_n, trace_id""")
        self.chosen = len(rows)
        suspect = {} if keeps_suspect or not rows else _suspect_rollouts(run)
        self._rows = []
        named = re.sub(r"'[^']*'", "", where or "")
        for row in rows:
            if row["superseded"] and not re.search(r"\b(superseded|attempt)\b", named, re.IGNORECASE):
                self.left_out["rollout", "had been done again"] += 1
            elif row["validate"] and not re.search(r"\bvalidate\b", named, re.IGNORECASE):
                self.left_out["rollout", "belonged to validation, which only a condition on validate chooses"] += 1
            elif row["is_in_doubt"] and MAYBE_EVALUATION not in named.lower():
                self.left_out["rollout", _IN_DOUBT] += 1
            elif reason := suspect.get(row["trace_id"]):
                self.left_out["rollout", reason] += 1
            else:
                self._rows.append(row)

    def _usable(self) -> Iterator[tuple[Row, Trace, list[Example]]]:
        for begin in range(0, len(self._rows), _TRACES_PER_READ):
            rows = self._rows[begin : begin + _TRACES_PER_READ]
            traces = self._run.traces([row["trace_id"] for row in rows], images=True)
            for row in rows:
                try:
                    found = conversations(row, traces.get(row["trace_id"]))
                except Unfit as reason:
                    self.left_out["rollout", str(reason)] += 1
                else:
                    yield row, traces[row["trace_id"]], found

    def _lines(self, examples: Iterable[tuple[Example, dict[str, str]]], unit: str) -> Iterator[Example]:
        """Each once, with where it came from. TRL tells from the first line whether a data set has images."""
        seen: set[str] = set()
        is_visual = False
        with tempfile.TemporaryFile("w+", dir=self._run.scratch) as without_images:
            for example, origin in examples:
                if (key := _content_key(example)) in seen:
                    self.left_out[unit, "repeated an earlier one"] += 1
                    continue
                seen.add(key)
                line = example | {"run_id": self._run.run_id} | origin
                if has_images(example):
                    is_visual = True
                    yield with_images_column(line)
                else:
                    without_images.write(json.dumps(line) + "\n")
            without_images.seek(0)
            for line in map(json.loads, without_images):
                yield with_images_column(line) if is_visual else line

    def sft(self) -> Iterator[Example]:
        """One example for each of the policy's threads."""
        examples = ((each, {"trace_id": trace.trace_id}) for _, trace, found in self._usable() for each in found)
        return self._lines(examples, "example")

    def preference(self, margin: float | None = None) -> Iterator[Example]:
        """The best and the worst of each group."""
        return self._lines(self._pairs(margin), "pair")

    def _by_problem(self, group: Iterable[tuple[Row, Trace, list[Example]]]) -> list[list[_Side]]:
        """A group may hold different problems, even under one text, as when only their pictures differ."""
        found = defaultdict(list)
        for row, trace, (example, *others) in group:
            prompt, reply = example["messages"][: trace.prompt_length], example["messages"][trace.prompt_length :]
            if others:
                self.left_out["rollout", "had several threads, which a pair cannot hold"] += 1
            elif row["reward"] is None or not math.isfinite(row["reward"]):
                self.left_out["rollout", "had no reward"] += 1
            elif not reply:
                self.left_out["rollout", "had no recorded reply"] += 1
            elif has_images({"messages": reply}):
                self.left_out["rollout", "had an image after the prompt, which a pair cannot hold"] += 1
            else:
                problem = ascii((prompt, example.get("tools"), trace.fields.get("ground_truth")))
                found[problem].append(_Side(row["reward"], trace.trace_id, trace.prompt_length, example))
        return list(found.values())

    def _pairs(self, margin: float | None) -> Iterator[tuple[Example, dict[str, str]]]:
        sizes = [abs(row["reward"]) for row in self._rows if row["reward"] and math.isfinite(row["reward"])]
        usual_size = statistics.median(sizes or [0])
        failed = set() if margin == 0 else _failed_rollouts(self._run)
        chance = max(_MARGIN_OF_RANGE * _usual_range(self._run), _MARGIN_OF_NOISE * _noise(self._run))
        for _, group in itertools.groupby(self._usable(), lambda each: each[0]["grp"]):
            problems = self._by_problem(group)
            if problems[1:] and not any(sides[1:] for sides in problems):
                self.left_out["group", "had no two usable rollouts of the same problem"] += 1
                continue
            for sides in problems:
                best = max(sides, key=lambda side: (side.trace_id not in failed, side.reward))
                worst = min(sides, key=lambda side: side.reward)
                size, gap = max(abs(best.reward), abs(worst.reward), usual_size), best.reward - worst.reward
                rounding, length = _ROUNDING * (10 * size + 1), best.prompt_length
                chosen, rejected = best.example["messages"], worst.example["messages"]
                # A right answer beats a wrong one however noisy the rest of the reward is.
                needed = max(_MARGIN_OF_SIZE * size, 0 if worst.trace_id in failed else chance)
                if max(side.reward for side in sides) - worst.reward <= rounding:
                    self.left_out["group", "had no two usable rollouts with different rewards"] += 1
                elif best.trace_id in failed:
                    self.left_out["group", "had no usable rollout that solved the problem; --margin 0 keeps such"] += 1
                elif gap + rounding < (needed if margin is None else margin):
                    self.left_out["group", "had rewards too close for a pair, which --margin decides"] += 1
                elif _content_key(chosen) == _content_key(rejected):
                    self.left_out["group", "had a best and a worst rollout that say the same"] += 1
                else:
                    pair = {"prompt": chosen[:length], "chosen": chosen[length:], "rejected": rejected[length:]}
                    pair |= {"tools": best.example["tools"]} if "tools" in best.example else {}
                    yield pair, {"chosen_trace_id": best.trace_id, "rejected_trace_id": worst.trace_id}
