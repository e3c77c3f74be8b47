"""A rollout: its own trace, whose identity is stamped on every span inside."""

import functools
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opentelemetry.context import get_current

from otel_rollout._base import keys
from otel_rollout._runtime import lifecycle
from otel_rollout._base.guard import guarded, warn_once
from otel_rollout._export.sdk_spans import hex_ids
from otel_rollout._runtime.recorder import Recorder, State
from otel_rollout._tracing.blocks import Block, no_block
from otel_rollout._tracing.transcript import Conversation
from otel_rollout._tracing.annotations import Ref, annotate, reward_attributes
from otel_rollout._runtime.scope import Scope, scope_in, with_scope
from otel_rollout._tracing.spans import NOTHING, OpenSpan, as_new_trace, start_with
from otel_rollout._tracing.steps import active_mlflow_run
from otel_rollout._tracing.values import attribute_value, user_attributes
from otel_rollout._tracing.wrapping import is_compiling

_REMEMBERED_STEPS = 64
_admitted: dict[object, list[object]] = {}


class Rollout:
    """What `rollout_trace_attr` yields."""

    def __init__(self, ref: str = "") -> None:
        self._root = OpenSpan()
        self._conversation = Conversation()
        self._pid = os.getpid()
        self._ref: Ref | str = ref

    @property
    def ref(self) -> str:
        """Names this rollout to `annotate`, in any process. Empty if it is not traced."""
        if not isinstance(self._ref, str):
            self._ref = str(self._ref)
        return self._ref

    def set_input(self, prompt: Any) -> None:
        """Record the prompt on the root, in place of the one taken from the ops."""
        if is_compiling():
            return
        self._conversation.has_input = True
        self._root.set_payload(keys.INPUT, prompt)

    def set_output(self, transcript: Any) -> None:
        """Record the final transcript on the root, in place of the one taken from the ops."""
        if is_compiling():
            return
        self._conversation.has_output = True
        self._conversation.root_output = self._root.set_output(transcript)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rollout, (self.ref,)

    def __enter__(self) -> "Rollout":
        self._root.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self._root.detach()
            self._end(error)
        except BaseException as interruption:
            self._root.__exit__(None, interruption, None)
            raise

    def _abandon(self) -> None:
        self._root._abandon()

    def _end(self, error: BaseException | None = None, end_ns: int | None = None) -> None:
        recorder = self._root.recorder
        if recorder is None:
            return
        with guarded:
            self._conversation.complete_root(self._root, recorder)
        self._root.end(error, end_ns)
        self._conversation = Conversation()


class _CompiledRollout:
    """Stands in for a Rollout under torch.compile, where nothing is recorded."""

    ref = ""

    def set_input(self, prompt: Any) -> None:
        pass

    def set_output(self, transcript: Any) -> None:
        pass


def rollout_trace_attr(
    sample_index: Any = None,
    step: Any = None,
    rollout_n: Any = None,
    name: str = "rollout_trace",
    validate: bool = False,
    trace: bool = True,
    *,
    group_id: Any = None,
    attributes: Mapping[str, Any] | None = None,
) -> Block[Rollout]:
    """Trace the block as one rollout. `attributes` go on every span in it; `trace=False` records nothing in it."""
    if is_compiling():
        return no_block(_CompiledRollout())
    if attributes is not None and not isinstance(attributes, Mapping):
        raise TypeError(f"attributes must be a mapping, not {type(attributes).__name__}")
    identity = {keys.SAMPLE_INDEX: sample_index, keys.STEP: step, keys.ROLLOUT_N: rollout_n, keys.VALIDATE: validate}
    return Block(functools.partial(start_rollout, name, identity, group_id, trace=trace, attributes=attributes))


def start_rollout(
    name: str,
    identity: Mapping[str, Any],
    group_id: Any,
    *,
    trace: bool = True,
    attributes: Mapping[str, Any] | None = None,
    input: Any = NOTHING,
    start_ns: int | None = None,
) -> Rollout:
    rollout = Rollout()
    try:
        return _start_root(rollout, name, identity, group_id, trace, attributes, input, start_ns)
    except BaseException as interruption:
        rollout._root.end(interruption)
        raise


