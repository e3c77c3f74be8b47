"""In the trainer's actor: steps, phases and metrics, and each rollout's step, final reward and advantage."""

import contextvars
import sys
import types
from collections.abc import Generator
from typing import Any

from otel_rollout._base import fates, keys
from otel_rollout._hooks.observers import Steps
from otel_rollout._record.scope import inside, leave, scope_in
from otel_rollout._record.spans import start_span
from otel_rollout._record.training import record_training
from otel_rollout.integrations import Hook, after, around, before, guarded, record_config, record_training_batch
from otel_rollout.integrations._shared.late import differs, settle
from otel_rollout.integrations._shared.rows import mean_advantages
from otel_rollout.integrations._shared.steps import StepTraces, caller_with, callers_number, stamping, suggest_names
from otel_rollout.integrations.openrlhf.rollouts import REF_KEY

_steps = StepTraces()
# The refs of the rollouts that have come back in the running call of the generator.
_made: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("OpenRLHF rollouts", default=None)


def _phase(name: str) -> Generator[None, Any, Any]:
    try:
        with _steps.phase(name):
            return (yield)
    except BaseException as error:
        _steps.end(error)
        raise
    finally:
        _steps.note_activity()


def _generate_samples(self: Any, **options: Any) -> Steps:
    done = callers_number("global_step")
    if done is None or caller_with("rollout_slots"):  # the asynchronous generator cannot know which step will use them
        with inside(stamping({})):
            yield
        return
    # OpenRLHF logs a step under the number that follows `global_step`.
    if not (_steps.span.recorder and _steps.number == done + 1):
        _steps.begin(done + 1)
    yield from _phase("generation")


def _generate_eval_samples(self: Any, **options: Any) -> Steps:
    step = {keys.STEP: callers_number("global_step")}
    with (
        start_span("eval", "phase", inherited=step, context=_steps.span.context),
        inside(stamping({keys.VALIDATE: True})),
    ):
        yield


def _to_experience(self: Any, response: Any, **options: Any) -> Steps:
    # An attribute, so that it also goes through the asynchronous trainer's queue.
    if mark := response.pop(REF_KEY, None):
        setattr((yield), REF_KEY, mark)
        if (made := _made.get()) is not None:
            made.add(mark[0])


def _generate_and_filter(self: Any, *args: Any, **options: Any) -> Steps:
    token = _made.set(made := set[str]())
    try:
        accepted = (yield)[0]
    finally:
        leave(token)
    for ref in made - {getattr(each, REF_KEY, [None])[0] for each in accepted}:
        record_training(ref, fate=fates.DROPPED, reason=fates.REWARD_OUT_OF_RANGE)


def _train_step(self: Any, rollout_samples: Any, global_step: int) -> Steps:
    if not (_steps.span.recorder and _steps.number == global_step + 1):
        _steps.begin(global_step + 1)
    with inside(_steps.span.context):
        yield


def _make_experience(self: Any, rollout_samples: Any) -> Steps:
    marks = [vars(sample).pop(REF_KEY, None) for sample in rollout_samples]
    experiences = yield from _phase("make_experience")
    step = scope_in().attributes.get(keys.STEP)
    for batch in experiences:
        advantages = mean_advantages(batch.advantages, batch.action_mask)
        # The rewards now include the reward model's and the length penalties.
        for row, reward, advantage in zip(batch.index, batch.rewards.tolist(), advantages, strict=True):
            ref, recorded = marks[row] or (None, None)
            settle(ref, step=step, reward=reward if differs(reward, recorded) else None, advantage=advantage)
    _record_training(self, experiences, [mark and mark[0] for mark in marks], step)


def _mask_of_workers(args: Any, experiences: Any) -> list[Any]:
    """The tokens that OpenRLHF's loss keeps on the GPU workers, which it decides from tensors that are here too.

    The loss does not return its mask, so it is asked which tokens' advantages it depends on. No model is involved.
    """
    import torch

    settings = {name: value for name, value in vars(args.algo.advantage).items() if name.startswith("is_correction_")}
    loss = sys.modules["openrlhf.models.loss"].PolicyLoss(policy_loss_type=args.actor.policy_loss_type, **settings)
    kept: list[Any] = []
    for batch in experiences:
        with torch.enable_grad():
            logprobs = batch.action_log_probs.detach()
            ones = torch.ones_like(logprobs, requires_grad=True)
            total = loss.forward(logprobs, logprobs, ones, batch.action_mask, batch.rollout_log_probs)[0]
            kept.extend(torch.autograd.grad(total, ones)[0] != 0)
    return kept


