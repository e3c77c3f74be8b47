"""Switching tracing on and off."""

import atexit
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter

from otel_rollout._base import keys
from otel_rollout._base.guard import guarded
from otel_rollout._base.launch import LAUNCHER_VARIABLE, claim_launch, take_back
from otel_rollout._runtime.providers import application_provider
from otel_rollout._runtime.recorder import Recorder, State
from otel_rollout._runtime.session import Session, Setup
from otel_rollout._base.settings import read_settings, sdk_disabled, switched_on, variable
from otel_rollout._delivery.destinations import problem_with

_lock = threading.RLock()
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


def configure(
    project_name: str | None = None,
    experiment_name: str | None = None,
    *,
    exporters: str | SpanExporter | Iterable[str | SpanExporter] | None = None,
    tokenizer: Any = None,
    tracer_provider: TracerProvider | None = None,
    directory: str | os.PathLike[str] | None = None,
    run_id: str | None = None,
    token2text: bool | None = None,
    capture_content: bool | None = None,
    mask_keys: Iterable[str] | None = None,
    mask: Callable[[Any], Any] | None = None,
    max_payload_bytes: int | str | None = None,
    export_ratio: float | None = None,
    exit_timeout_s: float | None = None,
    keep_keys: Iterable[str] | None = None,
) -> None:
    """Switch tracing on. An argument beats its variable; docs/settings.md lists both.

    `exporters` holds names, which the shipper runs, or SpanExporter objects, which run in this process.
    `tokenizer` is anything with `decode`. `mask` gets a JSON copy of each payload and returns what to record.
    With `tracer_provider`, span ids come from its generator, which by default draws on the `random` module.

    Raises:
        TypeError, ValueError: for a wrong argument. Tracing then stays as it was.
    """
    if tokenizer is not None and not callable(getattr(tokenizer, "decode", None)):
        raise TypeError(f"tokenizer needs a decode method, and {type(tokenizer).__name__} has none")
    if mask is not None and not callable(mask):
        raise TypeError("mask must be a function; to name keys, use mask_keys")
    if tracer_provider is not None and not isinstance(tracer_provider, TracerProvider):
        raise TypeError("tracer_provider must be an opentelemetry.sdk.trace.TracerProvider")
    chosen = list(exporters) if isinstance(exporters, Iterable) and not isinstance(exporters, str) else [exporters]
    objects: list[Any] = [each for each in chosen if not isinstance(each, str) and exporters is not None]
    if wrong := [each for each in objects if isinstance(each, type) or not hasattr(each, "export")]:
        raise TypeError(f"exporters must be names or SpanExporter objects, not {wrong[0]!r}")
    arguments = {
        "exporters": None if exporters is None else [each for each in chosen if isinstance(each, str)],
        "project_name": project_name,
        "experiment_name": experiment_name,
        "directory": directory,
        "run_id": run_id,
        "token2text": token2text,
        "capture_content": capture_content,
        "mask_keys": mask_keys if mask_keys is None or isinstance(mask_keys, str) else list(mask_keys),
        "keep_keys": keep_keys if keep_keys is None or isinstance(keep_keys, str) else list(keep_keys),
        "max_payload_bytes": max_payload_bytes,
        "export_ratio": export_ratio,
        "exit_timeout_s": exit_timeout_s,
    }
    given = {name: value for name, value in arguments.items() if value is not None}
    switch_on(Setup(given, objects, tracer_provider, tokenizer, mask))


def switch_on(setup: Setup) -> None:
    settings = read_settings(setup.arguments)
    for name in settings.exporters if "exporters" in setup.arguments else ():
        if problem := problem_with(name):
            raise ValueError(problem)
    if sdk_disabled():
        return
    with _lock:
        current = State.recorder
        if isinstance(current, Session) and _continues(current, setup):
            current.adjust(_merged(current.setup, setup))
            current.claim_run()
        else:
            _stop(wait=False)
            _start(setup).claim_run()
    prepare()


