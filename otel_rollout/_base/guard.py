"""The one guard around our own code, and the one way to tell the user something."""

import os
import re
import sys
import traceback
import zlib
from collections import Counter
from types import TracebackType

from otel_rollout._base.interruptions import ignoring, is_interruption, reraise_interruption

TOLD_VARIABLE = "_OTEL_ROLLOUT_TOLD"

internal_errors: Counter[str] = Counter()
_told: set[str] = set()
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], text)


def say(message: str) -> None:
    with ignoring(Exception):  # stderr may be closed or missing
        sys.stderr.write(f"otel_rollout: {printable(' '.join(message.splitlines()))}\n")
        sys.stderr.flush()


def warn_once(topic: str, message: str) -> None:
    if topic not in _told:
        _told.add(topic)
        say(message)


def warn_once_per_job(message: str) -> None:
    """For faults of the set-up, which each child process and Ray worker would find again."""
    told = os.environ.get(TOLD_VARIABLE, "")
    mark = f"{zlib.crc32(ascii(message).encode()):08x},"
    if mark not in told:
        os.environ[TOLD_VARIABLE] = told + mark
        say(message)


class _Guard:
    """Keeps an error in our code from reaching training. Interruptions, such as Ctrl-C or a timeout, pass through."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if error is None:
            return False
        # Near the recursion limit even the report can fail, and that must not reach training either.
        try:
            if is_interruption(error):
                return False
            *_, (frame, line) = traceback.walk_tb(trace)
            place = f"{type(error).__name__} at {os.path.basename(frame.f_code.co_filename)}:{line}"
            internal_errors[place] += 1
            warn_once(place, f"internal error, training is not affected: {place}: {str(error)[:300]}")
        except RecursionError:
            internal_errors["unreported"] += 1
        except Exception as again:
            reraise_interruption(again)
            internal_errors["unreported"] += 1
        return isinstance(error, Exception)


guarded = _Guard()
