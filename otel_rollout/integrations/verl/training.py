"""What verl did with each rollout: its final mask and logprobs, or why the replay buffer dropped it."""

import contextvars
from collections.abc import Sequence
from typing import Any

from otel_rollout import record_training
from otel_rollout.integrations import (
    ByObject,
    Hook,
    Steps,
    after,
    around,
    before,
    fates,
    guarded,
    record_training_batch,
)
from otel_rollout.integrations.verl.handover import Mark, queued_marks
from otel_rollout.integrations.verl.rollouts import V1
from otel_rollout.integrations.verl.steps import trainer

# v0 takes the entropy out of its batch at once. It is kept by the logprobs that it came with.
_entropies: ByObject[Any] = ByObject()
# By the mask that rejection sampling left, the one that it began with.
_masks_before: ByObject[Any] = ByObject()
# The reason for each group that the replay buffer is evicting.
_evicting: contextvars.ContextVar[dict[str, str] | None] = contextvars.ContextVar("verl evictions", default=None)


def _after_logprobs(result: Any, *args: Any, **kwargs: Any) -> None:
    tensors = (result[0] if isinstance(result, tuple) else result).batch
    _entropies.put(tensors["old_log_probs"], tensors.get("entropys", None))


def _reject(batch: Any, *args: Any, **kwargs: Any) -> Steps:
    mask = batch.batch["response_mask"]
    if (left := (yield)[0].batch["response_mask"]) is not mask:
        _masks_before.put(left, mask)


def _queued_values(keys: Sequence[str], width: int) -> dict[str, Any]:
    """v1 leaves in its queue what advantages do not need."""
    import torch
    import transfer_queue

    found = transfer_queue.kv_batch_get(keys=list(keys), partition_id="train", select_fields=["responses", "entropy"])
    return {
        name: [torch.nn.functional.pad(row, (0, width - len(row))) for row in found[name].unbind()]
        for name in found.keys()  # noqa: SIM118  (a TensorDict's own iterator gives rows)
    }


def record_rows(data: Any, refs: Sequence[str | None], algorithm: Any, keys: Sequence[str] = ()) -> None:
    """`algorithm` is that part of verl's config, and `keys` are the rows' keys in v1's queue."""
    batch, owner = data.batch, trainer()
    mask, logprobs, samplers = (
        batch.get(name, None) for name in ("response_mask", "old_log_probs", "rollout_log_probs")
    )
    correction = (algorithm or {}).get("rollout_correction", None) or {}
    # In bypass mode the "old" logprobs are a copy of the sampler's, and the workers do the rejecting.
    is_bypassed = bool(correction.get("bypass_mode", False)) or (samplers is not None and logprobs is samplers)
    values = {"responses": batch.get("responses", None), "entropy": _entropies.get(logprobs)}
    if keys and (samplers is not None or logprobs is not None):
        with guarded:
            values |= _queued_values(keys, mask.shape[1])
    before, weights = _masks_before.get(mask), batch.get("rollout_is_weights", None)
    filters = {fates.OFF_POLICY: None if before is None else mask, fates.RATIO_OUT_OF_BOUNDS: weights}
    step, config = getattr(owner, "global_steps", None), getattr(owner, "config", None)
    if hasattr(config, "trainer") and config.trainer.get("critic_warmup", 0) > step:  # type: ignore[union-attr]
        filters[fates.CRITIC_WARMUP] = [False] * len(refs)
    record_training_batch(
        refs,
        loss_mask=mask if before is None else before,
        logprobs=None if is_bypassed else logprobs,
        sampler_logprobs=samplers,
        entropy=values["entropy"],
        token_ids=values["responses"],
        filters=filters,
        is_final=not (is_bypassed and correction.get("rollout_rs", None)),
        step=step,
        tokenizer=getattr(owner, "tokenizer", None),
    )


def refs_of_rows(marks: Sequence[Mark | None]) -> list[str | None]:
    """On v0, padding repeats rows."""
    firsts = {mark.ref: at for at, mark in reversed(list(enumerate(marks))) if mark}
    return [mark.ref if mark and firsts[mark.ref] == at else None for at, mark in enumerate(marks)]


def refs_of_keys(keys: Sequence[str], marks: Sequence[Mark | None]) -> list[str | None]:
    """On v1, a rollout has a row for each output, and only the last is marked."""
    sessions = [key.rpartition("_")[0] for key in keys]
    refs = {session: mark.ref for session, mark in zip(sessions, marks, strict=True) if mark}
    return list(map(refs.get, sessions))


def _evict(self: Any, global_steps: Any, partition_id: Any, eviction_reasons: Any) -> Steps:
    kinds = zip(eviction_reasons, (fates.STALE, fates.EQUAL_REWARDS, fates.GROUP_FAILED), strict=False)
    token = _evicting.set({uid: reason for uids, reason in kinds for uid in uids})
    try:
        yield
    finally:
        _evicting.reset(token)


def _before_clearing(self: Any, partition_id: str, uids: Any) -> None:
    """Besides those that it evicts, the buffer clears only the groups that a full batch has no room for."""
    reasons = _evicting.get() or {}
    keys = [key for key in self.partitions[partition_id] if key.partition("_")[0] in uids]
    for key, mark in zip(keys, queued_marks(keys, forget=True) if keys else (), strict=True):
        if mark:
            record_training(mark.ref, fate=fates.DROPPED, reason=reasons.get(key.partition("_")[0], fates.SURPLUS))


_BUFFER, _CORRECTION = f"{V1}.replay_buffer", "verl.trainer.ppo.rollout_corr_helper"
_DROPS = "dropped groups on v1"
HOOKS = [
    Hook(
        "verl.trainer.ppo.ray_trainer",
        "RayPPOTrainer._compute_old_log_prob",
        after(_after_logprobs),
        "entropy on v0",
        "self batch",
    ),
    Hook(_CORRECTION, "compute_rollout_correction_and_add_to_batch", around(_reject), "why rows are masked", "batch"),
    Hook(
        _BUFFER,
        "ReplayBuffer._evict_terminal_groups",
        around(_evict),
        _DROPS,
        "self global_steps partition_id eviction_reasons",
        only_with=_BUFFER,
    ),
    Hook(
        _BUFFER,
        "ReplayBuffer._clear_groups",
        before(_before_clearing),
        _DROPS,
        "self partition_id uids",
        only_with=_BUFFER,
    ),
]
