"""What GRPO and RLOO did with each completion. The loss's tensors are held, and read once the batch has been used."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from otel_rollout import record_training
from otel_rollout.integrations import ByObject, LossValues, Steps, fates, record_training_batch, to_host

_INPUTS = (
    *("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", "advantages"),
    *("old_per_token_logps", "sampling_per_token_logps", "importance_sampling_ratio"),
)
# The loss's own masks, by the name of their variable. TRL 1.15 has the ratio in its inputs.
_FILTERS = {
    "importance_sampling_ratio": fates.RATIO_OUT_OF_BOUNDS,
    "vllm_importance_sampling_ratio": fates.RATIO_OUT_OF_BOUNDS,
    "off_policy_mask": fates.OFF_POLICY,
    "entropy_mask": fates.LOW_ENTROPY,
}
_loss = LossValues("_compute_loss")
Row = dict[str, Any]


@dataclass
class Completion:
    ref: str
    prompt_ids: Sequence[int]
    ids: Sequence[int]
    advantage: float | None = None


@dataclass
class _Batch:
    completions: list[Completion]
    step: int
    # Each micro-batch's tensors, from the first time that it was used.
    used: list[Row] = field(default_factory=list)
    awaits_loss: bool = False

    @property
    def is_used_up(self) -> bool:
        return sum(len(each["completion_ids"]) for each in self.used) >= len(self.completions)


_batches: ByObject[_Batch | None] = ByObject()


def expect(trainer: Any, completions: list[Completion]) -> None:
    if any(each.ref for each in completions):
        _batches.put(trainer, _Batch(completions, trainer.state.global_step + 1))


def prepare_inputs(self: Any, *args: Any, **kwargs: Any) -> Steps:
    inputs = yield
    if batch := _batches.get(self):
        batch.awaits_loss = self.model.training and not batch.is_used_up
        if batch.awaits_loss:
            batch.used.append({name: inputs[name] for name in _INPUTS if inputs.get(name) is not None})


def compute_logprobs(self: Any, *args: Any, **kwargs: Any) -> Steps:
    if (batch := _batches.get(self)) and batch.awaits_loss:
        _loss.note_frame()
    yield


def compute_loss(self: Any, *args: Any, **kwargs: Any) -> Steps:
    try:
        yield
    finally:
        values = _loss.take(("per_token_logps", "entropies", *_FILTERS))
    if (batch := _batches.get(self)) and batch.awaits_loss:
        batch.awaits_loss = False
        batch.used[-1] |= values


def _tokenizer(trainer: Any) -> Any:
    return getattr(trainer, "_tokenizer", None) or getattr(
        trainer.processing_class, "tokenizer", trainer.processing_class
    )


def _without_padding(ids: Sequence[int], pad_id: int) -> tuple[int, ...]:
    end = len(ids)
    while end and ids[end - 1] == pad_id:
        end -= 1
    return tuple(ids[:end])


def _is_masked_as_truncated(trainer: Any, completion: Completion) -> bool:
    last_ids = getattr(trainer, "eos_token_ids", None) or [_tokenizer(trainer).eos_token_id]
    is_on = getattr(trainer, "mask_truncated_completions", False)
    return bool(is_on and completion.ids) and completion.ids[-1] not in (*last_ids, _tokenizer(trainer).pad_token_id)


def _matched(rows: list[Row], completions: list[Completion], pad_id: int) -> Iterator[tuple[Completion, Row]]:
    """TRL shuffles its rows. A key of ours among them could upset a subclass, so they are known by their tokens."""
    waiting = defaultdict(list)
    for each in completions:
        waiting[tuple(each.prompt_ids), _without_padding(each.ids, pad_id)].append(each)
    for row in rows:
        prompt, ids = row["prompt_ids"][row["prompt_mask"] != 0].tolist(), row["completion_ids"]
        filled = (ids != pad_id).nonzero()[0]
        if twins := waiting.get((tuple(prompt), tuple(ids[: filled[-1] + 1 if len(filled) else 0].tolist()))):
            same = (at for at, each in enumerate(twins) if (row["advantages"] == each.advantage).all())
            yield twins.pop(next(same, 0)), row


def _lines_up(name: str, values: Any, ids: Any) -> bool:
    """Unsloth lays its logprobs out in wider rows, in which a token has another place."""
    is_per_row = name in _FILTERS and values.shape[1:] == (1,)
    return name.startswith("prompt") or is_per_row or values.shape[1:] in ((), ids.shape[1:])


def _has_unseen_filter(trainer: Any, row: Row) -> bool:
    """A loss that is not TRL's own, such as Liger's or Unsloth's, does not show its masks."""
    uses_ratio = getattr(trainer, "use_vllm", False) and getattr(trainer, "vllm_importance_sampling_correction", False)
    return "per_token_logps" not in row and bool(
        (uses_ratio and "importance_sampling_ratio" not in row)
        or getattr(trainer, "off_policy_mask_threshold", None) is not None
        or getattr(trainer, "top_entropy_quantile", 1) < 1
    )


