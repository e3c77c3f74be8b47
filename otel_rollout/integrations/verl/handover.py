"""What the trainer and its workers tell each other about rollouts, beside the batches and never in them.

A key of ours in a batch would be missing from an untraced worker's chunk or from a cached batch, and verl refuses to
join those. So the trainer calls its workers: with each row's number before they generate, and for the refs after.
"""

import asyncio
import contextvars
import copy
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from otel_rollout._base.interruptions import ignoring

# The first call also waits for the workers to start, as generating would.
_START_TIMEOUT_S = 120
_TIMEOUT_S = 10
_REMEMBERED_CHUNKS = 256
_REMEMBERED_ROWS = 100_000
# Object columns that verl moves about by reference. The second is for a union that takes the other side's prompts.
_ANCHOR_COLUMNS = ("raw_prompt", "tool_rewards")


class Mark(NamedTuple):
    ref: str
    # What the rollout recorded itself.
    reward: float | None


def _remember(memory: dict[Any, Any], key: Any, value: Any, limit: int) -> None:
    memory[key] = value
    if len(memory) > limit:
        memory.pop(next(iter(memory)), None)


# In a worker.


@dataclass
class Chunk:
    """The rows that v0's manager gives one worker in one call."""

    name: str
    numbers: list[int]
    # True if the trainer will use these rows in the step after the one that they name.
    ahead: bool = False
    # verl's description of each row, by which a rollout finds its position.
    trajectories: list[Any] = field(default_factory=list)
    marks: dict[int, tuple[str, float | None]] = field(default_factory=dict)
    claimed: bool = False


_chunks: dict[str, Chunk] = {}
_queued_marks: dict[str, tuple[str, float | None]] = {}
current_chunk: contextvars.ContextVar[Chunk | None] = contextvars.ContextVar("verl chunk", default=None)


def expect_chunk(ticket: str, name: str, numbers: list[int], ahead: bool = False) -> None:
    twins = [chunk for chunk in _chunks.values() if chunk.name == name and not chunk.claimed]
    for twin in twins:  # two calls at once with the same rows cannot be told apart, so neither is marked
        twin.name = ""
    _remember(_chunks, ticket, Chunk("" if twins else name, numbers, ahead), _REMEMBERED_CHUNKS)


def claim_chunk(name: str) -> Chunk | None:
    chunk = next((chunk for chunk in _chunks.values() if chunk.name == name and not chunk.claimed), None)
    if chunk:
        chunk.claimed = True
    return chunk


def give_chunk_marks(ticket: str) -> dict[int, tuple[str, float | None]]:
    return _chunks.pop(ticket).marks if ticket in _chunks else {}


def mark_queued(key: str, mark: Mark) -> None:
    """v1 gives each row a new key, also one that it replays from a cache."""
    _remember(_queued_marks, key, (*mark,), _REMEMBERED_ROWS)


def is_streaming(worker: Any) -> bool:
    """Under the fully async trainer, a chunk is one group, and nobody knows yet which step will use it."""
    return "async_training" in getattr(worker, "config", ())


def give_queued_marks(keys: list[str], forget: bool) -> dict[str, tuple[str, float | None]]:
    read = _queued_marks.pop if forget else _queued_marks.get
    return {key: mark for key in keys if (mark := read(key, None))}


# In the trainer.

queue_managers: "weakref.WeakSet[Any]" = weakref.WeakSet()
# By the id of an object that only that row holds. A batch loaded from a cache is made of other objects.
_rows: dict[int, tuple[object, Mark]] = {}


def _call(worker: Any, function: str, *arguments: Any) -> Any:
    """A future, or None. A worker without this package, or with tracing off, answers None."""
    module = __name__

    # Ray pickles this by value, so it must name nothing of ours.
    def call(actor: Any) -> Any:
        import sys

        found = getattr(sys.modules.get(module), function, None)
        return found and found(*arguments)

    with ignoring(Exception):
        return worker.__ray_call__.remote(call)
    return None


