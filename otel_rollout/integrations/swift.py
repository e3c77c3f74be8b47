"""ms-swift's GRPO trainer: a rollout for each completion, and what became of it.

The trainer is built on TRL's, whose integration gives it steps, metrics and the config. Tensors are held until a
batch has its advantages, and are then read from the device together with what the loss made of the batch before.
"""

import itertools
import json
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from otel_rollout import phase, record_training
from otel_rollout.integrations import (
    Hook,
    LossValues,
    RecordedRollout,
    Steps,
    TrainerIntegration,
    after,
    around,
    before,
    fates,
    prompt_hash,
    record_rollout,
    record_training_batch,
    scored_parts,
    settle,
    small_fields,
    to_host,
)

# An attribute of a sample, which so goes along when dynamic sampling moves it to another rank.
_REF = "_otel_rollout_ref"
_round_numbers = itertools.count(1)
# The loss's own masks, by the name of their variable.
_FILTERS = {
    "rollout_is_weights": fates.RATIO_OUT_OF_BOUNDS,
    "off_policy_seq_mask": fates.OFF_POLICY,
    "entropy_mask": fates.LOW_ENTROPY,
}
_loss = LossValues("_compute_loss_and_metrics")
Tensors = dict[str, Any]


class _Round(NamedTuple):
    """One round of generation on this rank. Dynamic sampling makes several."""

    samples: list[Any]
    scored_ns: int
    # "scores" and "totals", and the "spread" of every rank's groups if dynamic sampling looked at them.
    tensors: Tensors


@dataclass
class _Batch:
    # By request id, those that have yet to get their reward.
    open: dict[str, RecordedRollout] = field(default_factory=dict)
    local_scores: Any = None
    rounds: list[_Round] = field(default_factory=list)
    # Whether dynamic sampling found too few groups that vary. None without dynamic sampling.
    gave_up: bool | None = None
    micro_batches: list[list[Any]] = field(default_factory=list)


class _Update(NamedTuple):
    """A batch that is in training."""

    refs: list[str]
    step: int
    # For each micro-batch: ms-swift's own object, its tensors on the host, and those that the loss worked out.
    given: list[Any]
    tensors: list[Tensors]
    from_loss: list[Tensors]


class _State:
    batch: _Batch | None = None
    update: _Update | None = None


def _ref_of(sample: Any) -> str:
    return getattr(sample, _REF, "")


def _timing(trainer: Any, name: str) -> Generator[None, Any, Any]:
    if not (trainer.accelerator.is_main_process and trainer.model.training):
        return (yield)
    with phase(name):
        return (yield)


def _generate_and_score(self: Any, inputs: Any) -> Steps:
    if not hasattr(self, "reward_weights"):  # GKD generates through the same methods
        return
    batch = _State.batch = _Batch()
    try:
        yield
        if batch.open:  # the hook on the advantages did not fit
            _record_rewards(self, batch)
    finally:
        _State.batch = None
        for rollout in batch.open.values():
            rollout.end()


def _record(trainer: Any, sample: Any, times: tuple[int, int], **identity: Any) -> RecordedRollout:
    ids, messages = sample.response_token_ids, sample.messages
    turns = ids if ids and isinstance(ids[0], list) else [ids]
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"][-len(turns) :]
    prompt = messages[: replies[0]] if replies else messages
    rollout = record_rollout(
        "completion",
        sample_index=prompt_hash(prompt),
        validate=not trainer.model.training,
        attributes=small_fields(sample.extra),
        prompt=prompt,
        start_ns=times[0],
        batch_timed=True,
        **identity,
    )
    rollout.set_tools(json.loads(sample.tools) if isinstance(sample.tools, str) else sample.tools)
    for at, turn in zip(replies, turns, strict=False):
        rollout.add_turn(
            messages[:at],
            messages[at],
            output_tokens=len(turn) or None,
            hit_length_limit=sample.is_truncated and at == replies[-1],
            start_ns=times[0] if len(replies) == 1 else times[1],
            end_ns=times[1],
        )
    rollout.set_output({"messages": messages})
    return rollout


def _generate(self: Any, samples: Any) -> Steps:
    if (batch := _State.batch) is None:
        return
    began_ns = time.time_ns()
    made = yield from _timing(self, "generate")
    times, round_number = (began_ns, time.time_ns()), next(_round_numbers)
    step = self.state.global_step + self.model.training
    size = self.num_generations if self.model.training else self.num_generations_eval
    # A scheduler may make several samples of one request. The last has its whole conversation.
    requests = {sample.request_id: sample for sample in made}
    for at, (request_id, sample) in enumerate(requests.items(), self.accelerator.process_index * len(requests)):
        group, number = (sample.prompt_id, None) if self.dynamic_num_samples else divmod(at, size)
        group_id = f"{step}/{round_number}/{group}"
        batch.open[request_id] = _record(self, sample, times, step=step, rollout_n=number, group_id=group_id)
    for sample in made:
        setattr(sample, _REF, batch.open[sample.request_id].ref)


