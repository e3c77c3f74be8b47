"""A trace for each run of an agent loop, with its identity, transcript and reward."""

import collections
import contextvars
import hashlib
import inspect
import json
import os
from typing import Any

from otel_rollout._base import keys
from otel_rollout._base.guard import guarded
from otel_rollout._hooks.observers import Steps
from otel_rollout._runtime.scope import leave, scope_in
from otel_rollout._tracing.rollouts import OpenRollout, rollout_in, start_rollout
from otel_rollout._tracing.spans import NOTHING, OpenSpan, start_span
from otel_rollout._tracing.values import as_number, prompt_hash
from otel_rollout.integrations import Hook, after, around, before
from otel_rollout.integrations.verl import handover, steps

_MODULE = "verl.experimental.agent_loop.agent_loop"
# The running rollout's position in its worker's chunk, on v0.
_position: contextvars.ContextVar[int | None] = contextvars.ContextVar("verl row", default=None)


def _sample_index(trajectory: dict[str, Any], row: dict[str, Any]) -> Any:
    index, extra_info = row.get("index"), row.get("extra_info")
    if hasattr(extra_info, "get") and extra_info.get("index") is not None:  # type: ignore[union-attr]
        return extra_info["index"]  # type: ignore[index]
    # Without extra_info.index, verl's dataset gives every prompt 0, and its worker a position in the chunk.
    if index is not None and (extra_info is None or index != 0):
        return index
    prompt = row.get("raw_prompt")
    return trajectory["sample_index"] if prompt is None else prompt_hash(prompt)


def _start(trajectory: dict[str, Any], row: dict[str, Any], number: Any) -> OpenRollout:
    identity = {
        keys.SAMPLE_INDEX: _sample_index(trajectory, row),
        keys.STEP: trajectory["step"],
        keys.ROLLOUT_N: row.get("session_id", trajectory["rollout_n"] if number is None else number),
        keys.VALIDATE: trajectory["validate"],
    }
    messages = None if row.get("raw_prompt") is None else list(row["raw_prompt"])
    # verl's `trace` flag is not asked: v1 always passes False, and the sample limit is applied by start_rollout.
    rollout = start_rollout(
        "agent_loop", identity, row.get("uid"), input={"messages": messages} if messages else NOTHING
    )
    if rollout.root.recorder and rollout.root.recorder.captures and messages:
        # The root's input has the same images, and so has them stored.
        recorded = rollout.root.recorder.encoder.encode_for_journal(messages, masks=False)
        rollout.conversation.prompt_messages = json.loads(recorded.whole())
    return rollout


def _run_agent_loop(self: Any, sampling_params: Any, trajectory: Any, *args: Any, **row: Any) -> Steps:
    number = None
    if chunk := handover.current_chunk.get():
        position = next((i for i, each in enumerate(chunk.trajectories) if each is trajectory), None)
        _position.set(position)  # each rollout is a task, with a context of its own
        number = None if position is None else chunk.numbers[position]
    rollout = _start(trajectory, row, number)
    rollout.conversation.tokenizer = getattr(self, "tokenizer", None)
    with rollout:
        yield


def numeric_parts(extra_info: Any) -> dict[str, float]:
    """verl's reward functions also return text, such as the parsed answer. Only numbers are parts."""
    items = extra_info.items() if hasattr(extra_info, "items") else ()
    numbers = {name: None if isinstance(value, str) else as_number(value) for name, value in items}
    return {name: number for name, number in numbers.items() if number is not None and name != "score"}


def _record_output(rollout: OpenRollout, worker: Any, output: Any) -> None:
    root, extra = rollout.root, output.extra_fields
    at_limit = len(output.response_ids) >= worker.rollout_config.response_length
    root.set({keys.HIT_LENGTH_LIMIT: at_limit or None})
    for key, name in ((keys.POLICY_VERSION_MIN, "min_global_steps"), (keys.POLICY_VERSION_MAX, "max_global_steps")):
        root.set({key: extra[name] if isinstance(extra.get(name), int) else None})
    rollout.set_tokens(output.prompt_ids, output.response_ids, output.response_mask)


def _leave_mark(mark: handover.Mark, row: dict[str, Any], outputs: int) -> None:
    chunk, position = handover.current_chunk.get(), _position.get()
    if chunk and position is not None:
        chunk.marks[position] = (*mark,)
    elif "uid" in row and "session_id" in row:
        handover.mark_queued(f"{row['uid']}_{row['session_id']}_{outputs - 1}", mark)


