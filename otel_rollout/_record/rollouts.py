"""A rollout: its own trace, whose identity is stamped on every span inside."""

import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opentelemetry.trace import Span

from otel_rollout._base import keys
from otel_rollout._base.guard import guarded
from otel_rollout._base.launch import RunRef
from otel_rollout._base.log import warn_once
from otel_rollout._record import coverage, lifecycle
from otel_rollout._record.annotations import Ref, annotate, reward_attributes
from otel_rollout._record.blocks import Block, no_block
from otel_rollout._record.recorder import Recorder, State
from otel_rollout._record.sample_limit import is_admitted
from otel_rollout._record.scope import Scope, get_current, scope_in, with_scope
from otel_rollout._record.span_copies import SpanCopies
from otel_rollout._record.spans import NOTHING, OpenSpan, as_new_trace, start_with
from otel_rollout._record.tokens import token_list
from otel_rollout._record.tracker_runs import tracker_runs
from otel_rollout._record.transcript import Conversation
from otel_rollout._record.values import as_number, attribute_value, id_value, user_attributes
from otel_rollout._record.wrapping import is_compiling
from otel_rollout._ship.sdk_spans import hex_ids


class Rollout:
    """The rollout that `rollout_trace_attr` is tracing. It can be pickled, and then keeps only its `ref`."""

    def __init__(self, ref: "str | OpenRollout" = "") -> None:
        self._open = OpenRollout(ref) if isinstance(ref, str) else ref

    @property
    def ref(self) -> str:
        """A string that names this rollout to `annotate`, in any process. It is empty if the rollout is not traced."""
        return self._open.ref

    def set_input(self, prompt: Any) -> None:
        """Record `prompt` as the root span's input, in place of the prompt that is taken from the ops."""
        if not is_compiling():
            self._open.set_input(prompt)

    def set_output(self, transcript: Any) -> None:
        """Record `transcript` as the root span's output, in place of the transcript that is taken from the ops."""
        if not is_compiling():
            self._open.set_output(transcript)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rollout, (self.ref,)


class OpenRollout:
    """A rollout as our own code sees it. Made from a ref alone, it stands for one that is open in another process."""

    def __init__(self, ref: str = "") -> None:
        self.root = OpenSpan()
        self.conversation = Conversation()
        # Ends of calls that nobody may finish, such as a stream that was left half read.
        self.before_end: dict[Callable[[], None], None] = {}
        self._pid = os.getpid()
        # Few rollouts are asked for their ref, so at first this is only what it is made of.
        self._ref: tuple[RunRef, Span, int, dict[str, Any]] | str = ref

    @property
    def ref(self) -> str:
        if not isinstance(self._ref, str):
            run, span, start_ns, identity = self._ref
            self._ref = str(Ref(run, *hex_ids(span.get_span_context()), start_ns, identity))
        return self._ref

    def set_sample(self, sample_index: int) -> None:
        """For a framework that shows the prompt only once the rollout has begun. Call it before the first op."""
        if self.root.recorder and not isinstance(self._ref, str):
            self._ref[3][keys.SAMPLE_INDEX] = scope_in(self.root.context).attributes[keys.SAMPLE_INDEX] = sample_index
            self.root.set({keys.SAMPLE_INDEX: sample_index})

    def set_fields(self, fields: Mapping[str, Any]) -> None:
        """Fields that were not known at the start, and so are on the root alone."""
        if recorder := self.root.recorder:
            self.root.set(user_attributes(fields, recorder.encoder, recorder.content_filter))

    def set_prompt(self, messages: Sequence[Any]) -> None:
        """The chat that the first call's token ids stand for."""
        if not self.conversation.is_input_given:
            self._record_input({"messages": messages})

    def set_input(self, prompt: Any) -> None:
        self.conversation.is_input_given = True
        self._record_input(prompt)

    def _record_input(self, value: Any) -> None:
        self.conversation.root_input = self.root.set_payload(keys.INPUT, value, self.conversation.history)

    def set_output(self, transcript: Any) -> None:
        self.conversation.is_output_given = True
        self.conversation.root_output = self.root.set_output(transcript, self.conversation.history)

    def set_tokens(self, prompt_ids: Any, response_ids: Any, response_mask: Any, tokenizer: Any = None) -> None:
        if self.root.recorder:
            given = {"prompt_ids": prompt_ids, "response_ids": response_ids, "response_mask": response_mask}
            self.conversation.root_output = self.root.set_output(given, self.conversation.history)
            self.conversation.tokens = tuple(token_list(ids) or [] for ids in given.values())
            self.conversation.tokenizer = self.conversation.tokenizer if tokenizer is None else tokenizer

    def set_reward(self, reward: Any, parts: Mapping[str, Any] | None) -> None:
        if self.root.recorder and self._pid == os.getpid():
            self.root.set(given := reward_attributes(reward, parts))
            if keys.REWARD in given:
                coverage.note(coverage.REWARDS)
        else:
            annotate(self.ref, reward, parts=parts)

    def __enter__(self) -> Rollout:
        self.root.__enter__()
        return Rollout(self)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self.root.detach()
            self.end(error)
        except BaseException as interruption:
            self.root.__exit__(None, interruption, None)
            raise

    def abandon(self) -> None:
        self.root.abandon()

    def end(self, error: BaseException | None = None, end_ns: int | None = None) -> None:
        recorder = self.root.recorder
        if recorder is None:
            return
        for end_call in list(self.before_end):
            with guarded:
                end_call()
        with guarded:
            self.conversation.complete_root(self.root, recorder)
        self.root.end(error, end_ns)
        self.conversation = Conversation()


