"""A trace for each trajectory: live from the gym generator's loop, and afterwards from any other generator's rows."""

import collections
import contextvars
import itertools
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from otel_rollout._base import fates, keys
from otel_rollout._base.guard import guarded
from otel_rollout._hooks.observers import Steps
from otel_rollout._hooks.user_classes import watch_method
from otel_rollout._record.recorded_rollouts import RecordedRollout
from otel_rollout._record.rollouts import OpenRollout, start_rollout
from otel_rollout._record.scope import leave
from otel_rollout._record.training import record_training
from otel_rollout._record.values import prompt_hash
from otel_rollout.integrations import Hook, after, around, before, record_config, record_training_batch
from otel_rollout.integrations._shared.calls import current_rollout, environment_step, model_call, start_tool_call
from otel_rollout.integrations._shared.late import ByObject, differs, settle
from otel_rollout.integrations._shared.rows import mean_advantages, numeric_parts, small_fields


class _Mark(NamedTuple):
    ref: str
    reward: float


@dataclass
class _Request:
    """One call of a generator."""

    batch: Any
    has_live_rollouts: bool = False
    # The batched generator returns only their means.
    env_metrics: Any = None
    # Dynamic sampling may ask for one prompt twice in a step.
    number: int = field(default_factory=itertools.count(1).__next__)


_request: contextvars.ContextVar[_Request | None] = contextvars.ContextVar("SkyRL request", default=None)
# By the list of response ids in a trajectory's last row, which SkyRL passes on as it is.
_marks: ByObject[_Mark] = ByObject()
# The marks of a training batch's rows, by its list of uids.
_rows: ByObject[list["_Row"]] = ByObject()
# By a generator's output, the places of its rows that still had tokens in the loss before the variance filter.
_unmasked: ByObject[set[int]] = ByObject()
# What dynamic sampling has collected for the batch that it is filling.
_collected: set[str] = set()


class _Row(NamedTuple):
    # Only a trajectory's last row has a mark.
    mark: _Mark | None
    ref: str | None
    # Why its loss mask would be empty.
    reason: str | None


def _total(reward: Any) -> float:
    return float(sum(reward) if isinstance(reward, list) else reward)


def _start(
    prompt: Any, env_class: Any, extras: Any, who: Any, phase: Any = None, start_ns: int | None = None
) -> OpenRollout:
    request, extras = _request.get(), extras or {}
    about = request.batch.get("batch_metadata") if request else None
    sample = prompt_hash(prompt) if who is None else who.instance_id
    identity = {
        keys.SAMPLE_INDEX: sample,
        keys.STEP: getattr(about, "global_step", None),
        keys.ROLLOUT_N: getattr(who, "repetition_id", None),
        keys.VALIDATE: getattr(about, "training_phase", phase) == "eval",
    }
    fields = small_fields({"env_class": env_class, **extras}, ["max_turns"]) | small_fields(extras.get("extra_info"))
    group_id = f"{identity[keys.STEP]}/{request.number}/{sample}" if request else None
    attributes = fields | {keys.BATCH_TIMED: None if start_ns is None else True}
    rollout = start_rollout("trajectory", identity, group_id, attributes=attributes, start_ns=start_ns)
    rollout.set_prompt(prompt)
    return rollout


