"""The shape that every integration has: hooks that apply when their module is imported, and can be removed."""

import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from otel_rollout._base.guard import guarded, warn_once_per_job

Wrapper = Callable[[Any], Any]


@dataclass(frozen=True)
class Hook:
    module: str
    # "function" or "Class.method".
    target: str
    # Takes the original and returns its replacement, or None if it is not what the hook expects.
    wrap: Wrapper
    # What is not traced without it. None for a hook that only some versions have.
    traces: str | None

    def seems_present(self) -> bool:
        """Read from the source, since importing the module could be slow or fail."""
        package, *parts = self.module.split(".")
        spec = importlib.util.find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or ():
            base = Path(folder, *parts)
            for file in (base.with_suffix(".py"), base / "__init__.py"):
                if file.is_file():
                    source = file.read_text(errors="replace")
                    return all(re.search(rf"\b(def|class) {name}\b", source) for name in self.target.split("."))
        return False


class Integration:
    def __init__(self, name: str, tested_with: str, hooks: Sequence[Hook]) -> None:
        self.name = name
        self.tested_with = tested_with
        self.hooks = hooks
        self.applied = False
        self._registered = False
        self._patched: dict[Hook, tuple[Any, Any, Any]] = {}
        self._told: set[str] = set()

    def missing(self) -> list[str]:
        return list(dict.fromkeys(hook.traces for hook in self.hooks if hook.traces and not hook.seems_present()))

    def apply(self) -> None:
        """Safe to repeat."""
        if self.applied:
            return
        self.applied = True
        self._warn_of(self.missing())
        for hook in self.hooks:
            if not self._registered:
                wrapt.register_post_import_hook(functools.partial(self._patch, hook), hook.module)
            elif hook.module in sys.modules:
                self._patch(hook, sys.modules[hook.module])
        self._registered = True

    def remove(self) -> None:
        self.applied = False
        for hook, (owner, original, replacement) in reversed(self._patched.items()):
            _rebind(hook, owner, replacement, original)
        self._patched.clear()

    def _warn_of(self, missing: list[str]) -> None:
        if untold := [what for what in missing if what not in self._told]:
            self._told.update(untold)
            warn_once_per_job(
                f"this {self.name} differs from {self.tested_with}, so these are not traced: {'; '.join(untold)}. "
                "Training goes on"
            )

    def _patch(self, hook: Hook, module: ModuleType) -> None:
        if not self.applied or hook in self._patched:
            return
        with guarded:
            owner_name, _, name = hook.target.rpartition(".")
            owner = getattr(module, owner_name, None) if owner_name else module
            original = inspect.getattr_static(owner, name, None)
            function = original.__func__ if isinstance(original, classmethod) else original
            wrapper = hook.wrap(function) if inspect.isfunction(function) else None
            if wrapper is None:
                self._warn_of([hook.traces] if hook.traces else [])
                return
            # A plain function, not a wrapt proxy: Ray pickles these, and a proxy cannot be pickled.
            replacement: Any = functools.wraps(function)(wrapper)
            if isinstance(original, classmethod):
                replacement = classmethod(replacement)
            _rebind(hook, owner, original, replacement)
            self._patched[hook] = (owner, original, replacement)


def _rebind(hook: Hook, owner: Any, old: Any, new: Any) -> None:
    name = hook.target.rpartition(".")[2]
    setattr(owner, name, new)
    if isinstance(owner, ModuleType):  # other modules of the package may have imported it by name already
        package = hook.module.partition(".")[0]
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] == package and getattr(module, "__dict__", {}).get(name) is old:
                setattr(module, name, new)


def before(observe: Callable[..., None]) -> Wrapper:
    """Call `observe` with the arguments, under the guard, then the original."""

    def wrap(original: Any) -> Any:
        def observed(*args: Any, **kwargs: Any) -> Any:
            with guarded:
                observe(*args, **kwargs)
            return original(*args, **kwargs)

        return observed

    return wrap


def after(observe: Callable[..., None]) -> Wrapper:
    """Call the original, then `observe` with its result and its arguments, under the guard."""

    def wrap(original: Any) -> Any:
        def observed(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with guarded:
                observe(result, *args, **kwargs)
            return result

        return observed

    return wrap
