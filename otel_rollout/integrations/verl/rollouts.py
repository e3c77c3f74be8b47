"""A trace for each run of an agent loop, with its identity, transcript and reward."""

import collections
import inspect
import json
from typing import Any

from otel_rollout import _keys as keys
from otel_rollout._guard import guarded
from otel_rollout._tracing.rollouts import Rollout, set_reward, start_rollout
from otel_rollout._tracing.scope import scope_in
from otel_rollout._tracing.spans import NOTHING, OpenSpan, start_span
from otel_rollout._tracing.values import as_number, prompt_hash
from otel_rollout.integrations._base import Hook
from otel_rollout.integrations.verl import steps

_MODULE = "verl.experimental.agent_loop.agent_loop"
# Carries each row's number within its group from the manager to the workers, and is removed on both sides.
_NUMBER_COLUMN = "_otel_rollout_n"
# Stays in the batch, so that the trainer finds each rollout again however it reorders them.
REF_COLUMN = "otel_rollout_ref"


def _sample_index(trajectory: dict[str, Any], row: dict[str, Any]) -> Any:
    index, extra_info = row.get("index"), row.get("extra_info")
    if hasattr(extra_info, "get") and extra_info.get("index") is not None:  # type: ignore[union-attr]
        return extra_info["index"]  # type: ignore[index]
    # Without extra_info.index, verl's dataset gives every prompt 0, and its worker a position in the chunk.
    if index is not None and (extra_info is None or index != 0):
        return index
    prompt = row.get("raw_prompt")
    return trajectory["sample_index"] if prompt is None else prompt_hash(prompt)


def _start(trajectory: dict[str, Any], row: dict[str, Any], number: Any) -> Rollout:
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
    if rollout._root.recorder and rollout._root.recorder.captures and messages:
        rollout._conversation.prompt_messages = json.loads(rollout._root.recorder.encoder.encode_unmasked(messages))
    return rollout


def _run_agent_loop(original: Any) -> Any:
    async def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        rollout, number = Rollout(), kwargs.pop(_NUMBER_COLUMN, None)
        with guarded:
            rollout = _start(kwargs["trajectory"] if "trajectory" in kwargs else args[1], kwargs, number)
            rollout._conversation.tokenizer = getattr(self, "tokenizer", None)
        with rollout:
            return await original(self, *args, **kwargs)

    return run


def numeric_parts(extra_info: Any) -> dict[str, float]:
    """verl's reward functions also return text, such as the parsed answer. Only numbers are parts."""
    items = extra_info.items() if hasattr(extra_info, "items") else ()
    numbers = {name: None if isinstance(value, str) else as_number(value) for name, value in items}
    return {name: number for name, number in numbers.items() if number is not None and name != "score"}


def _record_output(rollout: Rollout, worker: Any, output: Any) -> None:
    root, conversation = rollout._root, rollout._conversation
    extra = output.extra_fields
    at_limit = len(output.response_ids) >= worker.rollout_config.response_length
    root.set({keys.HIT_LENGTH_LIMIT: at_limit or None})
    for key, name in ((keys.POLICY_VERSION_MIN, "min_global_steps"), (keys.POLICY_VERSION_MAX, "max_global_steps")):
        root.set({key: extra[name] if isinstance(extra.get(name), int) else None})
    tokens = {name: getattr(output, name) for name in ("prompt_ids", "response_ids", "response_mask")}
    conversation.root_output = root.set_output(tokens)
    conversation.set_tokens(*map(list, tokens.values()))


def _compute_score(original: Any) -> Any:
    async def score(self: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        rollout, span = scope_in().rollout, OpenSpan()
        if rollout is None:
            return await original(self, outputs, *args, **kwargs)
        with guarded:
            if rollout._root.recorder:
                _record_output(rollout, self, outputs[-1])
            if outputs[-1].reward_score is None and self.reward_loop_worker_handles is not None:
                row = kwargs.get("kwargs") or (args[0] if args else {})
                shown = {name: row[name] for name in ("data_source", "reward_model") if name in row}
                span = start_span("compute_score", "reward", input=shown)
        with span:
            result = await original(self, outputs, *args, **kwargs)
            with guarded:
                reward, extra_info = outputs[-1].reward_score, outputs[-1].extra_fields.get("reward_extra_info")
                span.set_output({"reward_score": reward, "reward_extra_info": extra_info})
                set_reward(reward, numeric_parts(extra_info))
                outputs[-1].extra_fields[REF_COLUMN] = json.dumps([rollout.ref, as_number(reward)])
        return result

    return score


def _number_rows(prompts: Any) -> None:
    import numpy

    columns = prompts.non_tensor_batch
    groups = columns.get("uid")
    if groups is None:
        rows = ({name: column[i] for name, column in columns.items()} for i in range(len(prompts)))
        groups = [_sample_index({"sample_index": i}, row) for i, row in enumerate(rows)]
    seen: collections.Counter[str] = collections.Counter()
    numbers = []
    for group in map(str, groups):
        numbers.append(seen[group])
        seen[group] += 1
    columns[_NUMBER_COLUMN] = numpy.array(numbers)


def _generate_sequences(original: Any) -> Any:
    """v0's workers number rollouts within their own chunk, so a group that is split over two repeats numbers."""

    async def generate(self: Any, prompts: Any, *args: Any, **kwargs: Any) -> Any:
        with guarded:
            steps.learn_step(prompts.meta_info.get("global_steps"))
            _number_rows(prompts)
        output = None
        try:
            output = await original(self, prompts, *args, **kwargs)
        finally:
            for batch in (prompts, output):
                getattr(batch, "non_tensor_batch", {}).pop(_NUMBER_COLUMN, None)
        return output

    # verl's auto_await looks at its caller's frame to choose between waiting and returning a coroutine.
    # It must therefore be outermost; a version built otherwise is left alone.
    auto_await = inspect.unwrap(original).__globals__.get("auto_await")
    if auto_await is None or original.__code__ is not auto_await(generate).__code__:
        return None
    return auto_await(generate)


HOOKS = [
    Hook(_MODULE, "AgentLoopWorker._run_agent_loop", _run_agent_loop, "rollouts' full identity"),
    Hook(_MODULE, "AgentLoopWorker._compute_score", _compute_score, "rewards and transcripts"),
    Hook(_MODULE, "AgentLoopManager.generate_sequences", _generate_sequences, "unique rollout_n on the v0 trainer"),
]
