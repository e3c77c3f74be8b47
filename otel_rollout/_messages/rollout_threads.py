"""Turns a rollout's llm and tool spans into threads. The root's output and every reader use this one way."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from otel_rollout._base import keys
from otel_rollout._messages.chat import ChatReader, read_messages
from otel_rollout._messages.foreign_spans import read_foreign_span
from otel_rollout._messages.message import Message, is_raw, raw_message, text_message
from otel_rollout._messages.prompts import ID_ARGUMENTS, Reader, read_prompt
from otel_rollout._messages.replies import Choices, read_reply
from otel_rollout._messages.threads import JUDGE, POLICY, Thread, Threads
from otel_rollout._messages.values import first, items, members, string

GENERATED_IDS = ("response_ids", "token_ids", "output_ids", "completion_ids")
_USUAL_SPECIAL_TOKEN = r"<\|\w{1,40}\|>"


class SpanData(NamedTuple):
    """An llm or tool span, with its payloads parsed."""

    span_id: str
    start_ns: int
    kind: str
    source: str
    # The spans around it, outermost first. Those that are neither llm nor tool spans may be left out.
    outer_ids: tuple[str, ...]
    attributes: Mapping[str, Any]
    input: Any = None
    output: Any = None
    # Only for another library's span, whose content is in its attributes and events.
    events: Sequence[tuple[str, Mapping[str, Any]]] | None = None


class _Call(NamedTuple):
    prompt: list[Message]
    choices: Choices
    from_ids: bool = False

    @property
    def has_reply(self) -> bool:
        return any(not is_raw(message) for choice in self.choices for message in choice)


@functools.lru_cache(maxsize=64)
def markup_pattern(special_tokens: tuple[str, ...]) -> re.Pattern[str]:
    """Chat-template tokens and the role names after them. The ops' `prompt_text` and `response_text` keep these."""
    tokens = "|".join(map(re.escape, sorted(filter(None, special_tokens), key=len, reverse=True)))
    return re.compile(rf"(?:{tokens or _USUAL_SPECIAL_TOKEN})(?:(?:system|user|assistant|tool)\n)?")


def _only_ids(messages: Sequence[Message], holder: Any, names: Sequence[str]) -> bool:
    return len(messages) == 1 and is_raw(messages[0]) and bool(items(first(members(holder), *names)))


def _with_few_ids(arguments: Any) -> Any:
    """A prompt of ids is never shown as such, so printing all of them would be wasted."""
    if type(arguments) is not dict or arguments.keys().isdisjoint(ID_ARGUMENTS):
        return arguments
    long = {name: ids[:8] for name in ID_ARGUMENTS if len(ids := items(arguments.get(name))) > 64}
    return arguments | long if long else arguments


def _whole_text(pieces: Any) -> Any:
    """Some generators yield all the text so far each time."""
    if len(items(pieces)) > 2 and all(isinstance(each, str) for each in pieces):
        pairs = list(itertools.pairwise(pieces))
        if all(later.startswith(earlier) for earlier, later in pairs) and len(set(pieces)) > 2:
            return pieces[-1]
    return pieces


def read_call(span: SpanData, read: Reader = read_messages) -> _Call:
    if span.events is not None:
        foreign = read_foreign_span(span.attributes, span.events)
        return _Call(foreign.prompt, foreign.choices)
    output, fields = span.output, members(span.output)
    prompt = read_prompt(_with_few_ids(span.input), output, read)
    is_text_stream = span.attributes.get(keys.REQUEST_STREAM) and items(output) and isinstance(output[0], str)
    if is_text_stream:
        choices = read_reply(_whole_text(output), prompt, isinstance(_whole_text(output), list))
    elif span.attributes.get(keys.OPAQUE_OUTPUT):
        choices = [[raw_message(output)]]
    elif output == [] or (isinstance(output, dict) and output and output.keys() <= {"prompt_text", "special_tokens"}):
        choices = []  # the call failed before it had a reply
    else:
        choices = read_reply(output, prompt)
    decoded = string(fields.get("prompt_text"))
    from_ids = bool(decoded) and prompt == [text_message("user", decoded)]
    if from_ids or isinstance(fields.get("response_text"), str):
        markup = markup_pattern(tuple(map(string, items(fields.get("special_tokens")))))
        prompt = [text_message("user", markup.sub("", decoded).strip())] if from_ids else prompt
        if isinstance(text := fields.get("response_text"), str):
            choices = [[text_message("assistant", markup.sub("", text).strip())]]
    # Each turn's ids repeat all the turns before it, and nobody can read them.
    if _only_ids(prompt, span.input, ID_ARGUMENTS):
        prompt = [raw_message("a prompt of token ids that were not decoded")] if choices else []
        from_ids = True
    if len(choices) == 1 and _only_ids(choices[0], output, GENERATED_IDS):
        choices = [[raw_message("a reply of token ids that were not decoded")]]
    return _Call(prompt, choices, from_ids)


