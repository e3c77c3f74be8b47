"""A record is one line: RS, type, trace id, span id, JSON header, TAB, input, TAB, output, LF."""

from collections.abc import Mapping
from typing import Any

import orjson

from otel_rollout._base.interruptions import reraise_interruption
from otel_rollout._journal import raw
from otel_rollout._journal.damage import DAMAGED_PAYLOAD
from otel_rollout._journal.span_record import dump_json


class RawReader(raw.RawReader):
    """Without `checks_all` a payload is only checked to be text, which spares the shipper parsing every token id."""

    @staticmethod
    def format_record(kind: bytes, ids: bytes, header: Mapping[str, Any]) -> bytes:
        return b"".join((raw.SEPARATOR, kind, ids, dump_json(header), b"\t\t\n"))

    def _is_sound(self, line: bytes, offset: int) -> bool:
        return line.find(b"\0") < 0  # zeros are a block that never reached the disk

    def _read(self, extent: raw.Extent) -> tuple[dict[str, Any], bytes, bytes]:
        header, input, output = self._line_at(extent)[raw.HEADER_AT : -1].split(b"\t", 2)
        return orjson.loads(header), input and self._checked(input, extent), output and self._checked(output, extent)

    def _checked(self, payload: bytes, extent: raw.Extent) -> bytes:
        try:
            if self._checks_all:
                orjson.loads(payload)
            elif not payload.isascii():
                payload.decode()
            # These would break the file that compaction stages the spans in, or be taken for a reference.
            if not (0x09 in payload or 0x0D in payload or 0x1F in payload or 0x01 in payload):
                return payload
        except ValueError as error:
            reraise_interruption(error)
        self._damaged_offsets.add(extent[0])
        return DAMAGED_PAYLOAD
