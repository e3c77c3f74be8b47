"""Sorts a rollout's model calls into threads, and keeps each message once."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from otel_rollout._messages.chat import plain_text, tool_message
from otel_rollout._messages.message import (
    Message,
    is_raw,
    message_key,
    text_message,
    without_thinking,
)
from otel_rollout._messages.text_history import Alignment, Segment, align

Key = tuple[str, str, Hashable]
POLICY, JUDGE = "policy", "judge"

_RECENT = 64  # threads that are searched one by one


@dataclass
class Thread:
    """Model calls that each continue the one before. It holds only the messages that no earlier thread has."""

    number: int
    # "judge" under a reward op, else "policy".
    source: str
    messages: list[dict[str, Any]]
    # For each message, the span that first had it.
    span_ids: list[str]


def numbered(threads: Iterable[tuple[str, Sequence[tuple[str, Message]]]]) -> list[Thread]:
    """From each one's source, and its messages with their spans' ids. The policy's come first."""
    in_order = sorted((each for each in threads if each[1]), key=lambda each: each[0] != POLICY)
    return [
        Thread(number, source, [message for _, message in said], [span_id for span_id, _ in said])
        for number, (source, said) in enumerate(in_order)
    ]


def transcript_of(threads: Iterable[Thread]) -> list[Message]:
    return [message for thread in threads if thread.source == POLICY for message in thread.messages]


class _Node:
    """A sequence of messages that some call had, and the threads that end with it."""

    __slots__ = ("children", "threads")

    def __init__(self) -> None:
        self.children: dict[Key, _Node] = {}
        # By number: a cycle would keep every rollout's messages until the next garbage collection.
        self.threads: list[int] = []

    def follow(self, keys: Sequence[Key], known: int) -> "tuple[_Node, int, int | None, int]":
        """From here, which is `known` keys in: the last node on the way and its depth, and the last thread and its."""
        node, thread, continued = self, None, 0
        for key in keys[known:]:
            if (child := node.children.get(key)) is None:
                break
            node, known = child, known + 1
            if node.threads:
                thread, continued = node.threads[0], known
        return node, known, thread, continued

    def child(self, key: Key) -> "_Node":
        return self.children.get(key) or self.children.setdefault(key, _Node())


class _Thread:
    def __init__(self, number: int, source: str) -> None:
        self.number = number
        self.source = source
        # Each with the id of the span that first had it.
        self.messages: list[tuple[str, Message]] = []
        self.end: _Node | None = None
        self.reply: Message | None = None
        self.reply_key: Key | None = None
        self.segments: list[Segment] = []
        # A plain-text prompt can repeat this thread only if it begins in one of these ways.
        self.openings: tuple[str, ...] = ()
        # From tool spans, until a prompt shows what the model was told.
        self.tool_results: list[tuple[str, Message]] = []


class _Source:
    def __init__(self) -> None:
        self.root = _Node()
        # The last call's prompt: its keys, its messages, and where it ends.
        self.previous_prompt: list[Key] = []
        self.previous_messages: Sequence[Message] = []
        self.previous_node = self.root
        self.shown: set[Key] = set()
        self.neighbours: set[tuple[Key | None, Key]] = set()
        # Threads whose last reply no prompt has repeated, the latest last.
        self.waiting: list[_Thread] = []
        self.has_tool_calls = False

    def remember(self, previous: Key | None, key: Key) -> Key:
        """Notes that a message was shown, and after which. Returns what is `previous` to the next."""
        self.shown.add(key := _loose(key))
        self.neighbours.add((previous, key))
        return key


def _key(message: Message) -> Key:
    """A plain-text prompt holds all the turns before it, so keeping each one would take their square in memory."""
    role, text, calls = key = message_key(message)
    return key if role == "assistant" or len(text) < 200 else (role, f"{len(text)} {hash(text)}", calls)


def _loose(key: Key) -> Key:
    return (key[0], without_thinking(key[1]), key[2]) if key[0] == "assistant" else key