def _start_root(
    rollout: Rollout,
    name: str,
    identity: Mapping[str, Any],
    group_id: Any,
    trace: bool,
    attributes: Mapping[str, Any] | None,
    input: Any,
    start_ns: int | None,
) -> Rollout:
    with guarded:
        if (recorder := lifecycle.recorder()) is None:
            return rollout
        context = get_current()
        outer = scope_in(context)
        stamped = _identity(recorder, outer, identity, group_id)
        if outer.muted or not trace or not _is_admitted(stamped):
            rollout._root = OpenSpan(context=with_scope(replace(outer, rollout=rollout, muted=True), context))
            return rollout
        recorder.before_rollout()
        extra = user_attributes(attributes, recorder.encoder, recorder.content_filter) if attributes else {}
        scope = Scope(outer.attributes | extra | stamped, rollout, outer.anchors, False, active_mlflow_run(outer))
        own: dict[str, Any] = {keys.KIND: "rollout", keys.OPERATION: "invoke_agent"}
        if scope.mlflow_run_id:
            own[keys.MLFLOW_RUN_ID] = scope.mlflow_run_id
        if input is not NOTHING and recorder.captures:
            own[keys.INPUT] = recorder.encoder.encode(input)
            rollout._conversation.has_input = True
        context, links = as_new_trace(context, scope)
        start_ns = start_ns or time.time_ns()
        root = rollout._root = start_with(recorder, context, scope, str(attribute_value(name)), own, links, start_ns)
        if root.recorder:
            rollout._ref = Ref(recorder.run_ref, *hex_ids(root.span.get_span_context()), start_ns, stamped)
        else:
            scope.muted = True
    return rollout


def _identity(recorder: Recorder, outer: Scope, given: Mapping[str, Any], group_id: Any) -> dict[str, Any]:
    inherited = {
        key: outer.attributes[key] for key in (keys.STEP, keys.EXPERIMENT, keys.TRIAL) if key in outer.attributes
    }
    identity = recorder.base_attributes | inherited
    for key, value in given.items():
        if value is not None:
            identity[key] = value if type(value) is int and abs(value) < 2**63 else attribute_value(value)
    stamped: dict[str, Any] = {**identity, keys.VALIDATE: bool(identity.get(keys.VALIDATE))}
    if group_id is not None:
        stamped[keys.GROUP_ID] = str(attribute_value(group_id))
    else:
        # With no sample index there is no group to share.
        sample = stamped[keys.SAMPLE_INDEX] if keys.SAMPLE_INDEX in stamped else os.urandom(6).hex()
        stamped[keys.GROUP_ID] = f"{stamped.get(keys.STEP)}/{'val' if stamped[keys.VALIDATE] else 'train'}/{sample}"
    return stamped


def _is_admitted(identity: Mapping[str, Any]) -> bool:
    """The first groups that this process sees in a step, whole. No random draw, so training's streams are untouched."""
    limit = State.max_samples_per_step
    if limit is None:
        return True
    groups = _admitted.setdefault((identity.get(keys.STEP), identity[keys.VALIDATE]), [])
    if len(_admitted) > _REMEMBERED_STEPS:
        _admitted.pop(next(iter(_admitted)), None)
    group = identity[keys.GROUP_ID]
    if group not in groups and len(groups) < limit:
        groups.append(group)
    return group in groups[:limit]


def limit_samples(limit: int | None) -> None:
    State.max_samples_per_step = limit
    _admitted.clear()


def set_reward(reward: Any, parts: Mapping[str, Any] | None = None) -> None:
    """Give the current rollout its reward, and the named numbers that it is made of."""
    if is_compiling():
        return
    with guarded:
        rollout = scope_in().rollout
        if rollout is None:
            if State.recorder is not None:
                warn_once("set_reward", "set_reward outside a rollout records nothing; use annotate(rollout.ref, ...)")
        elif rollout._root.recorder and rollout._pid == os.getpid():
            rollout._root.set(reward_attributes(reward, parts))
        else:
            annotate(rollout.ref, reward, parts=parts)