def _after_local_scores(scores: Any, *args: Any, **kwargs: Any) -> None:
    if _State.batch:
        _State.batch.local_scores = scores


def _score(self: Any, samples: Any) -> Steps:
    if (batch := _State.batch) is None:
        return
    yield from _timing(self, "rewards")
    totals = (batch.local_scores * self.reward_weights).nansum(1)
    batch.rounds.append(_Round(samples, time.time_ns(), {"scores": batch.local_scores, "totals": totals}))


def _record_rewards(trainer: Any, batch: _Batch) -> None:
    for samples, scored_ns, tensors in batch.rounds:
        for sample, values, total in zip(samples, tensors["scores"].tolist(), tensors["totals"].tolist(), strict=True):
            if rollout := batch.open.pop(sample.request_id, None):
                parts = scored_parts(trainer.reward_func_names, values)
                rollout.set_reward(total if parts else None, parts)
                rollout.end(end_ns=scored_ns)


def _after_spread(spread: Any, self: Any, samples: Any, *args: Any, **kwargs: Any) -> None:
    if _State.batch and _State.batch.rounds[-1].samples is samples:
        _State.batch.rounds[-1].tensors["spread"] = spread


def _after_dynamic_sampling(result: Any, self: Any, samples: Any, *args: Any, **kwargs: Any) -> None:
    if _State.batch:
        _State.batch.gave_up = result[0] is samples


def _record_drops(trainer: Any, batch: _Batch) -> None:
    """ms-swift keeps the first rows whose groups vary. If it finds too few, it trains on the first round as it was."""
    kept, rank = 0, trainer.accelerator.process_index
    for number, (own, _, tensors) in enumerate(batch.rounds):
        if "spread" not in tensors:  # the last round is generated even when there is no try left to look at it
            for sample in own if number else ():
                record_training(_ref_of(sample), fate=fates.DROPPED, reason=fates.FILTERED)
            continue
        for at, varies in enumerate((tensors["spread"] > 0).tolist(), -rank * len(own)):
            kept += varies
            is_used = not number if batch.gave_up else varies and kept <= trainer.args.generation_batch_size
            if 0 <= at < len(own) and not is_used:
                reason = (fates.FILTERED if batch.gave_up else fates.SURPLUS) if varies else fates.EQUAL_REWARDS
                record_training(_ref_of(own[at]), fate=fates.DROPPED, reason=reason)


def _after_split(micro_batches: Any, *args: Any, **kwargs: Any) -> None:
    if _State.batch:
        _State.batch.micro_batches = micro_batches


def _masks_in_its_loss(trainer: Any) -> bool:
    return (
        "mask" in (trainer.rollout_importance_sampling_mode or "")
        or getattr(trainer, "off_policy_sequence_mask_delta", None) is not None
        or trainer.top_entropy_quantile < 1
    )


def _after_advantages(result: None, self: Any, samples: Any, encoded: Any) -> None:
    if (batch := _State.batch) is None:
        return
    names = ("completion_mask", "truncated_mask", "old_per_token_logps", "rollout_per_token_logps")
    tensors = [{name: getattr(each["grpo_batch"], name) for name in names} for each in encoded]
    for each, given in zip(tensors, encoded, strict=True):
        width = each["completion_mask"].shape[1]
        each["ids"] = None if self.template.padding_free else given["model_inputs"]["input_ids"][:, -width:]
    last = _State.update
    in_rounds = [each.tensors for each in batch.rounds]
    held = [tensors, [sample.advantages for sample in samples], in_rounds, last.from_loss if last else []]
    tensors, advantages, in_rounds, from_loss = to_host(held)
    batch.rounds = [each._replace(tensors=read) for each, read in zip(batch.rounds, in_rounds, strict=True)]
    _record_rewards(self, batch)
    if batch.gave_up is not None:
        _record_drops(self, batch)
    for ref, advantage in dict(zip(map(_ref_of, samples), advantages, strict=True)).items():
        settle(ref, advantage=advantage)
    if last:
        last.from_loss[:] = from_loss
    if self.model.training:
        _record_update(self)
        refs = [_ref_of(sample) for micro_batch in batch.micro_batches for sample in micro_batch]
        given = [each["grpo_batch"] for each in encoded]
        _State.update = _Update(refs, self.state.global_step + 1, given, tensors, [{} for _ in given])
        if not (_masks_in_its_loss(self) or self.compute_entropy):
            _record_update(self)