def _each_request_once(spans: list[SpanData]) -> tuple[dict[str, _Call], set[str]]:
    """The calls that count, and the ids of the spans that have a call inside.

    Of nested llm spans the innermost is nearest to the model, but only the outer one may be readable.
    """
    readers = {POLICY: ChatReader(), JUDGE: ChatReader()}
    read = ((span.span_id, read_call(span, readers[span.source])) for span in spans if span.kind == "llm")
    calls = {span_id: call for span_id, call in read if call.prompt or call.choices}
    nested = {span.span_id: span.outer_ids for span in spans if span.outer_ids and span.span_id in calls}
    inside: dict[str, list[str]] = {}
    for span_id, outer_ids in nested.items():
        for outer in outer_ids:
            inside.setdefault(outer, []).append(span_id)
    for outer, inner in inside.items():
        # A chat says more than the same request as ids.
        is_chat = outer in calls and calls[outer].has_reply and not calls[outer].from_ids
        if is_chat and len(inner) == 1 and inner[0] in calls and calls[inner[0]].from_ids:
            del calls[inner[0]], nested[inner[0]]
    around_calls = set().union(*nested.values())
    around_replies = set().union(*(outer_ids for span_id, outer_ids in nested.items() if calls[span_id].has_reply))
    for outer in around_calls & calls.keys():
        if outer in around_replies or not calls[outer].has_reply:
            del calls[outer]
    for span_id in [span_id for span_id, outer_ids in nested.items() if not calls.keys().isdisjoint(outer_ids)]:
        calls.pop(span_id, None)
    return calls, around_calls


def _add_tool_result(threads: Threads, span: SpanData) -> None:
    name, call_id = span.attributes.get(keys.TOOL_NAME), span.attributes.get(keys.TOOL_CALL_ID)
    result = span.output
    if span.events is not None:
        foreign = read_foreign_span(span.attributes, span.events)
        name, call_id, result = foreign.tool_name, foreign.tool_call_id, foreign.tool_result
    if result is not None:
        threads.add_tool_result(span.span_id, span.source, string(name), result, string(call_id) or None)


def threads_of(
    spans: Iterable[SpanData], chat: Sequence[Message] = (), threads: Threads | None = None
) -> tuple[list[Thread], list[Message]]:
    """The threads, after any that are given, and the policy's first prompt.

    `chat` is what the rollout began with. It stands in for a first prompt that was given as token ids.
    """
    spans, threads = sorted(spans, key=lambda span: span.start_ns), threads or Threads()
    calls, around_calls = _each_request_once(spans)
    tools = {span.span_id for span in spans if span.kind == "tool"}
    opening = _Call([], [])
    for span in spans:
        if call := calls.get(span.span_id):
            opening = call if span.source == POLICY and not opening.prompt else opening
            threads.add_call(span.span_id, span.source, call.prompt, call.choices, "tool" if call.from_ids else "user")
        elif span.kind == "tool":
            # The model is told the outer tool's result, unless that tool runs an agent of its own.
            outer = [each for each in span.outer_ids if each in tools]
            if not outer or outer[-1] in around_calls:
                _add_tool_result(threads, span)
    found = threads.threads()
    if chat and opening.from_ids and found and found[0].source == POLICY:
        found[0].messages[:1] = chat
        found[0].span_ids[:1] = found[0].span_ids[:1] * len(chat)
    return found, opening.prompt
