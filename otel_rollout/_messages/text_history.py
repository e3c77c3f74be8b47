"""Finds which parts of a plain-text prompt repeat an earlier call."""

import re
from typing import NamedTuple

from otel_rollout._messages.message import without_thinking

# What a template may put before a turn: space, "Assistant:", an empty thought.
_SEPARATOR = re.compile(r"\s*(?:(?:[A-Za-z]{1,12}:|<think>\s*</think>)\s*)?")
_SPACE = re.compile(r"\s*")
_DISTINCTIVE = 16  # shorter text could be found further on by chance
_SEARCHES = 32


class Segment(NamedTuple):
    text: str
    by_model: bool


class Alignment(NamedTuple):
    # The whole prompt, and which of its segments no earlier call had.
    segments: list[Segment]
    new: list[str]
    # All of the earlier call is there unchanged, and whether at least its reply is.
    continues: bool
    has_last_reply: bool


def _end_of(text: str, prompt: str, position: int, by_model: bool) -> int | None:
    for pattern in (_SPACE, _SEPARATOR) if by_model else (_SPACE,):
        match = pattern.match(prompt, position)
        if match and prompt.startswith(text, match.end()):
            return match.end() + len(text)
    return None


def align(history: list[Segment], prompt: str) -> Alignment | None:
    """None unless the prompt begins as the history does and holds something that the model wrote there."""
    segments: list[Segment] = []
    new: list[str] = []
    position, unchanged, found = 0, True, False
    searches = _SEARCHES
    for segment in history:
        text = segment.text
        if (end := _end_of(text, prompt, position, segment.by_model)) is None:
            unchanged, text = False, without_thinking(text)
            end = _end_of(text, prompt, position, segment.by_model)
        if end is None and not segments:
            return None
        if end is None and len(text) >= _DISTINCTIVE and (searches > 0 or segment is history[-1]):
            if (start := prompt.find(text, position)) < 0:
                searches -= 1
            else:
                end = start + len(text)
                new.append(prompt[position:start].strip())
                segments.append(Segment(new[-1], False))
        if found := end is not None:
            position = end or 0
            segments.append(segment if text is segment.text else Segment(text, segment.by_model))
    rest = prompt[position:].strip()
    if rest and not any(segment.by_model for segment in segments):
        return None
    if rest:
        new.append(rest)
        segments.append(Segment(rest, False))
    return Alignment(segments, new, unchanged, found and history[-1].by_model)