def _compute_score(self: Any, outputs: Any, kwargs: Any, *args: Any, **options: Any) -> Steps:
    if (rollout := rollout_in(scope_in())) is None:
        return
    row, span = kwargs or {}, OpenSpan()
    with guarded:
        if rollout.root.recorder:
            _record_output(rollout, self, outputs[-1])
    if outputs[-1].reward_score is None and self.reward_loop_worker_handles is not None:
        shown = {name: row[name] for name in ("data_source", "reward_model") if name in row}
        span = start_span("compute_score", "reward", input=shown)
    with span:
        yield
        with guarded:
            reward, extra_info = outputs[-1].reward_score, outputs[-1].extra_fields.get("reward_extra_info")
            span.set_output({"reward_score": reward, "reward_extra_info": extra_info})
            rollout.set_reward(reward, numeric_parts(extra_info))
            if rollout.ref:
                _leave_mark(handover.Mark(rollout.ref, as_number(reward)), row, len(outputs))


def _groups(batch: Any) -> list[str]:
    columns = batch.non_tensor_batch
    groups = columns.get("uid")
    if groups is None:
        rows = ({name: column[i] for name, column in columns.items()} for i in range(len(batch)))
        groups = [_sample_index({"sample_index": None}, row) for row in rows]
    return list(map(str, groups))


def _chunk_name(batch: Any, groups: list[str]) -> str:
    """The same in the manager and in the worker that gets these rows."""
    described = [str(batch.meta_info.get("global_steps")), bool(batch.meta_info.get("validate")), groups]
    return hashlib.blake2b(json.dumps(described).encode(), digest_size=16).hexdigest()


def _plan(workers: list[Any], prompts: Any) -> handover.Dispatch:
    import numpy

    groups, numbers = _groups(prompts), []
    seen: collections.Counter[str] = collections.Counter()
    for group in groups:
        numbers.append(0 if group == "None" else seen[group])
        seen[group] += 1
    parts = numpy.array_split(numpy.arange(len(groups)), len(workers))
    chunks = [(_chunk_name(prompts, [groups[i] for i in part]), [numbers[i] for i in part]) for part in parts]
    return handover.Dispatch(workers, os.urandom(8).hex(), chunks)


def _generate_chunk(self: Any, batch: Any, *args: Any, **kwargs: Any) -> Steps:
    token = handover.current_chunk.set(handover.claim_chunk(_chunk_name(batch, _groups(batch))))
    try:
        yield
    finally:
        leave(token)


def _after_trajectory_info(trajectories: Any, *args: Any, **kwargs: Any) -> None:
    if (chunk := handover.current_chunk.get()) and len(trajectories) == len(chunk.numbers):
        chunk.trajectories = trajectories


def _generate_sequences(original: Any) -> Any:
    """v0's workers number rollouts within their own chunk, so a group that is split over two repeats numbers."""

    async def generate(self: Any, prompts: Any, *args: Any, **kwargs: Any) -> Any:
        dispatch = None
        with guarded:
            steps.learn_step(prompts.meta_info.get("global_steps"))
            dispatch = _plan(list(self.agent_loop_workers), prompts)
        if dispatch is None:
            return await original(self, prompts, *args, **kwargs)
        try:
            with guarded:
                await dispatch.announce()
            output = await original(self, prompts, *args, **kwargs)
        except BaseException:
            dispatch.withdraw()
            raise
        with guarded:
            await dispatch.collect(output)
        return output

    # verl's auto_await looks at its caller's frame to choose between waiting and returning a coroutine.
    # It must therefore be outermost; a version built otherwise is left alone.
    auto_await = inspect.unwrap(original).__globals__.get("auto_await")
    if auto_await is None or original.__code__ is not auto_await(generate).__code__:
        return None
    return auto_await(generate)


def _on_queue_manager(manager: Any, *args: Any, **kwargs: Any) -> None:
    handover.queue_managers.add(manager)


_V0_ROWS = "unique rollout_n, advantages and late rewards on v0"
HOOKS = [
    Hook(
        _MODULE,
        "AgentLoopWorker._run_agent_loop",
        around(_run_agent_loop),
        "rollouts' full identity",
        "self sampling_params trajectory",
        "coroutine",
    ),
    Hook(
        _MODULE,
        "AgentLoopWorker._compute_score",
        around(_compute_score),
        "rewards and transcripts",
        "self outputs kwargs",
        "coroutine",
    ),
    Hook(_MODULE, "AgentLoopWorker.generate_sequences", around(_generate_chunk), _V0_ROWS, "self batch", "coroutine"),
    Hook(_MODULE, "get_trajectory_info", after(_after_trajectory_info), _V0_ROWS, "step index", "coroutine"),
    Hook(_MODULE, "AgentLoopManager.generate_sequences", _generate_sequences, _V0_ROWS, "self prompts"),
    Hook(
        "verl.trainer.ppo.v1.agent_loop_tq",
        "AgentLoopManagerTQ.generate_sequences",
        before(_on_queue_manager),
        "advantages and late rewards on v1",
        "self",
    ),
]
