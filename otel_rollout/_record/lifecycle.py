"""Switching tracing on and off."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter

from otel_rollout import _boot
from otel_rollout._base import keys
from otel_rollout._base.guard import guarded
from otel_rollout._base.launch import LAUNCHER_VARIABLE, claim_launch, restore_env
from otel_rollout._base.settings import read_settings, sdk_disabled, switched_on, variable
from otel_rollout._hooks import loader
from otel_rollout._hooks.hook import Hook
from otel_rollout._hooks.integration import Integration
from otel_rollout._hooks.observers import before
from otel_rollout._journal.sweeps import run_id_for_command
from otel_rollout._record import deferred
from otel_rollout._record.mask_function import inherited_mask
from otel_rollout._record.otel_private import application_provider
from otel_rollout._record.recorder import Recorder, State
from otel_rollout._record.session import Options, Session
from otel_rollout._record.thread_pools import THREAD_POOLS
from otel_rollout._ship.destinations import problem_with

_lock = threading.RLock()
_session: Session | None = None
_has_own_mask = False
# These may change without beginning a new run.
_ADJUSTABLE = {
    "experiment_name",
    "token2text",
    "capture_content",
    "mask_keys",
    "keep_keys",
    "max_payload_bytes",
    "exit_timeout_s",
}


def switch_on(options: Options) -> None:
    global _has_own_mask
    settings = read_settings(options.arguments)
    for name in settings.exporters if "exporters" in options.arguments else ():
        if problem := problem_with(name):
            raise ValueError(problem)
    if sdk_disabled():
        return
    if options.mask is None:
        options = replace(options, mask=inherited_mask())
    else:
        _has_own_mask = True
    with _lock:
        if _session and _continues(_session, options):
            _session.adjust(_session.options.updated_by(options))
            _session.plan.claim()
        else:
            if _session and _session.plan.ships and options.ships:
                options = _session.options.updated_by(options)
            _stop(wait=False, kept_exporters=options.exporter_objects)
            _start(options).plan.claim()
    prepare()


def _continues(session: Session, options: Options) -> bool:
    wanted = read_settings(options.arguments)
    fixed = set(options.arguments) - _ADJUSTABLE
    return (
        not options.exporter_objects
        and not (session.options.exporter_objects and "exporters" in options.arguments)
        and options.provider in (None, session.provider)
        and options.ships
        and all(getattr(wanted, name) == getattr(session.plan.settings, name) for name in fixed)
    )


def _finish_first_at_exit() -> None:
    """Registered anew, so that it runs before the handlers of libraries that were imported in the meantime."""
    atexit.unregister(_finish_at_exit)
    atexit.register(_finish_at_exit)


def _start(options: Options) -> Session:
    global _session
    started = Session(options)
    _session, State.recorder, State.known_off = started, started.recorder, False
    _finish_first_at_exit()
    return started


def _stop(wait: bool, kept_exporters: Sequence[SpanExporter] = ()) -> None:
    global _session
    deferred.record_waiting()
    stopped, _session, State.recorder, State.known_off = _session, None, None, False
    if stopped:
        stopped.stop_recording(kept_exporters)
        try:
            with guarded:
                stopped.finish(wait)
        finally:
            restore_env()


def recorder() -> Recorder | None:
    """What to make spans with, or None to pass straight through."""
    if _session:
        return _session.recorder
    if switched_on():
        mask = inherited_mask()
        with _lock:
            if _session is None:
                _start(Options(mask=mask))
        _hook_libraries()
    elif State.recorder is None:
        provider = application_provider()
        State.known_off = True
        if provider is not None and not sdk_disabled():
            State.recorder = Recorder(provider.get_tracer(keys.LIBRARY), read_settings(), inherited_mask())
            THREAD_POOLS.apply()
    return State.recorder


def session() -> Session | None:
    """None while tracing is off."""
    recorder()
    return _session


def has_own_mask() -> bool:
    """Whether code in this process gave a mask function."""
    return _has_own_mask


def reread_settings() -> None:
    """Apply variables that were changed while tracing was on."""
    mask = inherited_mask()
    with _lock:
        if _session:
            _session.adjust(replace(_session.options, mask=mask))


def _session_if_claimed() -> Session | None:
    """Also for a process that made no span itself, but whose children did."""
    return session() if _session or variable(LAUNCHER_VARIABLE) else None


def _claim_run_for_children(*_: object) -> None:
    """Children that start before their parent's first span would each begin a run of their own."""
    if _session:
        _session.plan.claim()
    elif switched_on():
        claim_launch(read_settings(), run_id_for_command)
        _finish_first_at_exit()


_CHILD_PROCESSES = Integration(
    "Python",
    THREAD_POOLS.tested,
    [Hook("multiprocessing.process", "BaseProcess.start", before(_claim_run_for_children), None)],
)


def prepare() -> None:
    """Do what cannot wait for the first span, if tracing is on. It makes no file, thread or run id."""
    with guarded:
        if _session or switched_on():
            _hook_libraries()
            if read_settings().global_provider:
                recorder()


def _hook_libraries() -> None:
    THREAD_POOLS.apply()
    _CHILD_PROCESSES.apply()
    loader.activate(_boot.watch)


def flush(timeout_s: float = 30) -> bool:
    """Wait until the spans that have ended so far are delivered.

    It covers this launch's processes on this host. Exit waits too, so most programs never call it.

    Args:
        timeout_s: The longest wait, in seconds.

    Returns:
        True only if every exporter accepted every such span, and none was dropped.

    Raises:
        ValueError: If `timeout_s` is negative.
    """
    if not timeout_s >= 0:
        raise ValueError(f"timeout_s must be zero or more, not {timeout_s!r}")
    with guarded:
        if current := _session_if_claimed():
            return current.flush(timeout_s)
        provider = application_provider()
        return provider.force_flush(int(timeout_s * 1000)) if isinstance(provider, TracerProvider) else True
    return False


def shutdown() -> None:
    """End the run as the process's exit would, waiting for delivery up to the exit timeout.

    It is safe to repeat. If a variable keeps tracing on, the next span begins a new run.
    """
    with _lock:
        with guarded:
            _session_if_claimed()
        _stop(wait=True)


def _finish_at_exit() -> None:
    # The program has ended, so Ctrl-C can only mean our wait.
    with contextlib.suppress(KeyboardInterrupt), guarded:
        if current := _session_if_claimed():
            deferred.record_waiting()
            current.finish(wait=False)


def _before_fork() -> None:
    # A fork on the way to exec may be `ray start`, whose later jobs must not all join one run.
    if _CHILD_PROCESSES.applied:
        with guarded:
            if sys._getframe(1).f_globals.get("__name__") != "subprocess":
                _claim_run_for_children()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    deferred.waiting.clear()
    if _session:
        _session.after_fork()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
