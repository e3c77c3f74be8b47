"""The records of a raw segment.

A record is one line: RS, type, trace id, span id, JSON header, TAB, input, TAB, output, LF. JSON holds none of these
separators, so a reader finds the next record after a torn one.
"""

from collections.abc import Mapping
from typing import Any

import orjson

from otel_rollout._journal.span_record import dump_json

SEPARATOR = b"\x1e"
HEAD, START, END, TEXT, INTERRUPTED, SEAL = b"H", b"S", b"E", b"T", b"X", b"Z"
IDS_LENGTH = 48
NO_IDS = b"0" * IDS_LENGTH


def format_record(kind: bytes, ids: bytes, header: Mapping[str, Any], input: bytes = b"", output: bytes = b"") -> bytes:
    return b"".join((SEPARATOR, kind, ids, dump_json(header), b"\t", input, b"\t", output, b"\n"))


def parse_record(line: bytes) -> tuple[dict[str, Any], bytes, bytes]:
    header_end = line.index(b"\t")
    input_end = line.index(b"\t", header_end + 1)
    header = orjson.loads(line[2 + IDS_LENGTH : header_end])
    return header, line[header_end + 1 : input_end], line[input_end + 1 : -1]
