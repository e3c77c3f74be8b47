"""The walk for the journal: it refers to what the rollout has stored already, and takes images out."""

from collections.abc import Callable
from typing import Any, Protocol

import orjson

from otel_rollout._base.interruptions import ignoring
from otel_rollout._payload import arrays, images
from otel_rollout._payload.history import History, Match, Sequence, same
from otel_rollout._payload.pieces import LIST, TEXT, Pool
from otel_rollout._payload.snapshots import UNEQUAL, snapshot
from otel_rollout._payload.text_walk import OVERLAP
from otel_rollout._payload.walk import Walk

# Shorter lists are cheaper to write again than to refer to.
MANY_NUMBERS = 512
# So are a rollout's first numbers. Sharing those of three turns measured a tenth dearer than repeating them.
PLAIN_NUMBERS = 1 << 14
# A piece is reused whole or not at all, so a value that has parted from its past once is cut more finely.
_PIECE, _FINE_PIECE = 8000, 1000
_TOO_MANY_IMAGES = "[cut: too many new images in one call]"
_NO_NEEDS: dict[Pool, int] = {}


class _Encoder(Protocol):
    limit: int
    takes_image_text: bool


class SharingWalk(Walk):
    __slots__ = ("encoder", "history")

    # None outside a rollout, and while a piece is being made.
    history: History | None
    encoder: _Encoder
    shortest_chat = 4
    # One of the value's lists of ids, and a private copy of it that only grows.
    ids_and_copy: tuple[Any, Any] = (None, None)
    needs = _NO_NEEDS
    found_images: tuple[images.Image, ...] = ()
    # In bytes: by how much the whole JSON is longer than the template, and the new pieces.
    saved = added = 0
    _image_credit = 12 << 20

    def _reference(self, kind: bytes, sequence: Sequence) -> orjson.Fragment:
        needs, runs = self.needs or {}, []
        for pool, first, stop in sequence.runs:
            runs.append(b"%d:%d:%d" % (pool.number, first, stop))
            if needs.get(pool, 0) < stop:
                needs[pool] = stop
        reference = b"\x01%b%b\x01" % (kind, b" ".join(runs))
        self.needs = needs
        self.saved += sequence.size + (len(sequence.places) + 1 if kind == LIST else 2) - len(reference)
        return orjson.Fragment(reference)

    def _unshared(self, walk: Callable[[Any], Any], value: Any) -> tuple[Any, bool, bool]:
        """What `walk` makes of the value, whether it cut something, and whether that was for lack of time."""
        history, was_cut, was_out_of_work = self.history, self.cut, self.out_of_work
        self.history, self.cut, self.out_of_work = None, False, False
        try:
            return walk(value), self.cut, self.out_of_work
        finally:
            self.history, self.cut, self.out_of_work = history, self.cut or was_cut, self.out_of_work or was_out_of_work

    def _numbers(self, items: Any) -> Any:
        if len(items) < MANY_NUMBERS or self.history is None:
            return self.beginning_of_numbers(items, len(items))
        self.history.long_numbers += len(items)
        if self.history.long_numbers <= PLAIN_NUMBERS:
            return self.beginning_of_numbers(items, len(items))
        shelf, count = self.history.ready(self._secrets, self.encoder.limit).numbers, len(items)
        copy = self.ids_and_copy[1] if items is self.ids_and_copy[0] else None
        sequence = shelf.take_copy_of(copy) if copy and shelf else None
        new = items[sequence.count :] if sequence and sequence.count <= count else items
        recorded = self.beginning_of_numbers(new, len(new)) if new else orjson.Fragment(b"[]")
        text = orjson.dumps(recorded) if type(recorded) is orjson.Fragment else b"{"
        if b"{" in text or text.find(b"[", 1) > 0:  # it was cut, or is not flat after all
            return recorded if new is items else self.beginning_of_numbers(items, count)
        # Each source ends in a comma, so that 12 does not match the beginning of 123.
        text, begin, size = text[1:-1] + b"," if new else b"", 0, _PIECE
        if sequence is None or new is items:
            match = shelf.longest_match(text) if shelf else Match()
            sequence, begin, size = shelf.take_continuation(match), match.length, _piece_size(match)
        else:
            self.room -= sequence.size
        self.added += len(text) - begin
        if copy or begin < len(text):
            sequence.copy, sequence.count = copy, count
        while begin < len(text):
            end = text.find(b",", begin + size) + 1 or len(text)
            sequence.add(text[begin:end], text[begin : end - 1])
            begin = end
        reference = self._reference(LIST, sequence)
        shelf.put(sequence)
        return reference

    def _long_text(self, text: str) -> Any:
        if (
            text.startswith(images.BEGINNINGS)
            and self.encoder.takes_image_text
            and (name := self._take(images.from_text, text))
        ):
            return name
        if self.history is None:
            return super()._long_text(text)
        shelf = self.history.ready(self._secrets, self.encoder.limit).texts
        # What is stored has been masked. Where the text begins in the same way, only its end needs masking.
        match = shelf.longest_match(text)
        start = max(match.length - OVERLAP, 0)
        masked = self._unshared(self._text, text[start:])[0]
        if start and not masked.startswith(text[start : match.length]):
            start, masked = 0, self._unshared(self._text, text)[0]
        if not start and masked is not text:
            match = shelf.longest_match(masked)
        sequence, size = shelf.take_continuation(match), _piece_size(match)
        self.room -= start
        for begin in range(match.length - start, len(masked), size):
            sequence.add(source := masked[begin : begin + size], piece := orjson.dumps(source)[1:-1])
            self.added += len(piece)
        reference = self._reference(TEXT, sequence)
        shelf.put(sequence)
        return reference

    def _messages(self, items: Any) -> Any:
        if self.history is None:
            return super()._messages(items)
        history, messages = self.history.ready(self._secrets, self.encoder.limit), list(items)
        earlier = history.chats.take_chat_like(messages) or Sequence()
        known = len(earlier.sources)
        if known <= len(messages) and same(earlier.sources, messages[:known]):
            chat, changed = earlier, list(range(known, len(messages)))
        else:
            chat = Sequence(pool=earlier.pool)
            changed = [at for at, each in enumerate(messages) if at >= known or not same(earlier.sources[at], each)]
        room = self.room
        made, was_cut, is_out_of_work = self._unshared(super()._messages, [messages[at] for at in changed])
        if is_out_of_work:
            history.chats.put(earlier)
            return self._written_out(earlier, len(messages), changed, made)
        recorded = dict(zip(changed, made, strict=True))
        for at in range(len(chat.sources), len(messages)):
            if at not in recorded:
                chat.refer(earlier.sources[at], earlier.places[at])
                continue
            piece = orjson.dumps(recorded[at])
            # One that was cut is walked each time, which marks each payload as cut, and may cut less.
            source = UNEQUAL if was_cut and b"[cut: " in piece else _snapshot_of(messages[at])
            if place := history.messages.get(piece):
                chat.refer(source, place)
            else:
                history.messages[piece] = chat.add(source, piece)
                self.added += len(piece)
        self.room = room - chat.size
        reference = self._reference(LIST, chat)
        history.chats.put(chat)
        return reference

    def _written_out(self, earlier: Sequence, count: int, changed: list[int], made: list[Any]) -> list[Any]:
        """A chat that there was no time to finish."""
        has_mark = type(made[-1]) is str and made[-1].startswith("[cut: ") and made[-1].endswith(" items]")
        recorded = dict(zip(changed, made[:-1] if has_mark else made, strict=False))
        stop = changed[len(recorded)] if len(recorded) < len(changed) else count
        result = [recorded[at] if at in recorded else _piece_at(earlier, at) for at in range(stop)]
        return result + [self._mark(count - stop, "items")] * (stop < count)

    def _take(self, read: Callable[[Any], images.Image | None], value: Any) -> str | None:
        if self._image_credit <= 0:
            self.cut = True
            return _TOO_MANY_IMAGES
        with ignoring(Exception):  # such as a closed image, which is then recorded by its shape
            if image := read(value):
                self._image_credit -= image.size
                self.found_images += (image,)
                self.room -= len(image.name)
                return image.name
        return None

    def _image_fields(self, value: Any) -> Any:
        fields = self.value(arrays.describe_image(value))
        return fields | {"url": url} if type(fields) is dict and (url := self._take(images.from_pil, value)) else fields

    def _bytes(self, value: Any) -> Any:
        return (images.is_image_file(value) and self._take(images.from_bytes, value)) or super()._bytes(value)


def _piece_size(match: Match) -> int:
    return _FINE_PIECE if match.sequence and match.stop < len(match.sequence.sources) else _PIECE


def _piece_at(sequence: Sequence, at: int) -> orjson.Fragment:
    pool, index = sequence.places[at]
    return orjson.Fragment(pool.pieces[index])


def _snapshot_of(message: Any) -> Any:
    with ignoring(Exception):
        return snapshot(message)
    return UNEQUAL