def rollout_in(scope: Scope) -> OpenRollout | None:
    rollout: OpenRollout | None = scope.rollout
    return rollout


class CompiledRollout:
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
    policy_version: int | None = None,
) -> Block[Rollout]:
    """Trace the block as one rollout, which is a trace of its own. Every span inside carries its identity.

    `with rollout_trace_attr(...) as rollout` gives an object with `ref`, `set_input` and `set_output`.

    `ref` is a string that you can store or send to another process. The other two replace the root's input and output,
    which are otherwise made from the rollout's "llm" calls.

    The rollout follows your code into asyncio tasks, `ThreadPoolExecutor`, `multiprocessing.pool.ThreadPool`, `fork`
    and Ray calls. For a bare thread, use `Thread(target=contextvars.copy_context().run, args=[function])`.

    Args:
        sample_index: Which prompt of the data set this is. A number or any other id.
        step: The training step. The default is that of the `training_step` around it.
        rollout_n: Which of the prompt's rollouts in this step it is.
        name: The root span's name. Validation sets with different names are reported apart.
        validate: True for a validation rollout, which is kept apart from the training figures.
        trace: False records nothing inside the block.
        group_id: Names the rollouts whose rewards are compared. The default is made of the step and `sample_index`.
            Where two data sets use one index and `rollout_n`, readers tell their groups apart by the prompts.
        attributes: The rollout's fields: values of your own, such as the data set's name. They go on every span inside.
        policy_version: How many training steps the weights that generate it have had. It gives the staleness.

    Raises:
        TypeError: If `attributes` is not a mapping.
    """
    if is_compiling():
        return no_block(CompiledRollout())
    if attributes is not None and not isinstance(attributes, Mapping):
        raise TypeError(f"attributes must be a mapping, not {type(attributes).__name__}")
    identity = {keys.SAMPLE_INDEX: sample_index, keys.STEP: step, keys.ROLLOUT_N: rollout_n, keys.VALIDATE: validate}
    if policy_version is not None:
        versions = dict.fromkeys((keys.POLICY_VERSION_MIN, keys.POLICY_VERSION_MAX), _version_number(policy_version))
        attributes = {**(attributes or {}), **versions}
    return Block(functools.partial(start_rollout, name, identity, group_id, trace=trace, attributes=attributes))


def _version_number(given: Any) -> int | None:
    if (number := as_number(given)) is not None and number.is_integer():
        return int(number)
    if State.recorder is not None:
        warn_once("policy_version", f"policy_version must be a whole number; this {type(given).__name__} is left out")
    return None


