"""One trace as a tree, with late values folded in."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from otel_rollout._base import keys
from otel_rollout._base.fields import fields_of
from otel_rollout._base.interruptions import reraise_interruption
from otel_rollout._base.log import warn_once
from otel_rollout._journal.damage import DAMAGED_PAYLOAD
from otel_rollout._journal.span_record import SpanRecord
from otel_rollout._messages import JUDGE, POLICY, Message, SpanData, is_raw, read_messages, read_prompt, threads_of
from otel_rollout._messages.chat import is_message
from otel_rollout._messages.foreign_spans import foreign_kind
from otel_rollout._messages.message import message_key, raw_message, role_of
from otel_rollout._messages.prompts import ID_ARGUMENTS
from otel_rollout._messages.threads import Thread, Threads, numbered, transcript_of
from otel_rollout._messages.values import first, members
from otel_rollout._payload.pieces import TemplateParser

SKIPPED = "[cut: a list of numbers]"
_SKIPPED_LIST = b'[0,"%b"]' % SKIPPED.encode()
_NUMBER_LISTS = (b"_ids", b"logprobs", b"log_probs", b"_mask")
# In bytes. A small payload is always parsed whole, and a root may take a copy of it.
_LONG_LIST, SMALL_PAYLOAD = 512, 4096


@dataclass(slots=True)
class Span:
    """`input` and `output` are parsed JSON. `end_ns` is None while the span is open."""

    span_id: str
    name: str
    kind: str | None
    outcome: str
    message: str
    start_ns: int
    end_ns: int | None
    attributes: dict[str, Any]
    input: Any
    output: Any
    children: list["Span"] = field(default_factory=list)

    @property
    def duration_s(self) -> float | None:
        return None if self.end_ns in (None, keys.UNKNOWN_TIME_NS) else (self.end_ns - self.start_ns) / 1e9

    def walk(self) -> Iterator["Span"]:
        """This span and all below it, depth first."""
        pending = [self]
        while pending:
            yield (span := pending.pop())
            pending += reversed(span.children)


@dataclass
class Trace:
    """One trace's spans, and what was read from them."""

    trace_id: str
    root: Span
    transcript: list[dict[str, Any]]
    """The policy's chat messages, each with a "role" and a "content"."""
    reward: float | None
    reward_parts: dict[str, float]
    annotations: dict[str, Any]
    """Late values by name, such as "advantage"."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The user's own values on the rollout."""
    threads: list[Thread] = field(default_factory=list)
    """The policy's, then the judges'."""
    parse_error: str | None = None
    """Why its messages could not be parsed. Its threads then hold each call's payloads as raw data."""
    prompt_length: int = 0
    """How many messages of the transcript it began with. Examples among those have the assistant's role too."""


def _with_lists_skipped(payload: bytes) -> bytes:
    """Long lists of ids and logprobs are most of a payload, and say nothing of its messages."""
    kept: list[bytes] = []
    done = 0
    for opening, closing in ((b'":[', b"]"), (b'":\x01[', b"\x01")):
        at = 0
        while (at := payload.find(opening, at)) >= 0:
            begin, end = at + 2, payload.find(closing, at + len(opening)) + 1
            is_long = closing != b"]" or (end - begin > _LONG_LIST and payload[begin + 1] in b"-0123456789")
            if is_long and payload.endswith(_NUMBER_LISTS, 0, at) and payload.find(b'"', begin, end) < 0:
                kept += payload[done:begin], _SKIPPED_LIST
                done = at = end
            else:
                at = begin
        payload, kept, done = b"".join((*kept, payload[done:])), [], 0
    return payload


def parsed_payload(payload: bytes, record: SpanRecord, parser: TemplateParser, skips_lists: bool = False) -> Any:
    if skips_lists and record.kind in ("llm", "op") and (record.pieces or len(payload) > SMALL_PAYLOAD):
        payload = _with_lists_skipped(payload)
    try:
        return parser.parse(payload, record.pieces or {}) if payload else None
    except (ValueError, LookupError, RecursionError) as error:
        reraise_interruption(error)
        return json.loads(DAMAGED_PAYLOAD)


def values_under(prefix: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in attributes.items() if key.startswith(prefix)}


def build_trace(
    records: list[SpanRecord],
    open_outcomes: Mapping[str, str],
    parser: TemplateParser | None = None,
    skips_lists: bool = False,
) -> Trace:
    """`skips_lists` is for callers that need the messages, and not the calls' ids and logprobs."""
    parser = parser or TemplateParser()
    records = sorted(records, key=lambda record: (record.attributes.get(keys.ANNOTATED_NS, 0), record.start_ns))
    annotations = [record for record in records if record.kind == "annotation"]
    # Only annotations are here when the rollout was recorded on a host whose directory is missing.
    shown = [record for record in records if record.kind != "annotation"] or records
    moved = {key: value for record in annotations for key, value in record.late_identity.items()}
    spans = {
        record.span_id: Span(
            span_id=record.span_id,
            name=record.name,
            kind=record.kind or foreign_kind(record.attributes),
            outcome=open_outcomes.get(record.span_id, record.outcome),
            message=record.message,
            start_ns=record.start_ns,
            end_ns=record.end_ns,
            attributes=record.attributes | moved if moved else record.attributes,
            input=parsed_payload(record.input, record, parser, skips_lists),
            output=parsed_payload(record.output, record, parser, skips_lists),
        )
        for record in shown
    }
    top = next((record for record in shown if record.parent_id is None), shown[0])
    root = spans[top.span_id]
    for record in shown:
        if record is not top:
            spans.get(record.parent_id or "", root).children.append(spans[record.span_id])
    late = dict(root.attributes)
    for record in annotations:
        late |= record.attributes

    calls = list(_llm_and_tool_spans(root, {record.span_id: record for record in shown}))
    try:
        (threads, prompt), parse_error = _threads(root, calls), None
    except Exception as error:  # a payload may have any shape, and one rollout must not take down its run
        reraise_interruption(error)
        threads, prompt, parse_error = _raw_threads(root, calls), [], f"{type(error).__name__}: {error}"
        warn_once(
            "unparsed rollout",
            f"the messages of trace {top.trace_id} could not be parsed ({parse_error}). "
            "It is shown as raw data, and so is any other like it.",
        )
    transcript = transcript_of(threads)
    return Trace(
        top.trace_id,
        root,
        transcript,
        late.get(keys.REWARD),
        values_under(keys.REWARD_PART_PREFIX, late),
        values_under(keys.ANNOTATION_PREFIX, late),
        fields_of(root.attributes),
        threads,
        parse_error,
        _prompt_length(transcript, prompt),
    )


