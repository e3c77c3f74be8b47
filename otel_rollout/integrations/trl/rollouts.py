"""A rollout for each completion of GRPO and RLOO. They generate in batches, so a turn's time is its batch's."""

import itertools
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from otel_rollout._base import keys
from otel_rollout._base.guard import guarded
from otel_rollout._hooks.observers import Steps
from otel_rollout._hooks.user_classes import watch_method
from otel_rollout._record.recorded_rollouts import RecordedRollout
from otel_rollout._record.rollouts import OpenRollout, start_rollout
from otel_rollout._record.values import prompt_hash
from otel_rollout.integrations import Hook, around
from otel_rollout.integrations._shared.late import ByObject
from otel_rollout.integrations._shared.rows import scored_parts, small_fields
from otel_rollout.integrations.trl import training
from otel_rollout.integrations.trl.steps import evaluation_name
from otel_rollout.integrations.trl.tools import record_unknown_tools, schemas_of, traced_tools

_GRPO, _RLOO = "trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer"
_batch_numbers = itertools.count(1)


@dataclass
class _Batch:
    rows: list[dict[str, Any]]
    # Rewards are gathered from all ranks. Each rank records its own rows, so each rollout appears once.
    first_row: int
    rollouts: list[OpenRollout] = field(default_factory=list)
    # When each round of generation began and ended. A rollout's nth turn is in the nth round.
    rounds: list[tuple[int, int]] = field(default_factory=list)
    completions: list[training.Completion] = field(default_factory=list)
    # Each reward function's value for the rows of all ranks, still on the device.
    scores: Any = None


_batches: ByObject[_Batch | None] = ByObject()


def fields_of_row(row: Any) -> dict[str, Any]:
    return small_fields(row, leave_out=("prompt", "completion"))


def sample_of_row(row: Any, has_environment: bool) -> int | None:
    """From the data set's row, since an environment may add something else to the prompt each time."""
    prompt, fields = row.get("prompt"), fields_of_row(row) if has_environment else {}
    if fields:  # the environment may make the whole task from them
        return prompt_hash([prompt, fields])
    return None if prompt in (None, [{"role": "user", "content": ""}]) else prompt_hash(prompt)


def _as_messages(value: Any, role: str) -> list[Any]:
    return list(value) if isinstance(value, list) else [{"role": role, "content": value}]