def _restates(message: Message, key: Key, thread: _Thread, shown: set[Key]) -> bool:
    """Whether this is the thread's reply after the caller trimmed it, joined it to a prefill or parsed its calls."""
    if thread.reply is None or thread.reply_key is None:
        return False
    _, text, calls = key
    _, written, written_calls = thread.reply_key
    if calls and calls != written_calls:
        return text in written and all(call["function"]["name"] in written for call in message["tool_calls"])
    if written and text.endswith(written) and ("assistant", text[: -len(written)].strip(), None) in shown:
        return True
    return bool(text or calls) and (written.startswith(text) or written.endswith(text))


class Threads:
    """A rollout's threads. Give it calls and tool results in the order in which they began; it changes no message."""

    def __init__(self) -> None:
        self._threads: list[_Thread] = []
        self._sources: defaultdict[str, _Source] = defaultdict(_Source)

    def add_call(
        self,
        span_id: str,
        source: str,
        prompt: Sequence[Message],
        choices: Sequence[Sequence[Message]],
        between_role: str = "user",
    ) -> None:
        """Each choice after the first begins a thread.

        Text between two replies in a plain-text prompt gets `between_role`, or `tool` if a tool ran meanwhile.
        """
        state = self._sources[source]
        # Most prompts repeat the last one, whose keys and path are known.
        repeated = (
            len(state.previous_messages) if prompt[: len(state.previous_messages)] == state.previous_messages else 0
        )
        keys = state.previous_prompt[:repeated] + [_key(message) for message in prompt[repeated:]]
        node, known, number, continued = state.previous_node.follow(keys, repeated) if repeated else (None, 0, None, 0)
        if node is None or number is None:
            node, known, number, continued = state.root.follow(keys, 0)
        thread = None if number is None else self._threads[number]
        if thread is not None and any(key[0] == "assistant" for key in keys[continued:known]):
            thread = None  # another thread with the same beginning has shown those turns
        earlier: _Thread | None
        text = plain_text(prompt)
        segments = [] if text is None else [Segment(text.strip(), False)]
        if thread is not None:
            new, earlier = list(prompt[continued:]), thread
            segments = thread.segments if segments else segments
        elif text is not None and (found := self._align(state, text)):
            aligned, alignment = found
            role = "tool" if aligned.tool_results and alignment.has_last_reply else between_role
            new = [text_message(role, cleaned) for each in alignment.new if (cleaned := each.strip())]
            segments, thread = alignment.segments, aligned if alignment.continues else None
            earlier = aligned if alignment.has_last_reply else None
        else:
            new, earlier = self._not_shown(state, prompt, keys, known)
        # An agent that keeps no history can meet an observation again. Without it, its reply would follow another.
        is_like_previous = len(keys) == len(state.previous_prompt) and keys != state.previous_prompt
        if thread is None and not new and is_like_previous and all(key[0] != "assistant" for key in keys):
            new = [prompt[-1]]
        if earlier is not None:
            self._answered(state, earlier)
        elif state.waiting and (latest := state.waiting[-1]).tool_results:
            told = [message["content"] for message in new]
            latest.tool_results = [each for each in latest.tool_results if each[1]["content"] not in told]
        start = min(known, continued) if thread else known
        previous = _loose(keys[start - 1]) if start else None
        for key in keys[start:]:
            previous = state.remember(previous, key)
        for key in keys[known:]:
            node = node.child(key)
        state.previous_prompt, state.previous_messages, state.previous_node = keys, prompt, node
        for choice in choices or [()]:
            if thread is None:
                self._threads.append(thread := _Thread(len(self._threads), source))
            thread.messages += [(span_id, message) for message in (*new, *choice)]
            self._end_with(state, thread, node, choice, segments)
            thread, new = None, []

    def _align(self, state: _Source, text: str) -> tuple[_Thread, Alignment] | None:
        best, fewest, stripped = None, len(text) + 1, text.lstrip()
        for thread in [each for each in state.waiting[: -_RECENT - 1 : -1] if stripped.startswith(each.openings)]:
            if alignment := align(thread.segments, text):
                if alignment.continues:
                    return thread, alignment
                if (size := sum(map(len, alignment.new))) < fewest:
                    best, fewest = (thread, alignment), size
        return best

    def _not_shown(
        self, state: _Source, prompt: Sequence[Message], keys: list[Key], known: int
    ) -> tuple[list[Message], _Thread | None]:
        """The new messages of a prompt that continues no thread, and the thread whose reply it repeats."""
        last = next((at for at in reversed(range(known, len(keys))) if keys[at][0] == "assistant"), None)
        earlier = None
        if last is not None:
            recent, key = state.waiting[: -_RECENT - 1 : -1], _loose(keys[last])
            earlier = next((each for each in recent if each.reply_key == key), None)
            if earlier is None and key not in state.shown:
                earlier = next((each for each in recent if _restates(prompt[last], key, each, state.shown)), None)
        new = []
        for at in range(known, len(keys)):
            key = _loose(keys[at])
            if earlier is not None and last is not None and at >= last:
                is_new = at > last  # an answer to the reply is new, even in the words of an earlier answer
            elif at and keys[at - 1][0] == "assistant" and (last is None or at > last):
                is_new = (_loose(keys[at - 1]), key) not in state.neighbours
            else:
                is_new = key not in state.shown or (last is None and known > 0 and key[0] == "tool")
            if is_new:
                new.append(prompt[at])
        return new, earlier

    def _answered(self, state: _Source, thread: _Thread) -> None:
        thread.tool_results = []
        if thread in state.waiting:
            state.waiting.remove(thread)

    def _end_with(
        self, state: _Source, thread: _Thread, prompt: _Node, choice: Sequence[Message], segments: list[Segment]
    ) -> None:
        if thread.end is not None:
            thread.end.threads.remove(thread.number)
        opening = thread.segments[:1]
        thread.end, thread.segments, thread.reply, thread.reply_key = prompt, list(segments), None, None
        previous = None
        for message in choice:
            # A later prompt has the real message in place of a reply that we could not read.
            if not is_raw(message):
                thread.end = thread.end.child(key := _key(message))
                previous = state.remember(previous, key)
                thread.reply, thread.reply_key = (message, previous) if key[0] == "assistant" else (None, None)
                if segments:
                    thread.segments.append(Segment(key[1], True))
        thread.end.threads.append(thread.number)
        state.has_tool_calls |= "tool_calls" in (thread.reply or ())
        if segments[:1] != opening:
            thread.openings = tuple({segments[0].text, without_thinking(segments[0].text)}) if segments else ()
        state.waiting.append(thread)

    def add_tool_result(self, span_id: str, source: str, name: str, result: Any, call_id: str | None = None) -> None:
        """Shown after the call that asked for it, unless a later prompt goes on from that call."""
        state = self._sources[source]
        for thread in state.waiting[: -_RECENT - 1 : -1] if state.has_tool_calls else ():
            if not (thread.reply and "tool_calls" in thread.reply):
                continue
            answered = [message.get("tool_call_id") for _, message in thread.tool_results]
            calls = [call for call in thread.reply["tool_calls"] if call["id"] not in answered]
            calls = [call for call in calls if (call["id"] == call_id if call_id else call["function"]["name"] == name)]
            if calls:
                # Of two calls of one tool, we cannot tell which this was.
                thread.tool_results.append((span_id, tool_message(result, name, len(calls) == 1 and calls[0]["id"])))
                return
        if state.waiting:
            state.waiting[-1].tool_results.append((span_id, tool_message(result, name, call_id)))

    def threads(self) -> list[Thread]:
        return numbered((thread.source, thread.messages + thread.tool_results) for thread in self._threads)
