"""The views that take the message model to fill: `messages`, `flags` and `_texts`. Each is made when first named."""

import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Protocol

from otel_rollout._journal.layout import RunDir, Segment
from otel_rollout._journal.span_record import SpanRecord
from otel_rollout._journal.sql import literal
from otel_rollout._messages import message_row
from otel_rollout.analysis import _rollout_texts, _views
from otel_rollout.analysis._cache import CachedTable, Part
from otel_rollout.analysis._trace import Trace

Row = dict[str, Any]
NAMES = ("messages", "flags", "_texts")
_TRACES_PER_READ = 2000
_MESSAGE_COLUMNS = {"trace_id": "VARCHAR", "span_id": "VARCHAR", "thread": "BIGINT", "position": "BIGINT"}
_MESSAGE_COLUMNS |= dict.fromkeys(("source", "role", "text", "reasoning", "tool_calls"), "VARCHAR")

# A root's output lacks the calls that other processes made, or that came after its end.
_TRACES = """
    SELECT trace_id, any_value(segment) FILTER (kind = 'rollout') AS home, list(DISTINCT segment) AS segments,
           list_sort(list(DISTINCT tool_name) FILTER (kind = 'tool' AND tool_name IS NOT NULL)) AS tools,
           hash(count(*), count(end_ns)) AS state,
           count(DISTINCT regexp_replace(segment, '-[0-9]+$', '')) FILTER (kind IN ('rollout', 'llm')) = 1
               AND count(end_ns) = count(*)
               AND max(end_ns) FILTER (kind = 'rollout') >= max(end_ns) FILTER (kind IN ('rollout', 'llm')) AS is_whole
    FROM _with_kinds WHERE group_id IS NOT NULL AND kind IS DISTINCT FROM 'annotation'
    GROUP BY trace_id HAVING home IS NOT NULL
"""


class Reader(Protocol):
    run_dir: RunDir

    def query(self, query: str) -> list[Row]: ...

    def segment(self, name: str) -> Segment: ...

    def size_of(self, segment: str) -> int: ...

    def roots_in(self, segment: str) -> list[SpanRecord]: ...

    def traces_in(self, segments: Collection[str], trace_ids: set[str], images: bool = False) -> Iterator[Trace]: ...


def message_rows(trace: Trace) -> Iterator[Row]:
    """Each message once. `position` counts from 0 within its thread, and `tool_calls` is JSON text or None."""
    for thread in trace.threads:
        for position, (span_id, message) in enumerate(zip(thread.span_ids, thread.messages, strict=True)):
            row = message_row(message)
            row["tool_calls"] = row["tool_calls"] and json.dumps(row["tool_calls"], ensure_ascii=False)
            place = {"span_id": span_id, "thread": thread.number, "position": position, "source": thread.source}
            yield {"trace_id": trace.trace_id, **place, **row}


class TranscriptViews:
    def __init__(self, reader: Reader, scratch: Path) -> None:
        self._reader = reader
        self._texts = CachedTable("texts", _rollout_texts.COLUMNS, reader.run_dir.cache, scratch)
        self._messages = CachedTable("messages", _MESSAGE_COLUMNS, reader.run_dir.cache, scratch)
        # Told how many rollouts have been read, and how many there are to read.
        self.on_progress: Callable[[int, int], None] = lambda done, total: None

    def parts(self) -> list[Part]:
        self._reader.query(f"CREATE TABLE IF NOT EXISTS _traces AS {_TRACES}")
        parts = []
        for row in self._reader.query("""
            SELECT home, count(*) AS rollouts, bit_xor(hash(trace_id, state)) AS state,
                   list_sort(list_distinct(flatten(list(segments)))) AS segments
            FROM _traces GROUP BY home ORDER BY home"""):
            sizes = list(map(self._reader.size_of, row["segments"]))
            parts.append(Part(row["home"], f"{row['state']} {sizes}", row["rollouts"]))
        return parts

    def unread_rollouts(self) -> int:
        return sum(part.rollouts for part in self._texts.missing(self.parts()))

    def sql_of(self, name: str) -> str:
        if name == "flags":
            return _views.FLAGS
        if name == "_texts":
            return self._filled(self._texts, self._text_rows)
        return f"""
            SELECT said.*, step, sample_index, rollout_n, validate, {_views.SERIES}
            FROM ({self._filled(self._messages, self.message_rows)}) said
            JOIN (FROM _all WHERE kind = 'rollout') root USING (trace_id)
            ORDER BY root.start_ns, trace_id, thread, said.position"""

    def message_files(self, parts: list[Part]) -> Iterator[Path]:
        """The `messages` view part by part, for a search that shows its first hits early."""
        return self._messages.files(parts, lambda part: self.message_rows(self._rollouts_of(part)))

    def _rollouts_of(self, part: Part) -> list[Row]:
        return self._reader.query(f"FROM _traces WHERE home = {literal(part.segment)}")

    def _filled(self, table: CachedTable, rows_of: Callable[[list[Row]], Iterator[Row]]) -> str:
        parts = self.parts()
        done, total = 0, sum(part.rollouts for part in table.missing(parts))

        def rows(part: Part) -> Iterator[Row]:
            nonlocal done
            yield from rows_of(self._rollouts_of(part))
            self.on_progress(done := done + part.rollouts, max(total, done))

        return table.query(parts, rows)

    def _whole_traces(self, rollouts: list[Row]) -> Iterator[Trace]:
        for begin in range(0, len(rollouts), _TRACES_PER_READ):
            some = rollouts[begin : begin + _TRACES_PER_READ]
            segments = {name for row in some for name in row["segments"]}
            yield from self._reader.traces_in(segments, {row["trace_id"] for row in some})

    def message_rows(self, rollouts: list[Row]) -> Iterator[Row]:
        return (row for trace in self._whole_traces(rollouts) for row in message_rows(trace))

    def _text_rows(self, rollouts: list[Row]) -> Iterator[Row]:
        left, home = {row["trace_id"]: row for row in rollouts}, rollouts[0]["home"]
        # The first release's roots may hold a judge's conversation.
        for root in self._reader.roots_in(home) if self._reader.segment(home).format > 1 else ():
            known = left.get(root.trace_id)
            if known and known["is_whole"] and (row := _rollout_texts.row_of_root(root, known["tools"] or ())):
                del left[root.trace_id]
                yield row
        for trace in self._whole_traces(list(left.values())):
            yield _rollout_texts.row_of_trace(trace, left[trace.trace_id]["tools"] or ())