def _generate_and_score(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Steps:
    watch_method(type(self), "_generate_single_turn", _generate_round)
    # Where the scores will have to be read from the device, the last batch waits for that read.
    if _logs_each_function(self):
        with guarded:
            training.record_batch(self, is_over=self.model.training)
    _batches.put(self, batch := _Batch(inputs, self.accelerator.process_index * len(inputs)))
    try:
        output = yield
        _record_scores(self, batch, output["advantages"])
        with guarded:
            training.record_batch(self, is_over=self.model.training)
        if self.model.training:
            training.expect(self, batch.completions)
    except BaseException as error:
        for rollout in batch.rollouts:
            rollout.end(error)
        raise
    finally:
        _batches.put(self, None)
        for rollout in batch.rollouts:
            rollout.end()


def _start_rollouts(trainer: Any, batch: _Batch, prompts: Any) -> None:
    is_training, batch_number = trainer.model.training, next(_batch_numbers)
    size = trainer.num_generations if is_training else getattr(trainer, "num_generations_eval", trainer.num_generations)
    step = trainer.state.global_step + 1 if is_training else trainer.state.global_step
    has_environment = bool(getattr(trainer, "environments", None))
    name = "completion" if is_training or evaluation_name.get() == "eval" else evaluation_name.get()
    for at, (row, prompt) in enumerate(zip(batch.rows, prompts, strict=True), batch.first_row):
        group, number = divmod(at, size)
        identity = {
            keys.SAMPLE_INDEX: sample_of_row(row, has_environment),
            keys.STEP: step,
            keys.ROLLOUT_N: number,
            keys.VALIDATE: not is_training,
        }
        attributes = fields_of_row(row) | {keys.BATCH_TIMED: True}
        input = {"messages": _as_messages(prompt, "user")}
        group_id = f"{step}/{batch_number}/{group}"
        batch.rollouts.append(start_rollout(name, identity, group_id, attributes=attributes, input=input))
        with guarded:
            RecordedRollout(batch.rollouts[-1]).set_tools(schemas_of(_tools_of_row(trainer, at - batch.first_row)))


def _tools_of_row(trainer: Any, at: int) -> Any:
    if getattr(trainer, "environment_factories", None) is not None and hasattr(trainer, "_env_tools"):
        return trainer._env_tools[trainer._batch_environments[at]]
    return getattr(trainer, "tools", None)


def _generate_round(self: Any, *args: Any, **kwargs: Any) -> Steps:
    began_ns = time.time_ns()
    yield
    if batch := _batches.get(self):
        batch.rounds.append((began_ns, time.time_ns()))


def _call_tools(self: Any, *args: Any, **kwargs: Any) -> Steps:
    if not ((batch := _batches.get(self)) and batch.rollouts and hasattr(self, "_sync_tool_dicts")):
        return
    contexts = [rollout.root.context for rollout in batch.rollouts]
    plain = self._sync_tool_dicts, self._async_tool_dicts
    self._sync_tool_dicts, self._async_tool_dicts = (
        [traced_tools(tools, context) for tools, context in zip(by_row, contexts, strict=False)] for by_row in plain
    )
    try:
        completions = (yield)[1]
    finally:
        self._sync_tool_dicts, self._async_tool_dicts = plain
    for completion, context, *kinds in zip(completions, contexts, *plain, strict=False):
        record_unknown_tools(completion, {*kinds[0], *kinds[1]}, context)


def _generate(self: Any, prompts: Any, *args: Any, **kwargs: Any) -> Steps:
    if not (batch := _batches.get(self)) or batch.rollouts:
        return
    _start_rollouts(self, batch, prompts)
    began_ns = time.time_ns()
    prompt_ids, completion_ids, *rest = yield
    masks, completions = (None, rest[0]) if len(rest) == 1 else rest[:2]  # RLOO has no tools
    if getattr(self, "rollout_func", None):
        batch.rounds = [(began_ns, time.time_ns())]
    for at, rollout in enumerate(batch.rollouts):
        mask = masks[at] if masks else [1] * len(completion_ids[at])
        asked, answer = _as_messages(prompts[at], "user"), _as_messages(completions[at], "assistant")
        _add_turns(self, batch, RecordedRollout(rollout), asked, answer, prompt_ids[at], completion_ids[at], mask)
        batch.completions.append(training.Completion(rollout.ref, prompt_ids[at], completion_ids[at]))


def _add_turns(
    trainer: Any, batch: _Batch, rollout: RecordedRollout, asked: Any, answer: Any, prompt_ids: Any, ids: Any, mask: Any
) -> None:
    """Each run of ones in `mask` is what the model wrote in one turn."""
    turns = [run.span() for run in re.finditer(b"\x01+", bytes(map(bool, mask)))]
    replies = [at for at, message in enumerate(answer) if message.get("role") == "assistant"]
    # A `rollout_func` gives one text for all its turns, and not their times.
    has_messages, has_times = len(replies) == len(turns), len(batch.rounds) >= len(turns)
    last_ids = getattr(trainer, "eos_token_ids", None) or [getattr(trainer, "eos_token_id", None)]
    is_cut = len(ids) >= (trainer.max_completion_length or math.inf) and ids[-1] not in last_ids
    for number, (begin, end) in enumerate(turns):
        began_ns, ended_ns = batch.rounds[number] if has_times else (time.time_ns(),) * 2
        rollout.add_turn(
            asked + answer[: replies[number]] if has_messages else [],
            {"messages": [answer[replies[number]]]} if has_messages else {"token_ids": ids[begin:end]},
            input_tokens=len(prompt_ids) + begin,
            output_tokens=end - begin,
            hit_length_limit=is_cut and number == len(turns) - 1,
            start_ns=began_ns,
            end_ns=ended_ns,
        )
    if has_messages:
        rollout.set_output({"messages": asked + answer})
    else:
        rollout.set_tokens(prompt_ids, ids, mask, getattr(trainer, "_tokenizer", trainer.processing_class))


def _calculate_rewards(self: Any, *args: Any, **kwargs: Any) -> Steps:
    if not (batch := _batches.get(self)):
        return
    batch.scores = yield
    logged = getattr(self, "_pending_extra_logs", {})
    columns = {name: values for name, values in logged.items() if len(values) == len(batch.rollouts)}
    for at, rollout in enumerate(batch.rollouts):
        rollout.set_fields(small_fields({name: column[at] for name, column in columns.items()}))


def _logs_each_function(trainer: Any) -> bool:
    """TRL's log has one column for all the reward functions of one name."""
    names = getattr(trainer, "reward_func_names", ())
    return len(set(names)) == len(names)


def _scores_on_host(trainer: Any, batch: _Batch, advantages: Any) -> Any:
    """This rank's scores and advantages. TRL has copied them for its log, which keeps a training batch's worth."""
    import numpy

    count, own = len(batch.scores), slice(batch.first_row, batch.first_row + len(batch.rollouts))
    logs = getattr(trainer, "_logs", {})
    columns = [
        *(logs.get("rewards", {}).get(name, ()) for name in trainer.reward_func_names),
        logs.get("advantages", ()),
    ]
    if not _logs_each_function(trainer) or min(map(len, columns)) < count:
        return training.read_with_last_batch(trainer, [batch.scores[own], advantages])
    rows = numpy.array([list(column)[-count:][own] for column in columns], dtype=numpy.float32).T
    return rows[:, :-1], rows[:, -1]


def _record_scores(trainer: Any, batch: _Batch, advantages: Any) -> None:
    import numpy

    if batch.scores is None:
        return
    scores, advantages = _scores_on_host(trainer, batch, advantages)
    # As TRL makes the `reward` that it logs, in its precision. It keeps the weights on the host.
    with numpy.errstate(all="ignore"):
        totals = numpy.nansum(scores * numpy.float32(trainer.reward_weights.tolist()), axis=1)
    columns = (column.tolist() for column in (scores, totals, advantages))
    for rollout, completion, values, total, advantage in zip(batch.rollouts, batch.completions, *columns, strict=False):
        parts = scored_parts(trainer.reward_func_names, values)
        rollout.set_reward(total if parts else None, parts)
        rollout.root.set({keys.ADVANTAGE: advantage})
        completion.advantage = advantage


# A trainer's methods, each with its observer and its first parameters.
Methods = dict[str, tuple[Callable[..., Steps], str]]
WATCHED: Methods = {
    "_generate_and_score_completions": (_generate_and_score, "self inputs"),
    "_generate": (_generate, "self prompts"),
    "_calculate_rewards": (_calculate_rewards, "self inputs prompts completions"),
}
UPDATE: Methods = {
    "_prepare_inputs": (training.prepare_inputs, "self"),
    "_get_per_token_logps_and_entropies": (training.compute_logprobs, "self model"),
    "_compute_loss": (training.compute_loss, "self model inputs"),
}
TOOL_LOOP: Methods = {"_tool_call_loop": (_call_tools, "self prompts")}


def _hooks(module: str, trainer: str, traces: str, watched: Methods = WATCHED) -> list[Hook]:
    return [
        Hook(module, f"{trainer}.{name}", around(observe), traces, parameters, only_with=module)
        for name, (observe, parameters) in watched.items()
    ]


HOOKS = [
    *_hooks(_GRPO, "GRPOTrainer", "GRPO's rollouts"),
    *_hooks(_RLOO, "RLOOTrainer", "RLOO's rollouts"),
    *_hooks(_GRPO, "GRPOTrainer", "tool calls", TOOL_LOOP),
    *_hooks(_GRPO, "GRPOTrainer", "what GRPO did with each rollout", UPDATE),
    *_hooks(_RLOO, "RLOOTrainer", "what RLOO did with each rollout", UPDATE),
    Hook("transformers.trainer", "Trainer.train", around(training.train), "what became of the last batch"),
]
