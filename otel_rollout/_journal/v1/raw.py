"""Reads a segment that has not been compacted, also while it is being written."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from otel_rollout._base import keys
from otel_rollout._base.interruptions import ignoring, reraise_interruption
from otel_rollout._journal.damage import DAMAGED_PAYLOAD
from otel_rollout._journal.span_record import STATUS_ERROR, STATUS_UNSET, SpanRecord, merge_text, restore_numbers
from otel_rollout._journal.v1 import lines
from otel_rollout._journal.v1.lines import format_record, parse_record

Extent = tuple[int, int]
_TEXT_FOLLOWS = b'{"text_follows"'
_HEADER_AT = 2 + lines.IDS_LENGTH


@dataclass(slots=True)
class Entry:
    """Where one span's records lie. Payloads stay on disk until the span is loaded."""

    ids: bytes
    start: Extent
    end: Extent | None = None
    text: Extent | None = None
    awaits_text: bool = False
    position: int = -1

    @property
    def trace_id(self) -> str:
        return self.ids[:32].decode()


class RawReader:
    """The file stays open from a `scan` until `close`, so compaction may delete it meanwhile. It can be scanned again.

    Without `check_json` a payload is only checked to be text, which spares the shipper parsing every token id.
    """

    def __init__(self, path: Path, check_json: bool = True) -> None:
        self._file: BinaryIO | None = None
        self._check_json = check_json
        self._damaged_offsets: set[int] = set()
        self._offset = 0
        self._ends_mid_record = False
        self._interrupted: dict[bytes, Entry] = {}
        self._awaiting_text: dict[bytes, Entry] = {}
        self.path = path
        self.resource: dict[str, Any] = {}
        self.open: dict[bytes, Entry] = {}
        self.ended: dict[int, Entry] = {}
        self.span_count = 0
        self.text_count = 0
        self.sealed = False

    @property
    def damaged(self) -> int:
        """How many damaged records have been met so far."""
        return len(self._damaged_offsets)

    def _opened(self) -> BinaryIO:
        if self._file is None:
            self._file = open(self.path, "rb", buffering=1 << 16)  # noqa: SIM115
        return self._file

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def __enter__(self) -> "RawReader":
        self.scan()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def scan(self) -> None:
        """Index what was written since the last call."""
        file = self._opened()
        file.seek(self._offset)
        self._ends_mid_record = False
        for line in file:
            if not line.endswith(b"\n"):
                self._ends_mid_record = True
                break
            begin = line.rfind(lines.SEPARATOR)  # anything before it is a torn record
            is_whole = begin >= 0 and line.find(b"\0", begin) < 0  # zeros are a block that never reached the disk
            if begin or not is_whole:
                self._damaged_offsets.add(self._offset)
            if is_whole:
                self._index(line[begin:] if begin else line, (self._offset + begin, len(line) - begin))
            self._offset += len(line)

    def _index(self, line: bytes, extent: Extent) -> None:
        kind, ids = line[1:2], line[2:_HEADER_AT]
        if kind == lines.START:
            self.open[ids] = Entry(ids, extent)
        elif kind == lines.END and (entry := self.open.pop(ids, None) or self._reopen(ids)):
            self._finish(entry, extent)
            if line.startswith(_TEXT_FOLLOWS, _HEADER_AT):
                entry.awaits_text = True
                self._awaiting_text[ids] = entry
        elif kind == lines.INTERRUPTED and (entry := self.open.pop(ids, None)):
            self._finish(entry, extent)
            self._interrupted[ids] = entry
        elif kind == lines.TEXT and (entry := self._awaiting_text.pop(ids, None)):
            entry.text, entry.awaits_text = extent, False
            self.text_count += 1
        elif kind == lines.HEAD:
            with ignoring(ValueError, KeyError, TypeError):
                self.resource = {**parse_record(line)[0]["resource"]}
                return
            self._damaged_offsets.add(extent[0])
        elif kind == lines.SEAL:
            self.sealed = True
        elif kind not in (lines.END, lines.INTERRUPTED, lines.TEXT):
            self._damaged_offsets.add(extent[0])

    def _reopen(self, ids: bytes) -> Entry | None:
        """A real end wins over an interruption, and takes a new position so that it is delivered too."""
        entry = self._interrupted.pop(ids, None)
        if entry:
            self.ended.pop(entry.position, None)
        return entry

    def _finish(self, entry: Entry, extent: Extent) -> None:
        entry.end, entry.position = extent, self.span_count
        self.ended[entry.position] = entry
        self.span_count += 1

    def forget_before(self, position: int) -> None:
        self.ended = {at: entry for at, entry in self.ended.items() if at >= position}

    def _read(self, extent: Extent) -> tuple[dict[str, Any], bytes, bytes]:
        header, input, output = parse_record(os.pread(self._opened().fileno(), extent[1], extent[0]))
        return header, input and self._checked(input, extent), output and self._checked(output, extent)

    def _checked(self, payload: bytes, extent: Extent) -> bytes:
        try:
            if self._check_json:
                orjson.loads(payload)
            elif not payload.isascii():
                payload.decode()
            # These would break the file that compaction stages the spans in.
            if not (0x09 in payload or 0x0D in payload or 0x1F in payload):
                return payload
        except ValueError as error:
            reraise_interruption(error)
        self._damaged_offsets.add(extent[0])
        return DAMAGED_PAYLOAD

    def load(self, entry: Entry) -> SpanRecord | None:
        """None if a record was damaged on disk."""
        try:
            header, input, output = self._read(entry.start)
            end: dict[str, Any] = {}
            if entry.end:
                end, late_input, output = self._read(entry.end)
                input = late_input or input
            if entry.text:
                note, text_input, text = self._read(entry.text)
                input = text_input or input
                output = text if note.get("whole") else merge_text(output, text)
                end["attributes"].update(note.get("attributes", ()))
            attributes = header["attributes"]
            attributes.update(restore_numbers(end.get("attributes", {})))
            if keys.ANNOTATED_NS in attributes:
                restore_numbers(attributes)
            ids = entry.ids.decode()
            bytes.fromhex(ids + header.get("parent", ""))
            return SpanRecord(
                ids[:32],
                ids[32:],
                header.get("parent"),
                end.get("name", header["name"]),
                int(header["time"]),
                int(end["time"]) if entry.end else None,
                attributes,
                self.resource,
                input,
                output,
                end.get("status", STATUS_UNSET),
                end.get("message", ""),
                end.get("events", []),
                end.get("links") or header.get("links", []),
                header.get("span_kind", 0),
                header.get("library", keys.LIBRARY),
                header.get("exported", True),
                entry.position,
                header.get("extras", {}),
            )
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            reraise_interruption(error)
            self._damaged_offsets.add(entry.start[0])
            return None

    def spans(self, trace_ids: set[str] | None = None, include_open: bool = False) -> Iterator[SpanRecord]:
        """Trace by trace."""
        entries = [*self.ended.values(), *(self.open.values() if include_open else ())]
        for entry in sorted(entries, key=lambda entry: entry.ids[:32]):
            if (trace_ids is None or entry.trace_id in trace_ids) and (span := self.load(entry)):
                yield span

    def note_that_writer_is_gone(self) -> None:
        """A last record with no end is then torn, and not just being written."""
        if self._ends_mid_record:
            self._damaged_offsets.add(self._offset)

    def count_damage(self) -> int:
        """Reads every record, where `damaged` knows only those that were needed so far."""
        for _ in self.spans(include_open=True):
            pass
        return self.damaged

    def open_spans(self) -> list[SpanRecord]:
        return [span for entry in self.open.values() if (span := self.load(entry))]

    def interrupted_spans(self) -> list[SpanRecord]:
        return [span for entry in self._interrupted.values() if (span := self.load(entry))]


def close_open_spans(path: Path, writer_file: Path, seal: bool) -> int:
    """End a dead writer's open spans at its last sign of life. Seal only on proof of death: sealed files are moved."""
    last_sign_ns = max(file.stat().st_mtime_ns for file in (path, writer_file) if file == path or file.exists())
    with RawReader(path, check_json=False) as reader:
        if reader.sealed:
            return 0
        spans = reader.open_spans()
    ending = {
        "attributes": {keys.OUTCOME: "interrupted"},
        "status": STATUS_ERROR,
        "message": "interrupted: the process ended before the span did",
    }
    endings = [
        format_record(
            lines.INTERRUPTED,
            (span.trace_id + span.span_id).encode(),
            {"time": max(last_sign_ns, span.start_ns), **ending},
        )
        for span in spans
    ]
    if seal:
        endings.append(format_record(lines.SEAL, lines.NO_IDS, {}))
    # Not created: another shipper may have closed and compacted it just now.
    with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(b"".join(endings))
    return len(spans)
