"""A host's images: one file for each content, which holds its base64 text under gzip."""

import gzip
import os
import zlib
from pathlib import Path

from otel_rollout._base.interruptions import ignoring, reraise_interruption
from otel_rollout._base.log import warn_once
from otel_rollout._journal.files import make_folder, names_in, scratch_path
from otel_rollout._journal.layout import HostDir
from otel_rollout._payload.images import NAME_PATTERN, NAME_START, Image

_MAX_KEPT_BYTES = 32 << 20


def image_files(host: HostDir) -> list[Path]:
    return [host.images / name for name in names_in(host.images)]


def store_image(host: HostDir, image: Image) -> None:
    """A file's time is that of its last use, since the oldest are given up for space."""
    path = host.images / f"{image.digest}.gz"
    with ignoring(FileNotFoundError):
        os.utime(path)
        return
    data, draft = gzip.compress(image.encode(), compresslevel=1), scratch_path(path)
    if os.access(host.path, os.F_OK):  # a run that is being deleted must not be made again in part
        make_folder(host.images)
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class ImageReader:
    """Puts images back in place of their names. The name stays if the file is missing or damaged."""

    def __init__(self, *hosts: HostDir) -> None:
        self._hosts = hosts
        self._kept: dict[bytes, bytes] = {}

    def complete(self, json: bytes, room: float = float("inf")) -> bytes:
        """If not all fit in `room` bytes, the last ones are chosen: a chat's newest image is the one in question."""
        if json.find(NAME_START) < 0:
            return json
        parts, room = NAME_PATTERN.split(json), room - len(json)
        for at in reversed(range(1, len(parts), 2)):
            text = self._text_of(parts[at]) if room > 0 else b""
            room -= len(text or b"")
            parts[at] = b"%b%b]" % (NAME_START, parts[at]) if text is None else text if room > 0 else b"[cut: image]"
        return b"".join(parts)

    def _text_of(self, digest: bytes) -> bytes | None:
        if digest not in self._kept:
            if sum(map(len, self._kept.values())) > _MAX_KEPT_BYTES:
                self._kept = {}
            for path in (host.images / f"{digest.decode()}.gz" for host in self._hosts):
                try:
                    with ignoring(FileNotFoundError):
                        self._kept[digest] = gzip.decompress(path.read_bytes() or b"empty")
                        break
                except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                    reraise_interruption(error)
                    warn_once(f"damaged {path}", f"{path} is damaged, so that image is left out")
        return self._kept.get(digest)
