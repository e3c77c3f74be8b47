"""Patches a method of a class that is known only at run time, such as the user's own environment."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

from otel_rollout._hooks.observers import Steps, around

_MARK = "_otel_rollout_watched"
_running: contextvars.ContextVar[tuple[tuple[object, int], ...]] = contextvars.ContextVar("watched", default=())


def _outermost(observe: Callable[..., Steps], self: Any, *args: Any, **kwargs: Any) -> Steps:
    """A subclass's method that calls its base's is one call."""
    outer, call = _running.get(), (observe, id(self))
    if call not in outer:
        _running.set((*outer, call))
        try:
            yield from observe(self, *args, **kwargs)
        finally:
            _running.set(outer)


def watch_method(owner: type, name: str, observe: Callable[..., Steps]) -> None:
    """Like a hook made with `around`, and safe to repeat. Anything but a plain method is left alone."""
    original = inspect.getattr_static(owner, name, None)
    # functools.wraps copies the mark to wrappers that others put around ours.
    if not inspect.isfunction(original) or hasattr(original, _MARK):
        return
    if wrapper := around(functools.partial(_outermost, observe))(original):
        setattr(functools.update_wrapper(wrapper, original), _MARK, True)
        setattr(owner, name, wrapper)
