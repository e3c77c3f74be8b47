"""A set of hooks for one library, which apply when their modules are imported and can be removed."""

import functools
import inspect
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import wrapt

from otel_rollout._base.guard import guarded
from otel_rollout._base.log import warn_once_per_job
from otel_rollout._hooks.hook import Hook
from otel_rollout._hooks.seen import note_seen


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))


class Integration:
    """The hooks that trace one library.

    Args:
        name: The library's top-level package.
        tested: The oldest and the newest version that it was tested with. "2.61" stands for every 2.61.x. Other
            versions are traced too, as far as the hooks fit.
        hooks: What to patch.
    """

    def __init__(self, name: str, tested: tuple[str, str], hooks: Sequence[Hook]) -> None:
        self.name = name
        self.tested = tested
        self.tested_with = f"{name} {' to '.join(dict.fromkeys(tested))}"
        self.hooks = hooks
        self.applied = False
        self._registered = False
        self._patched: dict[Hook, tuple[Any, Any, Any]] = {}
        self._told: set[str] = set()

    def was_tested_with(self, version: str) -> bool:
        oldest, newest = map(_release, self.tested)
        return oldest <= _release(version) and _release(version)[: len(newest)] <= newest

    def missing(self) -> list[str]:
        """What cannot be traced in the installed version, judged from its source without importing it."""
        unfit = (hook for hook in self.hooks if hook.is_wanted() and not hook.seems_to_fit())
        return list(dict.fromkeys(str(hook.traces) for hook in unfit))

    def apply(self) -> None:
        """Patch the modules that are loaded, and the others when they are imported. Safe to repeat."""
        if self.applied:
            return
        self.applied = True
        # Parsing is slow, so it is left for a version that is known to differ. One line then names everything.
        if not all(hook.seems_present() for hook in self.hooks if hook.is_wanted()):
            self._warn_of(self.missing())
        for name in dict.fromkeys(hook.module for hook in self.hooks):
            if not self._registered:
                wrapt.register_post_import_hook(functools.partial(self._patch_module, name), name)
            elif name in sys.modules:
                self._patch_module(name, sys.modules[name])
        self._registered = True

    def remove(self) -> None:
        """Put the original functions back."""
        self.applied = False
        for hook, (owner, original, replacement) in reversed(self._patched.items()):
            _rebind(hook, owner, replacement, original)
        self._patched.clear()

    def _warn_of(self, missing: list[str]) -> None:
        if untold := [what for what in dict.fromkeys(missing) if what not in self._told]:
            self._told.update(untold)
            note_seen(self.name, f"it differs from {self.tested_with}, and these are not traced: {'; '.join(untold)}")
            warn_once_per_job(
                f"this {self.name} differs from {self.tested_with}, so these are not traced: {'; '.join(untold)}. "
                "Training goes on"
            )

    def _patch_module(self, name: str, module: ModuleType) -> None:
        left_off = []
        for hook in self.hooks if self.applied else ():
            with guarded:
                if hook.module == name and hook not in self._patched and not self._patch(hook, module):
                    left_off += [str(hook.traces)] if hook.is_wanted() else []
        with guarded:
            self._warn_of(left_off and [*left_off, *self.missing()])

    def _patch(self, hook: Hook, module: ModuleType) -> bool:
        owner_name, _, name = hook.target.rpartition(".")
        owner = getattr(module, owner_name, None) if owner_name else module
        original = inspect.getattr_static(owner, name, None)
        is_bound = isinstance(original, classmethod | staticmethod)
        function: Any = original.__func__ if is_bound else original
        if not hook.fits(function) or (wrapper := hook.wrap(function)) is None:
            return False
        # A plain function, not a wrapt proxy: Ray pickles these, and a proxy cannot be pickled.
        replacement: Any = functools.wraps(function)(wrapper)
        if is_bound:
            replacement = type(original)(replacement)
        _rebind(hook, owner, original, replacement)
        self._patched[hook] = (owner, original, replacement)
        return True


def _rebind(hook: Hook, owner: Any, old: Any, new: Any) -> None:
    name = hook.target.rpartition(".")[2]
    setattr(owner, name, new)
    if isinstance(owner, ModuleType):  # other modules of the package may have imported it by name already
        package = hook.module.partition(".")[0]
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] == package and getattr(module, "__dict__", {}).get(name) is old:
                setattr(module, name, new)