def read_with_last_batch(trainer: Any, tensors: list[Any]) -> Any:
    """Copies them to the host, and in the same read what is held of the batch before."""
    if (batch := _batches.get(trainer)) is None:
        return to_host(tensors)
    batch.used, copies = to_host([batch.used, tensors])
    return copies


def record_batch(trainer: Any, *, is_over: bool, has_finished: bool = False) -> None:
    """`is_over` says that the batch will get no more updates, and `has_finished` that training ended as planned."""
    if (batch := _batches.get(trainer)) is None or not (is_over or batch.is_used_up):
        return
    _batches.put(trainer, None)
    rows = [
        {name: values[at] for name, values in tensors.items() if _lines_up(name, values, tensors["completion_ids"])}
        for tensors in to_host(batch.used)
        for at in range(len(tensors["completion_ids"]))
    ]
    # TRL trims the ids of a row that it has masked, so such a row could not be matched.
    left = {id(each): each for each in batch.completions}
    for each in batch.completions:
        if _is_masked_as_truncated(trainer, each):
            record_training(left.pop(id(each)).ref, fate=fates.MASKED, reason=fates.TRUNCATED)
    matched = list(_matched(rows, list(left.values()), _tokenizer(trainer).pad_token_id))
    _record_rows(trainer, batch.step, [each.ref for each, _ in matched], [row for _, row in matched])
    for each, _ in matched:
        del left[id(each)]
    are_all_known = len(matched) >= sum(row["completion_mask"].any() for row in rows)
    if has_finished and rows and are_all_known and not batch.is_used_up:
        for each in left.values():
            record_training(each.ref, fate=fates.DROPPED, reason=fates.TRAINING_ENDED)


def _record_rows(trainer: Any, step: int, refs: list[str], rows: list[Row]) -> None:
    def column(name: str) -> list[Any]:
        return [row.get(name) for row in rows]

    record_training_batch(
        refs,
        loss_mask=[row["completion_mask"] * row.get("tool_mask", 1) for row in rows],
        # TRL works out the first only when the weights will have changed by the time of the loss.
        logprobs=[row.get("old_per_token_logps", row.get("per_token_logps")) for row in rows],
        sampler_logprobs=column("sampling_per_token_logps"),
        entropy=column("entropies"),
        token_ids=column("completion_ids"),
        filters={reason: column(name) for name, reason in _FILTERS.items() if any(name in row for row in rows)},
        is_final=not any(_has_unseen_filter(trainer, row) for row in rows),
        step=step,
        tokenizer=_tokenizer(trainer),
    )


def train(trainer: Any, *args: Any, **kwargs: Any) -> Steps:
    try:
        yield
    except Exception:
        # The device may be what failed, and a rank that waits for it could hang where it would have ended.
        _batches.put(trainer, None)
        raise
    record_batch(trainer, is_over=True, has_finished=True)
