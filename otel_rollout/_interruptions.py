"""Tells an exception that merely passed through our code from one that our code caused.

A signal handler runs between any two instructions of the main thread, and a thread-based timeout is thrown into its
thread in the same way. What they raise is meant for the program, so no `except` of ours may keep it.
"""

import dis
import functools
import inspect
import signal
import traceback
from types import CodeType, FrameType, TracebackType
from typing import Any

_RAISING_OPCODES = (dis.opmap["RAISE_VARARGS"], dis.opmap["RERAISE"])


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not inspect.isroutine(handler):
        handler = inspect.getattr_static(type(handler), "__call__", None)
    return getattr(handler, "__code__", None)


def _was_given_its_callers_frame(frame: FrameType, caller: FrameType) -> bool:
    """Python hands a signal handler the frame that it interrupts. This finds one that has uninstalled itself."""
    arguments = inspect.getargvalues(frame)
    values = [arguments.locals.get(name) for name in arguments.args]
    if type(rest := arguments.locals.get(arguments.varargs or "")) is tuple:
        values += rest
    return any(value is caller for value in values)


def _came_from_a_signal_handler(frames: list[FrameType]) -> bool:
    if len(frames) < 2:
        return False
    handlers = {_code_of(handler) for handler in map(signal.getsignal, range(1, signal.NSIG)) if callable(handler)}
    return any(
        frame.f_code in handlers or _was_given_its_callers_frame(frame, caller)
        for caller, frame in zip(frames, frames[1:], strict=False)  # noqa: RUF007
    )


def _was_thrown_into_the_thread(error: BaseException, trace: TracebackType) -> bool:
    """PyThreadState_SetAsyncExc takes a class, so its exception has no arguments and no `raise` behind it."""
    kind = type(error)
    if error.args or (kind.__module__ in ("builtins", "_queue") and kind is not TimeoutError):
        return False
    while trace.tb_next:
        trace = trace.tb_next
    return trace.tb_frame.f_code.co_code[trace.tb_lasti] not in _RAISING_OPCODES


def is_interruption(error: BaseException) -> bool:
    """True for Ctrl-C, cancellation, exit, and anything that a signal handler or another thread raised here."""
    if not isinstance(error, Exception):
        return True
    if (trace := error.__traceback__) is None or isinstance(error, RecursionError):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(trace)]
    return _came_from_a_signal_handler(frames) or _was_thrown_into_the_thread(error, trace)


def reraise_interruption(error: BaseException) -> None:
    """The first line of every `except` block that runs in a training process and does not raise again."""
    if is_interruption(error):
        raise error
    # C libraries such as orjson wrap what a callback raised.
    if error.__cause__ is not None and is_interruption(error.__cause__):
        raise error.__cause__


class ignoring:
    """contextlib.suppress, except that interruptions pass."""

    __slots__ = ("_kinds",)

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, self._kinds) and not is_interruption(error)
