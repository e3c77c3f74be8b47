"""Messages for the user. They go through the `otel_rollout` logger, which prints to stderr by default."""

import logging
import os
import sys
import zlib

from otel_rollout._base.hidden_characters import HIDDEN_CHARACTER
from otel_rollout._base.interruptions import ignoring

TOLD_VARIABLE = "_OTEL_ROLLOUT_TOLD"
DEBUG_VARIABLE = "OTEL_ROLLOUT_DEBUG"
TRUE_WORDS = ("true", "1", "yes", "on")

told_topics: set[str] = set()


class _DefaultHandler(logging.Handler):
    """Prints to the current stderr, unless one of the program's own handlers will show the message there."""

    def emit(self, record: logging.LogRecord) -> None:
        # Not StreamHandler, which swallows a signal handler's exception.
        with ignoring(Exception):  # stderr may be closed or missing
            if not any(
                _shows(handler, record) for handler in logging.root.handlers * logger.propagate + logger.handlers
            ):
                sys.stderr.write(f"otel_rollout: {self.format(record)}\n")
                sys.stderr.flush()


def _shows(handler: logging.Handler, record: logging.LogRecord) -> bool:
    return getattr(handler, "stream", None) is sys.stderr and record.levelno >= handler.level


logger = logging.getLogger("otel_rollout")
if not logger.handlers:
    logger.addHandler(_DefaultHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def is_debugging() -> bool:
    return os.environ.get(DEBUG_VARIABLE, "").strip().lower() in TRUE_WORDS or logger.level == logging.DEBUG


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey or hide instead of showing."""
    if text.isascii() and text.isprintable():
        return text
    return HIDDEN_CHARACTER.sub(lambda match: ascii(match.group())[1:-1], text)


def _log(level: int, message: str, error: BaseException | None = None) -> None:
    with ignoring(Exception):  # the program's own handlers and filters
        text = printable(" ".join(message.splitlines()))
        logger.log(level, text, exc_info=error if error is not None and is_debugging() else None)


def inform(message: str) -> None:
    _log(logging.INFO, message)


def warn(message: str) -> None:
    _log(logging.WARNING, message)


def warn_once(topic: str, message: str) -> None:
    """When debugging, it adds the traceback of the exception that is being handled."""
    if topic not in told_topics:
        told_topics.add(topic)
        _log(logging.WARNING, message, sys.exc_info()[1])


def warn_once_per_job(message: str) -> None:
    """For faults of the set-up, which each child process and Ray worker would find again."""
    told = os.environ.get(TOLD_VARIABLE, "")
    mark = f"{zlib.crc32(ascii(message).encode()):08x},"
    if mark not in told:
        os.environ[TOLD_VARIABLE] = told + mark
        _log(logging.WARNING, message, sys.exc_info()[1])
