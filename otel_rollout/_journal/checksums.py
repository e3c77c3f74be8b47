"""Writes Parquet files that carry their own checksum, and checks them. DuckDB would read a flipped bit as data."""

import os
import zlib
from pathlib import Path

# In the file's footer, followed by two CRC-32 in hex: of the whole file, and of all but the payloads' columns.
_LABEL = b"crc32:"
_BLANK = b"0" * 16

FOOTER_OPTION = f"KV_METADATA {{otel_rollout: '{(_LABEL + _BLANK).decode()}'}}"


def _place_in(data: bytearray) -> int | None:
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    at = data.rfind(_LABEL, max(footer, 0))
    return None if at < 0 else at + len(_LABEL)


def _crc(data: bytearray) -> bytes:
    return b"%08x" % zlib.crc32(data)


def _without(data: bytearray, ranges: list[tuple[int, int]]) -> bytearray:
    for start, size in sorted(ranges, reverse=True):
        del data[start : start + size]
    return data


def seal(path: Path, payload_ranges: list[tuple[int, int]]) -> None:
    """Fills in the checksums of a file that was written with FOOTER_OPTION, and gets it onto the disk."""
    with open(path, "r+b") as file:
        data = bytearray(file.read())
        at = _place_in(data)
        assert at is not None
        file.seek(at)
        file.write(_crc(data) + _crc(_without(data, payload_ranges)))
        file.flush()
        os.fsync(file.fileno())


def is_sound(path: Path, payload_ranges: list[tuple[int, int]] | None = None, is_sealed: bool = False) -> bool:
    """With `payload_ranges`, those bytes are not checked. A file with no checksum passes, unless it `is_sealed`."""
    with open(path, "rb") as file:  # into place, since a copy would take as long as the check
        file.readinto(data := bytearray(os.fstat(file.fileno()).st_size))
    if (at := _place_in(data)) is None:
        return not is_sealed
    stored, data[at : at + 16] = bytes(data[at : at + 16]), _BLANK
    if payload_ranges is None:
        return _crc(data) == stored[:8]
    return _crc(_without(data, payload_ranges)) == stored[8:]
