"""What a span inherits from the code around it. It travels inside the OpenTelemetry context."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, cast

from opentelemetry.context import Context, attach, create_key, get_current
from opentelemetry.trace import SpanContext

from otel_rollout._identity import RunRef

if TYPE_CHECKING:
    from otel_rollout._tracing.rollouts import Rollout

Function = TypeVar("Function", bound=Callable[..., Any])
SCOPE_KEY = create_key("otel_rollout.scope")


@dataclass(slots=True)
class Scope:
    # Stamped on every span made inside.
    attributes: dict[str, Any] = field(default_factory=dict)
    rollout: "Rollout | None" = None
    # The nearest step, action and trial, by kind. A rollout is its own trace, and links to them.
    anchors: dict[str, SpanContext] = field(default_factory=dict)
    muted: bool = False
    mlflow_run_id: str | None = None
    # Set only to annotate a rollout, which may be of an earlier run.
    run: RunRef | None = None


NO_SCOPE = Scope()


def scope_in(context: Context | None = None) -> Scope:
    return (get_current() if context is None else context).get(SCOPE_KEY, NO_SCOPE)  # type: ignore[return-value]


def is_traced() -> bool:
    """Whether this code runs under a span of ours, or where one was muted."""
    return SCOPE_KEY in get_current()


def with_scope(scope: Scope, context: Context | None = None) -> Context:
    return Context({**(get_current() if context is None else context), SCOPE_KEY: scope})


def leave(token: Any) -> None:
    """Undo `attach`. Unlike `detach` it stays quiet when a generator is closed from another task."""
    try:  # noqa: SIM105  (contextlib.suppress would cost a microsecond on every span)
        token.var.reset(token)
    except ValueError:
        pass


@contextlib.contextmanager
def inside(context: Context | None) -> Iterator[None]:
    token = attach(get_current() if context is None else context)
    try:
        yield
    finally:
        leave(token)


def carrying_context(function: Function) -> Function:
    """Bind the function to the current context, for a call in another thread."""
    context = get_current()

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with inside(context):
            return function(*args, **kwargs)

    return cast(Function, run)