def _compute_loss(self: Any, model: Any, model_inputs: Any, grpo_batch: Any) -> Steps:
    try:
        yield
    finally:
        values = _loss.take(("per_token_logps", "entropies", *_FILTERS))
    if update := _State.update:
        for given, from_loss in zip(update.given, update.from_loss, strict=True):
            if given is grpo_batch and not from_loss:
                from_loss |= values


def _record_update(trainer: Any) -> None:
    update, _State.update = _State.update, None
    if update is None:
        return
    tensors = [own | from_loss for own, from_loss in zip(update.tensors, to_host(update.from_loss), strict=True)]

    def rows(name: str) -> list[Any]:
        return [
            None if each.get(name) is None else each[name][at]
            for each in tensors
            for at in range(len(each["truncated_mask"]))
        ]

    uncut = [not (trainer.overlong_filter and cut) for cut in rows("truncated_mask")]
    record_training_batch(
        update.refs,
        loss_mask=rows("completion_mask"),
        logprobs=rows("old_per_token_logps"),
        sampler_logprobs=rows("rollout_per_token_logps"),
        entropy=rows("entropies"),
        token_ids=rows("ids"),
        filters={fates.TRUNCATED: uncut} | {reason: rows(name) for name, reason in _FILTERS.items()},
        # Liger's loss does not show its masks, and a loss that works in chunks gets copies of the micro-batch.
        is_final=not _masks_in_its_loss(trainer) or all("per_token_logps" in each for each in tensors),
        step=update.step,
        tokenizer=trainer.template.tokenizer,
    )


def _train(self: Any, *args: Any, **kwargs: Any) -> Steps:
    try:
        yield
        _record_update(self)
    finally:  # after a failure, a rank that waits for the device could hang where it would have ended
        _State.update = None


def _timed(name: str) -> Any:
    return around(lambda self, *args, **kwargs: _timing(self, name))


def _hook(module: str, target: str, wrap: Any, traces: str, parameters: str) -> Hook:
    # OpenStack has a package of the same name.
    return Hook(module, target, wrap, traces, parameters, only_with=_GRPO)


_GRPO, _MIXIN = "swift.rlhf_trainers.grpo_trainer", "swift.rlhf_trainers.rollout_mixin"
_FATES, _MASKS = "what became of each rollout", "entropy, and what the loss masks"
INTEGRATION = TrainerIntegration(
    "swift",
    ("4.6.0", "4.6.0"),
    [
        _hook(
            _MIXIN,
            "RolloutTrainerMixin._generate_and_score_completions",
            around(_generate_and_score),
            "rollouts",
            "self inputs",
        ),
        _hook(_MIXIN, "RolloutTrainerMixin._generate_completions", around(_generate), "rollouts", "self samples"),
        _hook(_MIXIN, "RolloutTrainerMixin.split_by_mini_batches", after(_after_split), _FATES, "self samples"),
        _hook("swift.rl_core.grpo_algorithm", "score_completions", after(_after_local_scores), "rewards", "samples"),
        _hook(_GRPO, "GRPOTrainer._compute_rewards_per_func", around(_score), "rewards", "self samples"),
        _hook(_GRPO, "GRPOTrainer.compute_std", after(_after_spread), _FATES, "self samples"),
        _hook(_GRPO, "GRPOTrainer._dynamic_sampling", after(_after_dynamic_sampling), _FATES, "self samples"),
        _hook(
            _GRPO,
            "GRPOTrainer._postprocess_batch",
            after(_after_advantages),
            _FATES,
            "self samples batch_encoded_inputs",
        ),
        _hook(
            _GRPO,
            "GRPOTrainer._compute_loss_and_metrics",
            around(_compute_loss),
            _MASKS,
            "self model model_inputs grpo_batch",
        ),
        _hook(
            _GRPO,
            "GRPOTrainer._get_per_token_logps_and_entropies",
            before(lambda *args, **kwargs: _loss.note_frame()),
            _MASKS,
            "self",
        ),
        _hook("swift.trainers.mixin", "SwiftMixin.train", around(_train), _MASKS, "self"),
        _hook(_GRPO, "GRPOTrainer._prepare_batch_inputs", _timed("logprobs"), "phases", "self"),
        _hook(_GRPO, "GRPOTrainer.compute_loss", _timed("compute_loss"), "phases", "self"),
    ],
)
