"""Advantages, and rewards that the trainer computes, put back on their rollouts."""

from collections.abc import Sequence
from typing import Any

from otel_rollout.integrations import Hook, after
from otel_rollout.integrations._shared.late import differs, settle
from otel_rollout.integrations._shared.rows import mean_advantages
from otel_rollout.integrations.verl import dapo
from otel_rollout.integrations.verl.handover import Mark, marks_of, queued_marks
from otel_rollout.integrations.verl.rollouts import V1, reward_parts
from otel_rollout.integrations.verl.steps import trainer
from otel_rollout.integrations.verl.training import record_rows, refs_of_keys, refs_of_rows

_REMEMBERED_REWARDS = 20_000
# Several hooks may see one reward. Keyed by the hash of the ref.
_told_rewards: dict[int, float] = {}


def _is_news(ref: str, reward: float, recorded: float | None) -> bool:
    if not differs(reward, _told_rewards.get(hash(ref), recorded)):
        return False
    _told_rewards[hash(ref)] = reward
    if len(_told_rewards) > _REMEMBERED_REWARDS:
        del _told_rewards[next(iter(_told_rewards))]
    return True


def _annotate_rows(
    marks: Sequence[Mark | None],
    rewards: Sequence[float] | None,
    advantages: Sequence[float | None] | None = None,
    extra_info: dict[str, Any] | None = None,
    step: int | None = None,
) -> None:
    done = set()
    for row, mark in enumerate(marks):
        ref, recorded = mark or ("", None)
        if not ref or ref in done:  # padding repeats rows
            continue
        done.add(ref)
        late: dict[str, Any] = {} if advantages is None else {"advantage": advantages[row]}
        if rewards is not None and _is_news(ref, rewards[row], recorded):
            parts = reward_parts({name: column[row] for name, column in (extra_info or {}).items()})
            late |= {"reward": rewards[row], "parts": parts}
        settle(ref, step=step, **late)


def _annotate_advantages(data: Any, marks: Sequence[Mark | None], step: int | None = None) -> None:
    batch = data.batch
    scores = batch.get("token_level_scores", None)
    advantages = mean_advantages(batch["advantages"], batch["response_mask"])
    _annotate_rows(marks, None if scores is None else scores.sum(-1).tolist(), advantages, step=step)


def _after_advantage(data: Any, *args: Any, **kwargs: Any) -> None:
    dapo.record_dropped(data)
    if any(marks := marks_of(data, forget=True)):
        _annotate_advantages(data, marks)
        record_rows(data, refs_of_rows(marks), kwargs.get("config"))


def _after_extract_reward(result: Any, batch: Any) -> None:
    if any(marks := marks_of(batch, forget=False)):
        rewards = result[0].sum(-1).tolist()
        _annotate_rows(marks, rewards, extra_info=result[1])
        dapo.note_scored(batch, marks, rewards, result[1])


def _after_v1_advantage(result: Any, data: Any, batch_keys: list[str], *args: Any, **kwargs: Any) -> None:
    if any(marks := queued_marks(batch_keys, forget=True)):
        # v1's asynchronous modes may train on a rollout some steps after they asked for it.
        _annotate_advantages(result, marks, getattr(trainer(), "global_steps", None))
        record_rows(result, refs_of_keys(batch_keys, marks), kwargs.get("config"), batch_keys)


def _after_v1_reward(batch: Any, *args: Any, **kwargs: Any) -> None:
    import transfer_queue

    if any(marks := queued_marks(batch.keys, forget=False)):
        rows = transfer_queue.kv_batch_get(
            keys=batch.keys, partition_id=batch.partition_id, select_fields=["rm_scores"]
        )
        _annotate_rows(marks, [float(scores.sum()) for scores in rows["rm_scores"].unbind()])


HOOKS = [
    Hook("verl.trainer.ppo.ray_trainer", "compute_advantage", after(_after_advantage), "advantages on v0", "data"),
    Hook("verl.trainer.ppo.reward", "extract_reward", after(_after_extract_reward), "late rewards on v0", "batch"),
    Hook(
        "verl.trainer.ppo.v1.utils",
        "compute_advantage_for_multi_trajectories",
        after(_after_v1_advantage),
        "advantages on v1",
        "data batch_keys",
        only_with=V1,
    ),
    Hook(
        "verl.trainer.ppo.v1.trainer_base",
        "PPOTrainer._compute_reward_colocate",
        after(_after_v1_reward),
        "late rewards on v1",
        "self batch",
        only_with=V1,
    ),
]