def start_rollout(
    name: str,
    identity: Mapping[str, Any],
    group_id: Any,
    *,
    trace: bool = True,
    attributes: Mapping[str, Any] | None = None,
    input: Any = NOTHING,
    start_ns: int | None = None,
) -> OpenRollout:
    rollout = OpenRollout()
    try:
        return _start_root(rollout, name, identity, group_id, trace, attributes, input, start_ns)
    except BaseException as interruption:
        rollout.root.end(interruption)
        raise


def _start_root(
    rollout: OpenRollout,
    name: str,
    identity: Mapping[str, Any],
    group_id: Any,
    trace: bool,
    attributes: Mapping[str, Any] | None,
    input: Any,
    start_ns: int | None,
) -> OpenRollout:
    with guarded:
        if (recorder := lifecycle.recorder()) is None:
            return rollout
        context = get_current()
        outer = scope_in(context)
        stamped = _identity(recorder, outer, identity, group_id)
        if outer.muted or not trace or not is_admitted(stamped):
            rollout.root = OpenSpan(context=with_scope(replace(outer, rollout=rollout, muted=True), context))
            return rollout
        run = recorder.begin_rollout()
        extra = user_attributes(attributes, recorder.encoder, recorder.content_filter) if attributes else {}
        scope = Scope(outer.attributes | extra | stamped, rollout, outer.anchors, False, tracker_runs(outer))
        own: dict[str, Any] = {keys.KIND: "rollout", keys.OPERATION: "invoke_agent", **scope.tracker_runs}
        if input is not NOTHING and recorder.captures:
            own[keys.INPUT] = rollout.conversation.root_input = recorder.encode(input, rollout.conversation.history)
        if recorder.captures and recorder.pending:
            own[keys.PENDING] = recorder.pending
        elif recorder.captures:
            rollout.conversation.copies = SpanCopies()
        context, links = as_new_trace(context, scope)
        start_ns = start_ns or time.time_ns()
        root = rollout.root = start_with(
            recorder,
            context,
            scope,
            _span_name(name) if type(name) is str else str(attribute_value(name)),
            own,
            links,
            start_ns,
        )
        if root.recorder:
            rollout._ref = (run, root.span, start_ns, stamped)
            coverage.note(coverage.ROLLOUTS, None if stamped[keys.VALIDATE] else stamped.get(keys.STEP))
        else:
            scope.muted = True
    return rollout


@functools.lru_cache(maxsize=64)
def _span_name(name: str) -> str:
    return str(attribute_value(name))


def _identity(recorder: Recorder, outer: Scope, given: Mapping[str, Any], group_id: Any) -> dict[str, Any]:
    inherited = {
        key: outer.attributes[key] for key in (keys.STEP, keys.EXPERIMENT, keys.TRIAL) if key in outer.attributes
    }
    identity = recorder.base_attributes | inherited
    for key, value in given.items():
        if value is not None:
            identity[key] = (
                value if type(value) is bool or (type(value) is int and abs(value) < 2**63) else id_value(value)
            )
    stamped: dict[str, Any] = {**identity, keys.VALIDATE: bool(identity.get(keys.VALIDATE))}
    if group_id is not None:
        stamped[keys.GROUP_ID] = str(id_value(group_id))
    else:
        # With no sample index there is no group to share.
        sample = stamped[keys.SAMPLE_INDEX] if keys.SAMPLE_INDEX in stamped else os.urandom(6).hex()
        stamped[keys.GROUP_ID] = f"{stamped.get(keys.STEP)}/{'val' if stamped[keys.VALIDATE] else 'train'}/{sample}"
    return stamped


def set_reward(reward: Any, parts: Mapping[str, Any] | None = None) -> None:
    """Give the current rollout its reward. After the rollout has ended, use `annotate`.

    A numeric string counts as a number. Reading a reward from a GPU tensor waits for the device.

    Args:
        reward: One number, which may be a numpy or tensor scalar. NaN is kept, and None means no reward. Anything
            else is left out with one warning.
        parts: The named numbers that the reward is made of, such as {"format": 0.2, "accuracy": 1}.
    """
    if is_compiling():
        return
    with guarded:
        rollout = rollout_in(scope_in())
        if rollout is None:
            if State.recorder is not None:
                warn_once("set_reward", "set_reward outside a rollout records nothing; use annotate(rollout.ref, ...)")
        else:
            rollout.set_reward(reward, parts)