async def _ask(workers: Sequence[Any], function: str, arguments: Sequence[tuple[Any, ...]], timeout_s: float) -> Any:
    async def answer(future: Any) -> Any:
        with ignoring(Exception):  # a dead worker is for verl to report
            return await future

    calls = (_call(worker, function, *given) for worker, given in zip(workers, arguments, strict=True))
    tasks = [asyncio.ensure_future(answer(future)) for future in calls]
    try:
        await asyncio.wait(tasks, timeout=timeout_s)
        return [task.result() if task.done() else None for task in tasks]
    finally:
        for task in tasks:
            task.cancel()


class Dispatch:
    """One call of v0's manager."""

    def __init__(self, workers: Sequence[Any], ticket: str, chunks: Sequence[tuple[str, list[int], bool]]) -> None:
        self._workers = workers
        self._tickets = [(f"{ticket}/{place}",) for place in range(len(workers))]
        self._chunks = chunks

    async def announce(self) -> None:
        arguments = [ticket + chunk for ticket, chunk in zip(self._tickets, self._chunks, strict=True)]
        await _ask(self._workers, "expect_chunk", arguments, _START_TIMEOUT_S)

    def withdraw(self) -> None:
        for worker, ticket in zip(self._workers, self._tickets, strict=True):
            _call(worker, "give_chunk_marks", *ticket)

    async def collect(self, output: Any) -> None:
        answers = await _ask(self._workers, "give_chunk_marks", self._tickets, _TIMEOUT_S)
        marks = [
            (answer or {}).get(row)
            for answer, (_, numbers, _) in zip(answers, self._chunks, strict=True)
            for row in range(len(numbers))
        ]
        forget_unused_rows()
        if len(marks) == len(output):
            anchor(output, [mark and Mark(*mark) for mark in marks])


def _anchor_columns(batch: Any) -> list[Any]:
    columns = (batch.non_tensor_batch.get(name) for name in _ANCHOR_COLUMNS)
    return [column for column in columns if column is not None and column.dtype == object and column.ndim == 1]


def anchor(batch: Any, marks: Sequence[Mark | None]) -> None:
    for column in _anchor_columns(batch):
        for row, mark in enumerate(marks):
            # A group's rows share one prompt, so each gets an equal copy of its own.
            if mark and (own := copy.copy(column[row])) is not column[row]:
                column[row] = own
                _remember(_rows, id(own), (column[row], mark), 2 * _REMEMBERED_ROWS)


def forget_unused_rows() -> None:
    """A list cannot be referred to weakly, and a prompt may hold images."""
    entries = {0: ([], None), **_rows}
    counts = {key: sys.getrefcount(entry[0]) for key, entry in entries.items()}
    for key, count in counts.items():
        if count <= counts[0]:
            _rows.pop(key, None)


def marks_of(batch: Any, forget: bool) -> list[Mark | None]:
    """Forgotten rows are not marked again if a later step reuses them."""
    found: dict[int, Mark] = {}
    ids = [(row, id(cell)) for column in _anchor_columns(batch) for row, cell in enumerate(column)]
    for row, key in ids:
        if entry := _rows.get(key):
            found.setdefault(row, entry[1])
    for _, key in ids if forget else ():
        _rows.pop(key, None)
    return [found.get(row) for row in range(len(batch))]


def queued_marks(keys: Sequence[str], forget: bool, workers: Sequence[Any] = ()) -> list[Mark | None]:
    import ray

    workers = workers or [worker for manager in queue_managers for worker in manager.agent_loop_workers]
    futures = [future for worker in workers if (future := _call(worker, "give_queued_marks", list(keys), forget))]
    found: dict[str, Any] = {}
    for future in ray.wait(futures, num_returns=len(futures), timeout=_TIMEOUT_S)[0] if futures else ():
        with ignoring(Exception):
            found |= ray.get(future) or {}
    return [Mark(*found[key]) if key in found else None for key in keys]