def _prompt_length(transcript: Sequence[Message], prompt: Sequence[Message]) -> int:
    if prompt and list(transcript[: len(prompt)]) == list(prompt):
        return len(prompt)
    return next((at for at, message in enumerate(transcript) if role_of(message) == "assistant"), len(transcript))


def chat_in(payload: Any) -> list[Message]:
    messages = payload.get("messages") if isinstance(payload, dict) else payload
    return read_messages(messages) if isinstance(messages, list) and messages and is_message(messages[0]) else []


def _llm_and_tool_spans(root: Span, records: dict[str, SpanRecord]) -> Iterator[SpanData]:
    pending: list[tuple[Span, str, tuple[str, ...]]] = [(root, POLICY, ())]
    # Any op that turns ids into ids can give the transcript, as long as no llm op does.
    ops = list(own_ops(root))
    turns = set() if any(op.kind == "llm" for op in ops) else {op.span_id for op in ops if _turns_ids_into_text(op)}
    while pending:
        span, source, outer_ids = pending.pop()
        if (kind := "llm" if span.span_id in turns else span.kind) in ("llm", "tool"):
            record = records[span.span_id]
            is_ours = record.library == keys.LIBRARY
            events = None if is_ours else [(event["name"], event["attributes"]) for event in record.events]
            yield SpanData(
                span.span_id, span.start_ns, kind, source, outer_ids, span.attributes, span.input, span.output, events
            )
            outer_ids += (span.span_id,)
        for child in reversed(span.children):
            pending.append((child, JUDGE if span.kind == "reward" else source, outer_ids))


def _replies(messages: Iterable[Message]) -> set[Any]:
    return {message_key(message) for message in messages if message["role"] == "assistant"}


def own_ops(root: Span) -> Iterator[Span]:
    """Our spans below the root that are no part of a reward op."""
    pending = root.children[::-1]
    while pending:
        if (span := pending.pop()).kind != "reward":
            if span.kind in ("op", "llm", "tool") and (span.input is not None or span.output is not None):
                yield span
            pending += reversed(span.children)


def _arguments(op: Span) -> dict[str, Any]:
    return {**members(members(op.input).get("kwargs")), **members(op.input)}


def _turns_ids_into_text(op: Span) -> bool:
    return op.kind == "op" and "response_text" in members(op.output) and bool(_arguments(op).get("prompt_ids"))


def opening_chat(root: Span) -> list[Message]:
    """What the rollout began with: the root's input, or else the first chat that an op was given."""
    if chat := chat_in(root.input):
        return chat
    for op in sorted(own_ops(root), key=lambda op: op.start_ns):
        arguments, is_model_call = _arguments(op), op.kind == "llm"
        if (
            "messages" in arguments
            or "raw_prompt" in arguments
            or (is_model_call and not first(arguments, *ID_ARGUMENTS))
        ):
            chat = read_prompt(op.input)
            return [] if all(map(is_raw, chat)) else chat
        if is_model_call:
            break
    return []


def _threads(root: Span, spans: list[SpanData]) -> tuple[list[Thread], list[Message]]:
    """The threads, and the prompt."""
    opening = opening_chat(root)
    is_given = root.attributes.get(keys.OUTPUT_GIVEN) or "response_mask" in members(root.output)
    if not (given := chat_in(root.output) if is_given else []):
        threads, first_prompt = threads_of(spans, opening)
        transcript = transcript_of(threads)
        # Older runs do not say who wrote the root's output, so it is used if it has a reply that the spans lack.
        given = [] if root.output == {"messages": transcript} else chat_in(root.output)
        says_more = given and _replies(given) - _replies(each for thread in threads for each in thread.messages)
        if transcript and not says_more:
            return threads, opening or first_prompt
        given = given if says_more else opening or given
    begun = Threads()
    if given:
        begun.add_call(root.span_id, POLICY, given, [])
    # A rollout may be continued after its root has ended.
    rest = (span for span in spans if span.source == JUDGE or span.start_ns > (root.end_ns or span.start_ns))
    return threads_of(rest, threads=begun)[0], opening


def _raw_threads(root: Span, calls: list[SpanData]) -> list[Thread]:
    payloads = [] if calls else [(POLICY, root.span_id, root.input), (POLICY, root.span_id, root.output)]
    for call in sorted(calls, key=lambda call: call.start_ns):
        # Another library's span has its content in its attributes and events.
        held = (call.input, call.output) if call.events is None else (call.attributes, call.events or None)
        payloads += [(call.source, call.span_id, payload) for payload in held]
    return numbered(
        (source, [(span_id, raw_message(each)) for by, span_id, each in payloads if by == source and each is not None])
        for source in (POLICY, JUDGE)
    )
