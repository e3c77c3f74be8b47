"""Wrappers that run on the receiving side of a Ray call.

Ray pickles them by value, and the worker may not have this package. So they name no function or class of it,
and import it inside a `try`.
"""

import functools
import inspect
from typing import Any

# Ray adds this keyword to plain actor methods for its own tracing, and drops it when that is off.
RAYS_KEYWORD = "_ray_trace_ctx"
# Ours: a key inside Ray's keyword, or for tasks and generator methods a keyword itself.
KEYWORD = "_otel_rollout_context"


def receiving(function: Any) -> Any:
    """The function, able to take a caller's context and to run inside it."""

    def entered(kwargs: dict[str, Any]) -> Any:
        packed = kwargs.pop(KEYWORD, None) or (kwargs.get(RAYS_KEYWORD) or {}).pop(KEYWORD, None)
        if kwargs.get(RAYS_KEYWORD) == {}:
            del kwargs[RAYS_KEYWORD]
        try:
            from otel_rollout.integrations.ray.worker_side import stepper_for

            return stepper_for(packed)
        except ImportError:
            import contextlib

            return contextlib.nullcontext()

    def call(*args: Any, **kwargs: Any) -> Any:
        with entered(kwargs):
            return function(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with entered(kwargs):
            return await function(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Any:
        stepper = entered(kwargs)
        generator, sent = function(*args, **kwargs), None
        try:
            while True:
                with stepper:
                    try:
                        item = generator.send(sent)
                    except StopIteration as stop:
                        return stop.value
                sent = yield item
        finally:
            with stepper:
                generator.close()

    async def generate_async(*args: Any, **kwargs: Any) -> Any:
        stepper = entered(kwargs)
        generator, sent = function(*args, **kwargs), None
        try:
            while True:
                with stepper:
                    try:
                        item = await generator.asend(sent)
                    except StopAsyncIteration:
                        return
                sent = yield item
        finally:
            with stepper:
                await generator.aclose()

    shim: Any = call
    if inspect.isasyncgenfunction(function):
        shim = generate_async
    elif inspect.isgeneratorfunction(function):
        shim = generate
    elif inspect.iscoroutinefunction(function):
        shim = call_async
    functools.update_wrapper(shim, function)
    shim._takes_rollout_context = True
    return shim


def train_worker(train_function: Any, packed: Any) -> Any:
    """A Ray Train function that runs in a span of its own, under the caller's."""

    def run() -> Any:
        try:
            from otel_rollout.integrations.ray.worker_side import worker_span
        except ImportError:
            return train_function()
        with worker_span(packed):
            return train_function()

    return functools.update_wrapper(run, train_function)
