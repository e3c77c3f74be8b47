"""The shipper has no stderr. It leaves notices in the run, and a training process prints each once."""

import contextlib
import hashlib
import re

from otel_rollout._guard import say
from otel_rollout._journal.files import names_in, read_json, write_json
from otel_rollout._journal.layout import HostDir
from otel_rollout._payload.secrets import redact

_MAX_NOTICES = 50


def post(host: HostDir, message: str) -> None:
    # Messages that differ only in ids and counts are one notice.
    topic = hashlib.sha256(re.sub(r"\b[0-9a-fx]{5,}\b|\d{1,2}\b(?<!\d{3})", "", message).encode()).hexdigest()[:12]
    with contextlib.suppress(OSError):
        posted = names_in(host.notices)
        if len(posted) < _MAX_NOTICES and not any(name.startswith(topic) for name in posted):
            write_json(host.notices / f"{topic}.new", {"message": redact(message)})


def claim(host: HostDir) -> list[str]:
    messages = []
    for name in names_in(host.notices):
        if name.endswith(".new"):
            with contextlib.suppress(OSError):  # another process was first
                told = (host.notices / name).rename((host.notices / name).with_suffix(".told"))
                messages.append(read_json(told).get("message", ""))
    return messages


def relay(host: HostDir) -> None:
    for message in claim(host):
        say(message)


def all_notices(host: HostDir) -> list[str]:
    return [text for name in names_in(host.notices) if (text := read_json(host.notices / name).get("message"))]