def _generate_turn(self: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Steps:
    (prompt_ids,) = input_batch.get("prompt_token_ids") or [None] if current_rollout() else [None]
    return model_call(prompt_ids, lambda output: (output["response_ids"][0], output["stop_reasons"][0]))


def _agent_loop(self: Any, prompt: Any, env_class: Any, env_extras: Any, *args: Any, **options: Any) -> Steps:
    watch_method(type(self.inference_engine_client), "generate", _generate_turn)
    if request := _request.get():
        request.has_live_rollouts = True
    with (
        rollout := _start(prompt, env_class, env_extras, options.get("trajectory_id"), options.get("training_phase"))
    ):
        rollout.conversation.tokenizer = self.tokenizer
        output = yield
        with guarded:
            # In step-wise mode SkyRL scores a trajectory by its last row.
            last = output.step_outputs[-1] if hasattr(output, "step_outputs") else output
            rollout.set_reward(reward := _total(last.reward), numeric_parts(last.env_metrics))
            rollout.root.set({keys.HIT_LENGTH_LIMIT: last.stop_reason == "length" or None})
            _marks.put(last.response_ids, _Mark(rollout.ref, reward))


def _call_environment(self: Any, func: Any, *args: Any, **kwargs: Any) -> Steps:
    name = getattr(func, "__name__", None)
    if name == "step":
        yield from environment_step(dict)
    elif name == "init" and (rollout := current_rollout()):
        rollout.set_prompt((yield)[0])


def _execute_tool(self: Any, name: Any, *args: Any, **kwargs: Any) -> Steps:
    if current_rollout():
        with start_tool_call(name, ({"args": args} if args else {}) | kwargs) as span:
            span.set_output((yield))


def _last_rows(output: Any) -> Iterator[int]:
    return (row for row, is_last in enumerate(output.get("is_last_step") or [True] * len(output["rewards"])) if is_last)


def _record_rows(generator: Any, request: _Request, output: Any, began_ns: int) -> None:
    """For a generator with no loop of its own for each trajectory. The times are the batch's."""
    batch = request.batch
    given, ended_ns = batch.get("trajectory_ids"), time.time_ns()
    places = {(each.instance_id, each.repetition_id): at for at, each in enumerate(given or ())}
    missing: Any = collections.defaultdict(lambda: None)
    for number, row in enumerate(_last_rows(output)):
        named = (output.get("trajectory_ids") or missing)[row]
        at = places.get((named.instance_id, named.repetition_id), number) if named else number
        about = (
            (batch.get(name) or missing)[at] for name in ("prompts", "env_classes", "env_extras", "trajectory_ids")
        )
        prompt, env_class, extras, who = about
        rollout = RecordedRollout(_start(prompt, env_class, extras, who, start_ns=began_ns))
        prompt_ids, ids, mask = (output[name][row] for name in ("prompt_token_ids", "response_ids", "loss_masks"))
        mask = mask if any(mask) else [1] * len(ids)  # an overlong one is masked out whole
        turns = [run.span() for run in re.finditer(b"\x01+", bytes(map(bool, mask)))]
        is_cut = (output.get("stop_reasons") or missing)[row] == "length"
        for begin, end in turns:
            rollout.add_turn(
                [],
                {"token_ids": ids[begin:end]},
                input_tokens=len(prompt_ids) + begin,
                output_tokens=end - begin,
                hit_length_limit=is_cut and end == turns[-1][1],
                start_ns=began_ns if len(turns) == 1 else ended_ns,
                end_ns=ended_ns,
            )
        rollout.set_tokens(prompt_ids, ids, mask, getattr(generator, "tokenizer", None))
        reward = _total(output["rewards"][row])
        rollout.set_reward(reward, numeric_parts((output.get("env_metrics") or request.env_metrics or missing)[row]))
        rollout.end(end_ns=ended_ns)
        _marks.put(ids, _Mark(rollout.ref, reward))


def _generate(self: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Steps:
    if _request.get():  # one generator inside another
        return
    _marks.sweep()
    request, began_ns = _Request(input_batch), time.time_ns()
    token = _request.set(request)
    try:
        output = yield
        if not request.has_live_rollouts:
            _record_rows(self, request, output, began_ns)
    finally:
        leave(token)
    for row in _last_rows(output):  # the generator may have zeroed a reward
        ids, reward = output["response_ids"][row], _total(output["rewards"][row])
        if (mark := _marks.get(ids)) and differs(reward, mark.reward):
            settle(mark.ref, reward=reward)
            _marks.put(ids, mark._replace(reward=reward))


def _on_metrics(responses: Any, rewards: Any, env_metrics: Any = None, *args: Any, **kwargs: Any) -> None:
    if request := _request.get():
        request.env_metrics = env_metrics if len(responses) == len(request.batch["prompts"]) else None


def _after_trainer(result: None, trainer: Any, *args: Any, **kwargs: Any) -> None:
    watch_method(type(trainer.generator), "generate", _generate)
    record_config(trainer.cfg, model=trainer.cfg.trainer.policy.model.path)


def _refs_in(output: Any) -> set[str]:
    return {mark.ref for ids in (output or {}).get("response_ids", ()) if (mark := _marks.get(ids))}


def _drop(refs: set[str], reason: str) -> None:
    for ref in refs:
        record_training(ref, fate=fates.DROPPED, reason=reason)


def _sample_dynamically(self: Any, generator_output: Any, uids: Any) -> Steps:
    rewards = collections.defaultdict(set)
    for uid, reward in zip(uids, generator_output["rewards"], strict=True):
        rewards[uid].add(_total(reward))
    marks = zip(uids, map(_marks.get, generator_output["response_ids"]), strict=True)
    flat = {mark.ref for uid, mark in marks if mark and len(rewards[uid]) == 1}
    offered = _refs_in(generator_output) | _collected
    output, _, keeps_sampling = yield
    kept = _refs_in((self.dynamic_sampling_state or {}).get("collected_generator_output") if keeps_sampling else output)
    _collected.clear()
    _collected.update(kept if keeps_sampling else ())
    _drop((offered - kept) & flat, fates.EQUAL_REWARDS)
    # Under "replace", a batch with too few varied groups is thrown away whole.
    _drop(offered - kept - flat, fates.FILTERED if keeps_sampling else fates.SURPLUS)


def _after_group_filter(is_kept: bool, self: Any, group: Any) -> None:
    if not is_kept:
        _drop(_refs_in(group.generator_output), fates.EQUAL_REWARDS)


def _postprocess(self: Any, generator_output: Any, *args: Any, **kwargs: Any) -> Steps:
    unmasked = {row for row, mask in enumerate(generator_output["loss_masks"]) if any(mask)}
    if (yield)[0] is generator_output:
        _unmasked.put(generator_output, unmasked)


def _after_conversion(data: Any, self: Any, generator_output: Any, *args: Any, **kwargs: Any) -> None:
    marks = list(map(_marks.get, generator_output["response_ids"]))
    unmasked, stops = _unmasked.get(generator_output) or (), generator_output.get("stop_reasons")
    rows: list[_Row] = []
    seen: set[str | None] = set()
    for last in _last_rows(generator_output):
        ref = mark.ref if (mark := marks[last]) and mark.ref not in seen else None  # "replace" repeats groups
        seen.add(ref)
        is_cut = bool(stops) and stops[last] == "length"
        reason = fates.EQUAL_REWARDS if last in unmasked else fates.TRUNCATED if is_cut else None
        rows += [_Row(marks[row], ref, reason) for row in range(len(rows), last + 1)]
    _rows.put(data.metadata["uids"], rows)
    _unmasked.sweep()


def _workers_mask_rows(trainer: Any) -> bool:
    correction = getattr(trainer.cfg.trainer.algorithm, "off_policy_correction", None)
    names = [f"{kind}_is_threshold_{end}" for kind in ("outlier_token", "token_mask") for end in ("low", "high")]
    return any(getattr(correction, name, None) is not None for name in ("sequence_mask_metric", *names))


def _mask_of_workers(trainer: Any, data: Any) -> list[Any] | None:
    """The GPU workers make it from tensors that the driver holds too, so SkyRL's own function gives it here."""
    algorithm = trainer.cfg.trainer.algorithm
    tensors = [data.get(name) for name in ("action_log_probs", "rollout_logprobs", "loss_mask")]
    if algorithm.policy_loss_type not in _CORRECTED_LOSSES or any(each is None for each in tensors):
        return None
    correct = sys.modules[_CORRECTION].compute_off_policy_correction
    chunks = zip(*(each.split(_ROWS_AT_ONCE) for each in tensors), strict=True)
    return [row for chunk in chunks for row in correct(*chunk, algorithm.off_policy_correction)[2] != 0]


def _after_advantages(data: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    rows = _rows.get(data.metadata["uids"]) or []
    # Padding comes last, and has no marks. The fully async trainer uses a rollout some steps after it asked for it.
    for row, advantage in zip(rows, mean_advantages(data["advantages"], data["response_mask"]), strict=False):
        settle(row.mark and row.mark.ref, step=self.global_step, advantage=advantage)
    rows += [_Row(None, None, None)] * (len(data["loss_mask"]) - len(rows))
    is_masked_later, left = _workers_mask_rows(self), None
    if is_masked_later:
        with guarded:
            left = _mask_of_workers(self, data)
    record_training_batch(
        [row.ref for row in rows],
        loss_mask=data["loss_mask"],
        logprobs=data.get("action_log_probs"),
        sampler_logprobs=data.get("rollout_logprobs"),
        token_ids=data["sequences"][:, -data["loss_mask"].shape[1] :],
        reasons=[row.reason for row in rows],
        filters={fates.OFF_POLICY: left},
        is_final=left is not None or not is_masked_later,
        step=self.global_step,
        tokenizer=self.tokenizer,
    )


_GENERATOR, _TRAINER = "skyrl.train.generators.skyrl_gym_generator", "skyrl.train.trainer"
_CORRECTION = "skyrl.backends.skyrl_train.utils.off_policy_correction_utils"
# A loss of the user's own need not apply the correction.
_CORRECTED_LOSSES = ("regular", "dual_clip", "sapo", "gspo", "cispo", "rollout_is", "reinforce", "dppo")
_ROWS_AT_ONCE = 64
_DROPS = "why rollouts are not trained on"
HOOKS = [
    Hook(_GENERATOR, "SkyRLGymGenerator.generate", around(_generate), "rollouts", "self input_batch", "coroutine"),
    Hook(
        _GENERATOR,
        "SkyRLGymGenerator.agent_loop",
        around(_agent_loop),
        "rollouts while they run",
        "self prompt env_class env_extras * trajectory_id",
        "coroutine",
    ),
    Hook(
        _GENERATOR,
        "SkyRLGymGenerator._run_in_executor_if_available",
        around(_call_environment),
        "environment steps",
        "self func",
        "coroutine",
    ),
    Hook(
        "skyrl.train.generators.utils",
        "get_rollout_metrics",
        before(_on_metrics),
        "reward parts",
        "responses rewards env_metrics",
    ),
    Hook("skyrl_gym.tools.core", "ToolGroup.execute_tool", around(_execute_tool), "tool calls", "self name"),
    Hook(
        _TRAINER, "RayPPOTrainer.__init__", after(_after_trainer), "your own generator's rollouts", "self * generator"
    ),
    Hook(
        _TRAINER,
        "RayPPOTrainer.convert_to_training_input",
        after(_after_conversion),
        "advantages",
        "self generator_output",
    ),
    Hook(_TRAINER, "RayPPOTrainer.compute_advantages_and_returns", after(_after_advantages), "advantages", "self data"),
    Hook(
        _TRAINER,
        "RayPPOTrainer.handle_dynamic_sampling",
        around(_sample_dynamically),
        _DROPS,
        "self generator_output uids",
    ),
    Hook(_TRAINER, "RayPPOTrainer.postprocess_generator_output", around(_postprocess), _DROPS, "self generator_output"),
    Hook(
        "skyrl.train.fully_async_trainer",
        "FullyAsyncRayPPOTrainer._should_keep_group",
        after(_after_group_filter),
        None,
        "self group",
    ),
]