def _continues(session: Session, setup: Setup) -> bool:
    wanted = read_settings(setup.arguments)
    fixed = set(setup.arguments) - _ADJUSTABLE
    return (
        not setup.exporter_objects
        and setup.provider in (None, session.provider)
        and setup.ships
        and all(getattr(wanted, name) == getattr(session.settings, name) for name in fixed)
    )


def _merged(earlier: Setup, later: Setup) -> Setup:
    tokenizer = earlier.tokenizer if later.tokenizer is None else later.tokenizer
    arguments = {**earlier.arguments, **later.arguments}
    return Setup(arguments, (), earlier.provider, tokenizer, later.mask or earlier.mask, earlier.default_mlflow_uri)


def _start(setup: Setup) -> Session:
    session = State.recorder = Session(setup)
    State.known_off = False
    # Registered anew so that it runs before the handlers of libraries that were imported in the meantime.
    atexit.unregister(_finish_at_exit)
    atexit.register(_finish_at_exit)
    return session


def _stop(wait: bool) -> None:
    session, State.recorder, State.known_off = State.recorder, None, False
    if isinstance(session, Session):
        session.closed = True
        with guarded:
            session.finish(wait)
        take_back()


def recorder() -> Recorder | None:
    """What to make spans with, or None to pass straight through."""
    current = State.recorder
    if isinstance(current, Session):
        return current
    if switched_on():
        with _lock:
            if not isinstance(State.recorder, Session):
                _start(Setup())
        _hook_libraries()
    elif current is None:
        provider = application_provider()
        State.known_off = True
        if provider is not None and not sdk_disabled():
            State.recorder = Recorder(provider.get_tracer(keys.LIBRARY), read_settings())
            _hook_standard_library()
    return State.recorder


def session() -> Session | None:
    current = recorder()
    return current if isinstance(current, Session) else None


def _session_if_claimed() -> Session | None:
    """Also for a process that made no span itself, but whose children did."""
    return session() if isinstance(State.recorder, Session) or variable(LAUNCHER_VARIABLE) else None


def claim_run_for_children() -> None:
    """Children that start before their parent's first span would each begin a run of their own."""
    if isinstance(State.recorder, Session):
        State.recorder.claim_run()
    elif switched_on():
        claim_launch(read_settings())
        atexit.unregister(_finish_at_exit)
        atexit.register(_finish_at_exit)


def prepare() -> None:
    """Do what cannot wait for the first span, if tracing is on. It makes no file, thread or run id."""
    with guarded:
        if isinstance(State.recorder, Session) or switched_on():
            _hook_libraries()
            if read_settings().global_provider:
                recorder()


def _hook_standard_library() -> None:
    from otel_rollout.integrations import _standard_library

    _standard_library.INTEGRATION.apply()


def _hook_libraries() -> None:
    from otel_rollout._hooks import loader

    _hook_standard_library()
    loader.activate()


def flush(timeout_s: float = 30) -> bool:
    """Wait for delivery. True only if every exporter accepted every span that has ended on this host."""
    if not timeout_s >= 0:
        raise ValueError(f"timeout_s must be zero or more, not {timeout_s!r}")
    with guarded:
        if current := _session_if_claimed():
            return current.flush(timeout_s)
        provider = application_provider()
        return provider.force_flush(int(timeout_s * 1000)) if isinstance(provider, TracerProvider) else True
    return False


def shutdown() -> None:
    """End the run as the process's exit would: wait for delivery, up to the exit timeout. Safe to repeat."""
    with _lock:
        with guarded:
            _session_if_claimed()
        _stop(wait=True)


def _finish_at_exit() -> None:
    with guarded:
        if current := _session_if_claimed():
            current.finish(wait=False)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    if isinstance(State.recorder, Session):
        State.recorder.after_fork()


os.register_at_fork(after_in_child=_after_fork)
