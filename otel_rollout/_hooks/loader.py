"""Finds integrations by entry point, and applies each when its package is imported."""

import functools
import importlib.metadata
import importlib.util
import sys

from otel_rollout import _boot
from otel_rollout._base.guard import warn_once_per_job
from otel_rollout._base.interruptions import reraise_interruption
from otel_rollout._base.settings import read_settings
from otel_rollout._hooks.patch import Integration

_active = False


@functools.cache
def entry_points() -> dict[str, importlib.metadata.EntryPoint]:
    return {each.name: each for each in importlib.metadata.entry_points(group="otel_rollout.integrations")}


def is_disabled(name: str) -> bool:
    return bool({name, "*"} & set(read_settings().disabled_integrations))


def activate(importing: str | None = None) -> None:
    """Apply the integrations whose packages are loaded, and watch for the others."""
    global _active
    if _active:
        return
    _active = True
    _boot.watch(tuple(name for name in entry_points() if name not in sys.modules and name != importing))
    for name in entry_points():
        if name in sys.modules:
            _apply(name)


def on_import(name: str) -> None:
    activate(importing=name)
    if name in entry_points() and importlib.util.find_spec(name):
        _apply(name)


def _apply(name: str) -> None:
    if is_disabled(name):
        return
    try:
        integration: Integration = entry_points()[name].load()
        integration.apply()
    except Exception as error:
        reraise_interruption(error)
        warn_once_per_job(f"the {name} integration failed, so {name} is not traced: {type(error).__name__}: {error}")
