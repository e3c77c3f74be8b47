"""A rollout for each completion. TRL generates in batches, so each one's time is its batch's."""

import math
import time
from typing import Any

from otel_rollout._hooks.observers import Steps
from otel_rollout._tracing.values import prompt_hash
from otel_rollout.integrations import Hook, around, record_rollout
from otel_rollout.integrations.trl.steps import TRAINER_MODULE


def _calculate_rewards(
    self: Any, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any, *args: Any, **kwargs: Any
) -> Steps:
    generated_ns = time.time_ns()
    given = {"prompts": prompts, "completions": completions, "completion_ids_list": completion_ids_list}
    self._otel_rollout_scored = (given, (yield), generated_ns)


def _generate_and_score(self: Any, *args: Any, **kwargs: Any) -> Steps:
    began_ns = time.time_ns()
    output = yield
    if scored := vars(self).pop("_otel_rollout_scored", None):
        _record_batch(self, output, began_ns, *scored)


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
        asked, answer = _as_messages(prompt, "user"), _as_messages(completion, "assistant")
        rollout = record_rollout(
            "completion",
            sample_index=prompt_hash(prompt),
            step=step,
            rollout_n=number,
            validate=not training,
            group_id=f"{step}/{batch_number}/{group}",
            prompt=asked,
            start_ns=began_ns,
            batch_timed=True,
        )
        length = len(given["completion_ids_list"][row])
        rollout.add_turn(
            asked,
            {"messages": answer},
            input_tokens=prompt_lengths[row],
            output_tokens=length,
            hit_length_limit=length >= (trainer.max_completion_length or math.inf),
            start_ns=began_ns,
            end_ns=generated_ns,
        )
        # TRL writes NaN where a reward function returned None.
        scores = zip(trainer.reward_func_names, rewards[first_row + row], weights, strict=True)
        scored = [(name, value, weight) for name, value, weight in scores if not math.isnan(value)]
        total = sum(value * weight for _, value, weight in scored) if scored else None
        rollout.set_reward(total, {name: value for name, value, _ in scored}, advantage=advantages[row])
        rollout.set_output({"messages": asked + answer})
        rollout.end(end_ns=ended_ns)


HOOKS = [
    Hook(
        TRAINER_MODULE,
        "GRPOTrainer._calculate_rewards",
        around(_calculate_rewards),
        "rollouts",
        "self inputs prompts completions completion_ids_list",
    ),
    Hook(
        TRAINER_MODULE,
        "GRPOTrainer._generate_and_score_completions",
        around(_generate_and_score),
        "rollouts",
        "self inputs",
    ),
]