def _record_training(maker: Any, experiences: Any, refs: list[str | None], step: Any) -> None:
    def rows(name: str) -> list[Any] | None:
        tensors = [getattr(batch, name) for batch in experiences]
        return None if any(each is None for each in tensors) else [row for each in tensors for row in each]

    correction = maker.args.algo.advantage
    is_masked_later = (
        correction.is_correction_level != "off" and getattr(correction, "is_correction_mode", "") != "clip"
    )
    kept = None
    if is_masked_later:
        with guarded:
            kept = _mask_of_workers(maker.args, experiences)
    record_training_batch(
        [refs[row] for batch in experiences for row in batch.index],
        loss_mask=rows("action_mask"),
        logprobs=rows("action_log_probs"),
        sampler_logprobs=rows("rollout_log_probs"),
        token_ids=[row[1:] for row in rows("sequences") or ()],
        filters={fates.OFF_POLICY: kept},
        is_final=kept is not None or not is_masked_later,
        step=step,
        tokenizer=maker.tokenizer,
    )


def _on_logs(self: Any, global_step: int, logs_dict: Any = None, *args: Any, **kwargs: Any) -> None:
    _steps.end()
    _steps.log(logs_dict or {}, global_step)


def _after_eval_metrics(metrics: Any, *args: Any, **kwargs: Any) -> None:
    _steps.log(metrics, callers_number("global_step"))


def _use_hooked_methods(trainer: Any) -> None:
    """Ray copied the base class's methods into the actor's class before they could be hooked."""
    base = sys.modules[_TRAINER].BasePPOTrainer
    for name in ("train_step", "ppo_train", "broadcast_to_vllm", "save_logs_and_checkpoints"):
        if getattr(getattr(trainer, name, None), "__qualname__", "") == f"BasePPOTrainer.{name}":
            setattr(trainer, name, types.MethodType(getattr(base, name), trainer))


def _on_trainer(self: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
    _use_hooked_methods(self)
    wandb = getattr(strategy.args.logger, "wandb", None)
    if getattr(wandb, "key", None):  # otherwise these are only defaults
        suggest_names(getattr(wandb, "project", None), getattr(wandb, "run_name", None))


def _after_trainer(result: None, self: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
    record_config(strategy.args, model=getattr(getattr(strategy.args, "actor", None), "model_name_or_path", None))


def _timed(name: str) -> Any:
    return around(lambda *args, **kwargs: _phase(name))


_SAMPLES, _TRAINER = "openrlhf.trainer.ppo_utils.samples_generator", "openrlhf.trainer.ppo_trainer"
_LATE = "advantages and late rewards"
HOOKS = [
    Hook(_SAMPLES, "SamplesGenerator.generate_samples", around(_generate_samples), "steps", "self"),
    Hook(_SAMPLES, "SamplesGenerator.generate_eval_samples", around(_generate_eval_samples), "evaluation", "self"),
    Hook(
        _SAMPLES, "SamplesGenerator._process_response_into_experience", around(_to_experience), _LATE, "self response"
    ),
    Hook(
        "openrlhf.trainer.ppo_utils.experience_maker",
        "RemoteExperienceMaker.make_experience_batch",
        around(_make_experience),
        _LATE,
        "self rollout_samples",
    ),
    Hook(_TRAINER, "BasePPOTrainer.__init__", before(_on_trainer), "phases and metrics", "self strategy"),
    Hook(_TRAINER, "BasePPOTrainer.__init__", after(_after_trainer), "the config", "self strategy"),
    Hook(_SAMPLES, "SamplesGenerator._generate_vllm", around(_generate_and_filter), "dropped groups", "self"),
    Hook(_TRAINER, "BasePPOTrainer.train_step", around(_train_step), "steps", "self rollout_samples global_step"),
    Hook(_TRAINER, "BasePPOTrainer.ppo_train", _timed("ppo_train"), "phases"),
    Hook(_TRAINER, "BasePPOTrainer.broadcast_to_vllm", _timed("broadcast"), "phases"),
    Hook(
        _TRAINER, "BasePPOTrainer.save_logs_and_checkpoints", before(_on_logs), "metrics", "self global_step logs_dict"
    ),
    Hook(_TRAINER, "compute_eval_metrics", after(_after_eval_metrics), "metrics"),
]
