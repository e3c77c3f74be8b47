"""The guard around our own code, which keeps our errors from reaching training."""

import os
import traceback
from collections import Counter
from types import TracebackType

from otel_rollout._base.interruptions import is_interruption, reraise_interruption
from otel_rollout._base.log import DEBUG_VARIABLE, is_debugging, warn_once

internal_errors: Counter[str] = Counter()


class _Guard:
    """Keeps an error in our code from reaching training. Interruptions, such as Ctrl-C or a timeout, pass through."""

    # Any call that does nothing will do, and a built-in's is the cheapest.
    __enter__ = int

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
            hint = "" if is_debugging() else f" ({DEBUG_VARIABLE}=true shows the traceback)"
            warn_once(place, f"internal error, training is not affected: {place}: {str(error)[:300]}{hint}")
        except RecursionError:
            internal_errors["unreported"] += 1
        except Exception as again:
            reraise_interruption(again)
            internal_errors["unreported"] += 1
        return isinstance(error, Exception)


guarded = _Guard()
"""In a `with guarded:` block, an error is told once and never reaches training. Interruptions pass through."""


def keep_from_training(error: Exception) -> None:
    """The guard for an `except` block, which costs nothing until there is an error. For code that every span runs."""
    if not guarded.__exit__(None, error, error.__traceback__):
        raise error
