"""Reads records, and the pieces that their payloads refer to."""

from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson

from otel_rollout._journal import raw
from otel_rollout._journal.damage import DAMAGED_PAYLOAD
from otel_rollout._journal.span_record import SpanRecord, dump_json
from otel_rollout._journal.v2 import lines
from otel_rollout._payload.pieces import references, runs_of

_MAX_KEPT_BYTES = 32 << 20
_MARK = 1


class RawReader(raw.RawReader):
    """With `checks_all` a scan finds all damage. Otherwise a payload is checked when it is read."""

    def __init__(self, path: Path, checks_all: bool = True) -> None:
        super().__init__(path, checks_all)
        # For each pool: the offset and length of each piece's record. Both are 0 for one that is missing.
        self._extents: dict[int, array[int]] = {}
        self._kept: dict[int, list[bytes | None]] = {}
        self._kept_bytes = 0
        self._bad_bodies: set[int] = set()

    @staticmethod
    def format_record(kind: bytes, ids: bytes, header: Mapping[str, Any]) -> bytes:
        return lines.format_record(kind + ids + dump_json(header))

    def _is_sound(self, line: bytes, offset: int) -> bool:
        has_sound_head, has_sound_body = lines.check(line, self._checks_all)
        if has_sound_head and not has_sound_body:
            self._damaged_offsets.add(offset)
            self._bad_bodies.add(offset)
        return has_sound_head

    def close(self) -> None:
        self._kept, self._kept_bytes = {}, 0
        super().close()

    def _index_other(self, line: bytes, extent: raw.Extent) -> None:
        if line[1:2] == raw.PIECE:
            pool, at = int(line[2:34]), 2 * int(line[34 : raw.HEADER_AT])
            extents = self._extents.get(pool) or self._extents.setdefault(pool, array("q"))
            if at >= len(extents):
                extents.extend((0,) * (at - len(extents)) + extent)
            elif not extents[at + 1]:
                extents[at], extents[at + 1] = extent
        elif line[1:2] == raw.IMAGE:
            self.text_count += 1  # the background thread is at work
        else:
            super()._index_other(line, extent)

    def _sound_line_at(self, extent: raw.Extent) -> tuple[bytes, bool]:
        line = self._line_at(extent)
        if extent[0] not in self._bad_bodies and (self._checks_all or lines.check(line, True)[1]):
            return line, True
        self._damaged_offsets.add(extent[0])
        return line, False

    def _read(self, extent: raw.Extent) -> tuple[dict[str, Any], bytes, bytes]:
        line, is_sound = self._sound_line_at(extent)
        if is_sound:
            head, input, output = lines.split_record(line)
        else:
            head = line.partition(b"\t")[0]
            input, output = (DAMAGED_PAYLOAD, b"") if head[1:2] == raw.START else (b"", DAMAGED_PAYLOAD)
        return orjson.loads(head[raw.HEADER_AT :]), input, output

    def _add_pieces(self, span: SpanRecord) -> None:
        if _MARK in span.input or _MARK in span.output:
            if self._kept_bytes > _MAX_KEPT_BYTES:
                self._kept, self._kept_bytes = {}, 0
            found = references(span.input) + references(span.output)
            span.pieces = {pool: self._pieces(pool, stop) for each in found for pool, _, stop in runs_of(each)}

    def _pieces(self, pool: int, stop: int) -> list[bytes | None]:
        kept, extents = self._kept.setdefault(pool, []), self._extents.get(pool, ())
        for at in range(2 * len(kept), 2 * stop, 2):
            piece = None
            # A missing record was counted when the scan passed over what is left of it.
            if at < len(extents) and extents[at + 1]:
                line, is_sound = self._sound_line_at((extents[at], extents[at + 1]))
                piece = lines.split_record(line)[1] if is_sound else None
                self._kept_bytes += len(line)
            kept.append(piece)
        return kept
