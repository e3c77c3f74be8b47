"""What `log_completions` writes in TRL and in ms-swift: the latest batch, each time that the trainer logs.

Neither has the reward, and neither marks the batch of an evaluation. So a job's batches are first surveyed together.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otel_rollout._base.fields import MAYBE_EVALUATION
from otel_rollout._base.launch import digest
from otel_rollout._importing.chat_text import read_chat
from otel_rollout._importing.files import Reading, Record, records
from otel_rollout._importing.reward_weights import Group, Weights, find_weights, fit, total
from otel_rollout._importing.rollouts import GROUND_TRUTH, DumpRow, number_of, step_of
from otel_rollout._importing.sources import TRL, Source
from otel_rollout._importing.tables import one_for_each_completion
from otel_rollout._importing.trainer_log import TrainerLog
from otel_rollout._journal.layout import RunError

_ADVANTAGE = ("advantage", "advantages")
_OWN_COLUMNS = ("step", "prompt", "completion", *_ADVANTAGE)
_SWIFTS_EXTRAS = ("solution", "num_turns", "entropy")
_GROUPS_CHECKED = 2000
# So many runs of advantages that add up to 0 are no chance.
_ENOUGH_GROUPS = 8
# A file, and a batch's number in it.
_Place = tuple[Path, int]


def _batches(source: Source, reading: Reading) -> Iterator[list[Record]]:
    """TRL has a file for each, and ms-swift a line."""
    found = records(source.path, reading)
    if source.kind == TRL:
        return (list(rows) for _, rows in itertools.groupby(found, lambda record: record.values.get("step")))
    return (list(one_for_each_completion([line], {})) for line in found if line.values.get("completion"))


def _advantage(values: dict[str, Any]) -> float | None:
    return number_of(values.get(_ADVANTAGE[0], values.get(_ADVANTAGE[1])), "advantage")


def _scores(values: dict[str, Any], columns: Sequence[str]) -> dict[str, float]:
    given = ((name, values.get(name)) for name in columns)
    return {name: float(value) for name, value in given if isinstance(value, int | float) and not math.isnan(value)}


def _possible_scores(rows: list[dict[str, Any]], kind: str) -> list[str]:
    """In TRL the scores come first. They are floats, and what the user logged after them can be anything."""
    kinds = {name: {type(row.get(name)) for row in rows} - {type(None)} for name in rows[0] if name not in _OWN_COLUMNS}
    if kind != TRL:
        return [name for name in kinds if name not in _SWIFTS_EXTRAS and kinds[name] != {str}]
    floats = list(itertools.takewhile(lambda name: kinds[name] <= {float}, kinds))
    return floats or [name for name in list(kinds)[:1] if kinds[name] <= {int, float, bool}]


@dataclass
class _Batch:
    """What the survey keeps of one."""

    place: _Place
    step: int
    content: str
    prompts: list[str]
    scores: list[dict[str, float]]
    advantages: list[float]

    def chunks(self, size: int) -> list[list[float]]:
        return [self.advantages[start : start + size] for start in range(0, len(self.advantages), size)]

    def groups(self, size: int | None) -> list[list[int]]:
        """The places of each group's rows. Without `size`, those with one prompt are a group."""
        found: dict[object, list[int]] = {}
        for at, prompt in enumerate(self.prompts):
            found.setdefault(at // size if size else prompt, []).append(at)
        return list(found.values())


def _group_size(batches: Sequence[_Batch]) -> int | None:
    """A group's advantages add up to 0. That shows the groups where prompts repeat, or differ within a group."""
    common = math.gcd(*(len(batch.prompts) for batch in batches))
    for size in (size for size in range(2, common + 1) if not common % size):
        chunks = (chunk for batch in batches for chunk in batch.chunks(size))
        telling = [chunk for chunk in chunks if max(map(abs, chunk)) > 0.02]
        if all(abs(sum(chunk)) <= 0.01 * max(map(abs, chunk)) for chunk in telling):
            never_repeat = all(len(set(batch.prompts)) == len(batch.prompts) for batch in batches)
            return size if len(telling) >= (1 if never_repeat else _ENOUGH_GROUPS) else None
    return None


def _look_like_evaluations(batches: Sequence[_Batch]) -> list[_Batch]:
    """Every evaluation ends with the same prompts, at regular steps. Training moves on, or else repeats throughout."""
    endings = Counter(batch.prompts[-1] for batch in batches)
    (ending, count), *others = endings.most_common()
    found = [batch for batch in batches if batch.prompts[-1] == ending]
    period = math.gcd(*(batch.step for batch in found[: max(count - 1, 2)]))  # the last may be at the job's end
    due = {batch.step for batch in batches if period and not batch.step % period}
    is_regular = period > 1 and due <= {batch.step for batch in found} and count >= (2 if others else 3)
    is_alike = len({batch.prompts[-2:][0] for batch in found}) == 1
    elsewhere = any(ending in batch.prompts for batch in batches if batch.prompts[-1] != ending)
    return found if is_regular and is_alike and not elsewhere and all(2 * n <= count for _, n in others) else []


def _listed(steps: Sequence[int]) -> str:
    return ", ".join(map(str, steps[:8])) + f" and {len(steps) - 8} more" * bool(steps[8:])


class GrpoJob:
    """The files of one folder. `validation` is what the user said of each: True, False or nothing."""

    def __init__(
        self,
        validation: dict[Source, bool | None],
        weights: Sequence[float] | None,
        eval_steps: int | None,
        reading: Reading,
    ) -> None:
        self._reading = reading
        path, kind = next(iter(validation))[:2]
        self._folder = path.parent
        self._log = TrainerLog(path.resolve().parent.parent if kind == TRL else path.parent)
        self._columns: list[str] = []
        batches = self._without_repeats([batch for source in validation for batch in self._survey(source)])
        said = {source.path: each for source, each in validation.items()}
        evaluations = self._evaluations([batch for batch in batches if said[batch.place[0]] is None], eval_steps)
        self._kept = {batch.place: batch for batch in batches if batch.place not in evaluations}
        training = [batch for batch in self._kept.values() if not said[batch.place[0]]]
        unsaid = [batch for batch in training if said[batch.place[0]] is None]
        is_settled = evaluations or eval_steps or self._log.evaluated
        self._doubts = set() if is_settled else self._may_be_the_only_evaluation(unsaid, batches, kind)
        self._size = _group_size(training) if training else None
        self._weights = self._find_weights(training or list(self._kept.values()), weights, kind) if self._kept else {}

    def _survey(self, source: Source) -> Iterator[_Batch]:
        for number, batch in enumerate(_batches(source, Reading())):
            rows = [values for _, values in batch]
            self._columns = self._columns or _possible_scores(rows, source.kind)
            try:
                step, advantages = step_of(rows[0].get("step")), [_advantage(row) or 0.0 for row in rows]
            except ValueError as error:
                self._reading.skip(batch[0].place, str(error))
                continue
            content = digest(
                [[value for name, value in row.items() if name not in ("step", "entropy")] for row in rows], 16
            )
            prompts = [digest(row.get("prompt"), 12) for row in rows]
            scores = [_scores(row, self._columns) for row in rows]
            yield _Batch((source.path, number), step, content, prompts, scores, advantages)

    def _without_repeats(self, batches: list[_Batch]) -> list[_Batch]:
        """A step that makes no new batch logs the last one again. A resumed job adds to the file that it finds."""
        kept: list[_Batch] = []
        repeats = 0
        for batch, previous in zip(batches, [None, *batches], strict=False):
            if previous and previous.place[0] == batch.place[0] and batch.step < previous.step:
                self._reading.tell(f"The job began again at step {batch.step}. Only its later tries are imported.")
                kept = [each for each in kept if each.step < batch.step or each.place[0] != batch.place[0]]
            # Where no advantage is above 0, a policy that has collapsed may really have said the same again.
            elif (
                previous
                and previous.content == batch.content
                and (previous.step == batch.step or max(batch.advantages) > 0)
            ):
                repeats += previous.step != batch.step
                continue
            kept.append(batch)
        if repeats:
            self._reading.tell(f"Steps that only log the batch before them again, and are left out: {repeats}.")
        return kept

    def _evaluations(self, batches: list[_Batch], every: int | None) -> set[_Place]:
        last_of_step = {batch.step: batch for batch in batches}
        steps = {0, *self._log.evaluated, *(step for step in last_of_step if every and not step % every)}
        # ms-swift adds an evaluation's line to that of the step.
        steps |= {batch.step for batch in batches if last_of_step[batch.step] is not batch}
        steps &= last_of_step.keys()
        if unknown := [batch for batch in last_of_step.values() if batch.step >= self._log.last_step]:
            known = [last_of_step[step] for step in steps]
            endings = {batch.prompts[-1] for batch in known or _look_like_evaluations(list(last_of_step.values()))}
            steps |= {batch.step for batch in unknown if batch.prompts[-1] in endings}
        if steps:
            self._reading.tell(
                f"At step {_listed(sorted(steps))} the trainer logged an evaluation's last batch, which is left out. "
                "To import such a file anyway, name it with --validation, or with --training if it is no evaluation."
            )
        return {last_of_step[step].place for step in steps}

    def _may_be_the_only_evaluation(self, unsaid: list[_Batch], every: list[_Batch], kind: str) -> set[_Place]:
        """A lone evaluation's file has the columns and the size of any other, so it is only ever ruled out."""
        last_step = max((batch.step for batch in every), default=0)
        endings = {(batch.step, batch.prompts[-1]) for batch in every}

        def is_training(batch: _Batch) -> bool:
            if batch.step == self._log.last_step:  # TRL's log lacks an evaluate() that came after it was saved
                return kind != TRL or self._log.has_means(batch.step, batch.scores)
            # An evaluation would have come again after as many steps.
            has_not_returned = 2 * batch.step <= last_step and (2 * batch.step, batch.prompts[-1]) not in endings
            return batch.step < self._log.last_step or has_not_returned

        trained_on = {prompt for batch in every if is_training(batch) for prompt in batch.prompts}
        doubts = [batch for batch in unsaid if batch.prompts[-1] not in trained_on]
        if doubts:
            self._reading.tell(
                f"Nothing in {self._folder} or in a trainer_state.json rules out that step "
                f"{_listed([batch.step for batch in doubts])} holds an evaluation's batch. Such rollouts get the field "
                f"{MAYBE_EVALUATION}, and `dataset` leaves them out. Import again with --eval-steps N, or with "
                "--training if the job had no evaluations."
            )
        return {batch.place for batch in doubts}

    def _find_weights(self, batches: list[_Batch], given: Sequence[float] | None, kind: str) -> Weights:
        is_named = bool(self._log.functions) and self._log.functions <= set(self._columns)
        columns = self._columns = [name for name in self._columns if name in self._log.functions or not is_named]
        groups = [
            Group([batch.scores[at] for at in rows], [batch.advantages[at] for at in rows], batch.scores)
            for batch in batches
            for rows in batch.groups(self._size)
        ]
        groups = groups[:: len(groups) // _GROUPS_CHECKED + 1]
        if given is not None:
            if len(given) > len(columns) or (len(given) < len(columns) and (is_named or kind != TRL)):
                raise RunError(f"--weights needs one number for each reward function: {', '.join(columns) or 'none'}")
            weights = dict(zip(columns, given, strict=False))
            if not (self._log.confirms(weights) or fit(groups, weights)):
                self._reading.tell(
                    "These weights do not explain the advantages, so the rewards may be wrong. They are used in this "
                    f"order: {', '.join(columns)}. To change them, import again with other --weights."
                )
            return weights
        saved = self._log.weights if isinstance(self._log.weights, list) else [1.0] * len(columns)
        weights = dict(zip(columns, saved, strict=False))
        if not columns:
            self._reading.tell(f"The files in {self._folder} have no column of scores, so the rollouts get no reward.")
        if not columns or (self._log.weights and len(saved) == len(columns)) or self._log.confirms(weights):
            return weights
        try:
            return find_weights(columns, groups, all_are_scores=is_named or kind != TRL)
        except ValueError as error:
            self._reading.tell(
                f"The rollouts get their scores but no reward, because {error}. Import again with your reward_weights, "
                f"as in --weights {','.join('1' * len(columns))} for {', '.join(columns)}. Give no number for a column "
                "from log_extra."
            )
            return {}

    def _row(self, values: dict[str, Any]) -> DumpRow:
        columns, advantage = list(self._weights) or self._columns, _advantage(values)
        scores = _scores(values, columns)
        fields = {name: value for name, value in values.items() if name not in (*_OWN_COLUMNS, *columns)}
        fields.setdefault(GROUND_TRUTH, fields.get("solution"))
        chat = read_chat(values.get("prompt"), values.get("completion"))
        return DumpRow(
            step_of(values["step"]), *chat, total(scores, self._weights, advantage), scores, fields, advantage
        )

    def rows(self, source: Source, reading: Reading) -> Iterator[DumpRow]:
        for number, rows in enumerate(_batches(source, reading)):
            if (batch := self._kept.get((source.path, number))) is None or len(rows) != len(batch.prompts):
                continue
            counts = Counter(batch.prompts)
            for places in batch.groups(self._size):
                is_one_prompt = all(counts[batch.prompts[at]] == len(places) for at in places)
                for row in reading.usable((rows[at] for at in places), self._row):
                    row.group = None if is_one_prompt else f"rows from {places[0]}"
                    row.fields |= {MAYBE_EVALUATION: True} if batch.place in self._doubts else {}
                    yield row
