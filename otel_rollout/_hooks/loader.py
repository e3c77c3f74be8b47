"""Finds integrations by entry point, and applies each when its package is imported."""

import functools
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable

from otel_rollout._base.interruptions import reraise_interruption
from otel_rollout._base.log import warn_once_per_job
from otel_rollout._base.settings import VARIABLES, read_settings
from otel_rollout._hooks.integration import Integration
from otel_rollout._hooks.seen import note_seen

# Asks for `on_import` to be called when one of these packages is imported.
Watch = Callable[[tuple[str, ...]], None]
_active = False


@functools.cache
def entry_points() -> dict[str, importlib.metadata.EntryPoint]:
    return {each.name: each for each in importlib.metadata.entry_points(group="otel_rollout.integrations")}


def is_disabled(name: str) -> bool:
    return bool({name, "*"} & set(read_settings().disabled_integrations))


def activate(watch: Watch, importing: str | None = None) -> None:
    """Apply the integrations whose packages are loaded, and watch for the others."""
    global _active
    if _active:
        return
    _active = True
    watch(tuple(name for name in entry_points() if name not in sys.modules and name != importing))
    for name in entry_points():
        if name in sys.modules:
            _apply(name)


def on_import(name: str, watch: Watch) -> None:
    activate(watch, importing=name)
    if name in entry_points() and importlib.util.find_spec(name):
        _apply(name)
    elif importlib.util.find_spec(name):
        note_seen(name, "there is no integration for it; mark its rollouts with rollout_trace_attr")


def _apply(name: str) -> None:
    if is_disabled(name):
        note_seen(name, f"it is switched off by {VARIABLES['disabled_integrations']}")
        return
    note_seen(name)
    try:
        integration: Integration = entry_points()[name].load()
        integration.apply()
    except Exception as error:
        reraise_interruption(error)
        note_seen(name, f"its integration failed: {type(error).__name__}: {error}")
        warn_once_per_job(f"the {name} integration failed, so {name} is not traced: {type(error).__name__}: {error}")
