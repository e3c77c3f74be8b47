"""Decodes token ids in a background thread, each token about once."""

import bisect
import multiprocessing
import multiprocessing.util
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from otel_rollout._base.guard import guarded, warn_once
from otel_rollout._base.interruptions import reraise_interruption

_CHUNK = 256
_OVERLAP = 8
_MAX_QUEUED_TOKENS = 4_000_000


class DecodedText(NamedTuple):
    input: bytes = b""
    output: bytes = b""
    # The output replaces the span's, instead of adding members to it.
    whole: bool = False


class TextCache:
    """The text of one growing token sequence. A turn's prompt repeats the turns before it, so only its end is new."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._ids: list[int] = []
        # Piece i is the text of the tokens from bound i to bound i + 1, as it reads after those before it.
        self._bounds = [0]
        self._pieces: list[str] = []

    def _decode(self, ids: list[int]) -> str:
        if len(ids) > 4 * _OVERLAP:
            time.sleep(0.00005)  # tokenizers hold the GIL; this hands it to the event loop between chunks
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
            end = min(begin + _CHUNK, target)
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


@dataclass
class Job:
    span_id: int
    tokens: int
    decode: Callable[[], DecodedText]
    # Span processors add themselves when the span ends.
    listeners: list[Callable[[DecodedText], None]] = field(default_factory=list)
    submitted: bool = False


class Decoder:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.jobs: dict[int, Job] = {}
        self._queue: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._queued_tokens = 0
        self._thread: threading.Thread | None = None
        self._working = threading.Lock()

    def promise(self, span_id: int, tokens: int, decode: Callable[[], DecodedText]) -> Job | None:
        """Call before the span ends, and `submit` after. None if the decoder is too far behind."""
        if self._queued_tokens > _MAX_QUEUED_TOKENS:
            warn_once("decoder", "the tokenizer cannot keep up, so some spans have their token ids but no text")
            return None
        job = self.jobs[span_id] = Job(span_id, tokens, decode)
        return job

    def submit(self, job: Job) -> None:
        """Safe to repeat."""
        with guarded, self._lock:
            if not job.submitted:
                job.submitted = True
                self._queued_tokens += job.tokens
                self._queue.put(job)
            if not self._working.locked() and (self._thread is None or not self._thread.is_alive()):
                if self._thread is None and multiprocessing.parent_process():  # such a child runs no atexit handler
                    multiprocessing.util.Finalize(None, lambda: self.drain(time.monotonic() + 5), exitpriority=0)
                self._thread = threading.Thread(target=self._work, name="otel_rollout decoder", daemon=True)
                self._thread.start()

    def _work(self) -> None:
        with self._working:  # an interrupted start may be repeated, and two threads must not share a TextCache
            while True:
                self._run(self._queue.get())

    def _run(self, job: Job) -> None:
        text = DecodedText()
        try:
            if job.listeners:
                text = job.decode()
        except Exception as error:
            reraise_interruption(error)
            warn_once("decode", f"the tokenizer raised {type(error).__name__}: such spans keep their ids but no text")
        finally:
            for listener in job.listeners:
                with guarded:
                    listener(text)
            with self._lock:
                self._queued_tokens -= job.tokens
                self.jobs.pop(job.span_id, None)

    def drain(self, deadline: float) -> None:
        waited_for = list(self.jobs)
        while waited_for and time.monotonic() < deadline:
            time.sleep(0.005)
            waited_for = [span_id for span_id in waited_for if span_id in self.jobs]
