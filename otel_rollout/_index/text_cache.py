"""Decodes a growing sequence of token ids, each token about once."""

import bisect
import time
from typing import Any

_CHUNK = 256
_OVERLAP = 8


def special_tokens(tokenizer: Any) -> tuple[str, ...]:
    found = getattr(tokenizer, "all_special_tokens", None)
    return tuple(map(str, found)) if isinstance(found, list) else ()


class TokenTexts(dict[int, str]):
    """The text that each token has by itself, decoded when it is first asked for."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def __missing__(self, token_id: int) -> str:
        self[token_id] = text = str(self.tokenizer.decode([token_id]))
        return text


class TextCache:
    """The text of one growing token sequence. A turn's prompt repeats the turns before it, so only its end is new."""

    def __init__(self, tokenizer: Any, beside_training: bool = True) -> None:
        """Tokenizers hold the GIL. So `beside_training` it decodes in chunks, and lets the event loop run between."""
        self.tokenizer = tokenizer
        self._beside_training = beside_training
        self._special_tokens: tuple[str, ...] | None = None
        self._ids: list[int] = []
        # Piece i is the text of the tokens from bound i to bound i + 1, as it reads after those before it.
        self._bounds = [0]
        self._pieces: list[str] = []

    def special_tokens_in(self, texts: list[str]) -> list[str]:
        if self._special_tokens is None:
            self._special_tokens = special_tokens(self.tokenizer)
        return [token for token in self._special_tokens if any(token in text for text in texts)]

    def _decode(self, ids: list[int]) -> str:
        if self._beside_training and len(ids) > 4 * _OVERLAP:
            time.sleep(0.00005)
        return str(self.tokenizer.decode(ids))

    def text(self, ids: list[int], begin: int = 0, end: int | None = None) -> str:
        """What `decode(ids[begin:end])` gives."""
        end = len(ids) if end is None else end
        if end - begin <= 4 * _OVERLAP:
            return self._decode(ids[begin:end])
        self._keep_shared_prefix(ids, end)
        # The head is decoded alone: some tokenizers drop a leading space.
        head_end = begin + _OVERLAP if begin else 0
        if not (self._extend(ids, head_end) and self._extend(ids, end)):
            return self._decode(ids[begin:end])
        first, last = bisect.bisect_left(self._bounds, head_end), bisect.bisect_right(self._bounds, end) - 1
        tail = self._continuation(ids, self._bounds[last], end) if first <= last else None
        if tail is None:
            return self._decode(ids[begin:end])
        head = self._decode(ids[begin : self._bounds[first]]) if begin else ""
        return head + "".join(self._pieces[first:last]) + tail

    def _keep_shared_prefix(self, ids: list[int], end: int) -> None:
        shared = min(end, len(self._ids))
        if self._ids[:shared] == ids[:shared]:
            return
        kept = 0
        while self._ids[(part := slice(*self._bounds[kept : kept + 2]))] == ids[part]:
            kept += 1
        del self._ids[self._bounds[kept] :], self._bounds[kept + 1 :], self._pieces[kept:]

    def _continuation(self, ids: list[int], begin: int, end: int) -> str | None:
        """None if the new tokens change the text before them, as they may when a tokenizer tidies spaces."""
        if begin == end:
            return ""
        context = max(begin - _OVERLAP, 0)
        before = self._decode(ids[context:begin]) if begin else ""
        after = self._decode(ids[context:end])
        return after[len(before) :] if after.startswith(before) else None

    def _extend(self, ids: list[int], target: int) -> bool:
        while (begin := len(self._ids)) < target:
            end = min(begin + _CHUNK, target) if self._beside_training else target
            # A bound must not fall inside a character that spans several tokens.
            shortest = max(begin, end - 4)
            while end > shortest and self._decode(ids[max(end - 4, 0) : end]).endswith("\ufffd"):
                end -= 1
            if end == begin:
                break
            if (piece := self._continuation(ids, begin, end)) is None:
                return False
            self._ids += ids[begin:end]
            self._bounds.append(end)
            self._pieces.append(piece)
        return True
