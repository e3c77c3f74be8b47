"""A rollout for each completion. TRL generates in batches, so each one's time is its batch's."""

import math
import time
from typing import Any

from otel_rollout._base import keys
from otel_rollout._base.guard import guarded
from otel_rollout._tracing.rollouts import set_reward, start_rollout
from otel_rollout._runtime.scope import inside
from otel_rollout._tracing.spans import start_span
from otel_rollout._tracing.values import prompt_hash
from otel_rollout._hooks.patch import Hook
from otel_rollout.integrations.trl.steps import TRAINER_MODULE


def _calculate_rewards(original: Any) -> Any:
    def calculate(self: Any, *args: Any, **kwargs: Any) -> Any:
        generated_ns = time.time_ns()
        rewards = original(self, *args, **kwargs)
        with guarded:
            given = dict(zip(("inputs", "prompts", "completions", "completion_ids_list"), args, strict=False)) | kwargs
            self._otel_rollout_scored = (given, rewards, generated_ns)
        return rewards

    return calculate


def _generate_and_score(original: Any) -> Any:
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        began_ns = time.time_ns()
        output = original(self, *args, **kwargs)
        with guarded:
            if scored := vars(self).pop("_otel_rollout_scored", None):
                _record_batch(self, output, began_ns, *scored)
        return output

    return generate


def _as_messages(value: Any, role: str) -> list[Any]:
    return list(value) if isinstance(value, list) else [{"role": role, "content": value}]


def _record_batch(
    trainer: Any, output: Any, began_ns: int, given: dict[str, Any], all_rewards: Any, generated_ns: int
) -> None:
    training, ended_ns = trainer.model.training, time.time_ns()
    group_size = trainer.num_generations if training else trainer.num_generations_eval
    step = trainer.state.global_step + training
    batch_number = trainer._otel_rollout_batches = getattr(trainer, "_otel_rollout_batches", 0) + 1
    # Rewards are gathered from all ranks. Each rank records its own rows, so each rollout appears once.
    first_row = trainer.accelerator.process_index * len(given["prompts"])
    rewards, weights = all_rewards.tolist(), trainer.reward_weights.tolist()
    advantages, prompt_lengths = output["advantages"].tolist(), output["prompt_mask"].sum(-1).tolist()
    for row, (prompt, completion) in enumerate(zip(given["prompts"], given["completions"], strict=True)):
        group, number = divmod(first_row + row, group_size)
        identity = {keys.SAMPLE_INDEX: prompt_hash(prompt), keys.STEP: step, keys.ROLLOUT_N: number}
        asked, answer = _as_messages(prompt, "user"), _as_messages(completion, "assistant")
        rollout = start_rollout(
            "completion",
            identity | {keys.VALIDATE: not training},
            f"{step}/{batch_number}/{group}",
            attributes={keys.BATCH_TIMED: True},
            input={"messages": asked},
            start_ns=began_ns,
        )
        with inside(rollout._root.context):
            length = len(given["completion_ids_list"][row])
            usage = {keys.INPUT_TOKENS: int(prompt_lengths[row]), keys.OUTPUT_TOKENS: length, keys.OPERATION: "chat"}
            usage[keys.HIT_LENGTH_LIMIT] = length >= (trainer.max_completion_length or math.inf) or None
            turn = start_span("generate", "llm", input={"messages": asked}, attributes=usage, start_ns=began_ns)
            turn.set_output({"messages": answer})
            turn.end(end_ns=generated_ns)
            # TRL writes NaN where a reward function returned None.
            scores = zip(trainer.reward_func_names, rewards[first_row + row], weights, strict=True)
            scored = [(name, value, weight) for name, value, weight in scores if not math.isnan(value)]
            total = sum(value * weight for _, value, weight in scored) if scored else None
            set_reward(total, {name: value for name, value, _ in scored})
        rollout._root.set({keys.ADVANTAGE: float(advantages[row])})
        rollout.set_output({"messages": asked + answer})
        rollout._end(end_ns=ended_ns)


HOOKS = [
    Hook(TRAINER_MODULE, "GRPOTrainer._calculate_rewards", _calculate_rewards, "rollouts"),
    Hook(TRAINER_MODULE, "GRPOTrainer._generate_and_score_completions", _generate_and_score, "rollouts"),
]
