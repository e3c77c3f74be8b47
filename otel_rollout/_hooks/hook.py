"""One function of another library to patch, and the shape that it must have."""

import ast
import importlib.util
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from otel_rollout._base.interruptions import ignoring

Wrapper = Callable[[Any], Any]
FunctionKind = Literal["function", "coroutine", "generator", "async generator"]


def kind_of(function: Any) -> FunctionKind:
    if inspect.isasyncgenfunction(function):
        return "async generator"
    if inspect.isgeneratorfunction(function):
        return "generator"
    return "coroutine" if inspect.iscoroutinefunction(function) else "function"


def _source(module: str) -> str | None:
    """Read from the disk, since importing the module could be slow or fail."""
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package)
    bases = [Path(folder, *parts) for folder in (spec and spec.submodule_search_locations) or ()]
    files = [file for base in bases for file in (base.with_suffix(".py"), base / "__init__.py")]
    for file in files or ([Path(spec.origin)] if spec and spec.origin and not parts else []):
        with ignoring(OSError):
            return file.read_bytes().decode(errors="replace")
    return None


@dataclass(frozen=True)
class Hook:
    """A function or method to patch. If the installed one has another shape, the hook is left off.

    Attributes:
        module: The module that defines it. The hook applies when that is imported.
        target: "function" or "Class.method".
        wrap: Takes the original and returns its replacement, or None to leave it alone. `before`, `after` and
            `around` make such wrappers.
        traces: What is not traced without the hook, in words for the user. None for one that only some versions have.
        parameters: The names that the function's parameters must begin with, separated by spaces. Names after a `*`
            may stand anywhere. Later parameters are free to change. A `|` separates the forms of different versions.
        kind: Whether it is a plain "function", a "coroutine", a "generator" or an "async generator". None is any.
        only_with: A module that only some versions have. Without it the hook has nothing to trace, and is not missed.
    """

    module: str
    target: str
    wrap: Wrapper
    traces: str | None
    parameters: str = ""
    kind: FunctionKind | None = "function"
    only_with: str = ""

    def fits(self, function: Any) -> bool:
        if not (inspect.isfunction(function) or inspect.ismethod(function)) or self.kind not in (
            None,
            kind_of(function),
        ):
            return False
        found = inspect.signature(function).parameters.values()
        positional = [each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD]
        has_rest = any(each.kind is each.VAR_POSITIONAL for each in found)
        return self._accepts(positional, has_rest, [each.name for each in found])

    def _accepts(self, positional: Sequence[str], has_rest: bool, every: Sequence[str]) -> bool:
        for form in self.parameters.split("|"):
            leading, _, anywhere = (part.split() for part in form.partition("*"))
            # `*args` takes any names, as in a subclass or a decorator that passes its arguments on.
            leading = leading[: len(positional)] if has_rest else leading
            if list(positional[: len(leading)]) == leading and set(anywhere) <= set(every):
                return True
        return False

    def is_wanted(self) -> bool:
        """Whether the user loses something if it is left off."""
        return bool(self.traces) and (not self.only_with or _source(self.only_with) is not None)

    def seems_present(self) -> bool:
        """A quick look at the names alone."""
        source = _source(self.module) or ""
        return all(re.search(rf"\b(def|class) {name}\b", source) for name in self.target.split("."))

    def seems_to_fit(self) -> bool:
        """Parses the source. A definition that is inherited or nested is given the benefit of the doubt."""
        if not self.seems_present():
            return False
        node: Any = None
        with ignoring(SyntaxError):
            node = ast.parse(_source(self.module) or "")
        for name in self.target.split("."):
            node = node and next((each for each in reversed(node.body) if getattr(each, "name", None) == name), None)
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return True
        is_async = isinstance(node, ast.AsyncFunctionDef)
        # A decorator may change the kind.
        if self.kind and not node.decorator_list and is_async != (self.kind in ("coroutine", "async generator")):
            return False
        positional = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
        every = [*positional, *(each.arg for each in node.args.kwonlyargs)]
        return self._accepts(positional, node.args.vararg is not None, every)
