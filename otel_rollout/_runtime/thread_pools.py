"""Keeps work that goes to a thread pool in its rollout, and child processes in their parent's run."""

import os
import sys
from typing import Any

from otel_rollout._runtime import lifecycle
from otel_rollout._base.guard import guarded
from otel_rollout._runtime.scope import carrying_context, is_traced
from otel_rollout._hooks.patch import Hook, Integration, before


def _carry_to_executor(original: Any) -> Any:
    def submit(self: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # An InterpreterPoolExecutor is a ThreadPoolExecutor that pickles its work.
        pickles = getattr(sys.modules.get("concurrent.futures.interpreter"), "InterpreterPoolExecutor", ())
        carries = is_traced() and not isinstance(self, pickles)
        return original(self, carrying_context(function) if carries else function, *args, **kwargs)

    return submit


def _carry_to_pool(original: Any) -> Any:
    def submit(self: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        in_threads = isinstance(self, sys.modules["multiprocessing.pool"].ThreadPool)
        return original(self, carrying_context(func) if in_threads and is_traced() else func, *args, **kwargs)

    return submit


def _claim_run(*_: object) -> None:
    lifecycle.claim_run_for_children()


def _before_fork() -> None:
    # A fork on the way to exec may be `ray start`, whose later jobs must not all join one run.
    with guarded:
        if sys._getframe(1).f_globals.get("__name__") != "subprocess":
            _claim_run()


os.register_at_fork(before=_before_fork)

INTEGRATION = Integration(
    "Python",
    "3.10 to 3.13",
    [
        Hook("concurrent.futures.thread", "ThreadPoolExecutor.submit", _carry_to_executor, None),
        Hook("multiprocessing.process", "BaseProcess.start", before(_claim_run), None),
        *(
            Hook("multiprocessing.pool", f"Pool.{method}", _carry_to_pool, None)
            for method in ("apply_async", "_map_async", "imap", "imap_unordered")
        ),
    ],
)
