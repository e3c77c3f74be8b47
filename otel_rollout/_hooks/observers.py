"""Wrappers that watch a call. They hold the guard, so the call's arguments, result and exception stay as they were."""

import inspect
from collections.abc import Callable, Generator
from typing import Any

from otel_rollout._base.guard import guarded
from otel_rollout._base.interruptions import is_interruption
from otel_rollout._hooks.hook import Wrapper, kind_of

Steps = Generator[None, Any, None]
"""The return type of a generator function that you give to `around`."""


def _resume(steps: Steps | None, result: Any, error: BaseException | None) -> None:
    if steps is None:
        return
    with guarded:
        try:
            steps.send(result) if error is None else steps.throw(error)
        except StopIteration:
            return
        except BaseException as raised:
            # A generator turns a StopIteration that passes through it into a RuntimeError.
            if error is not None and (raised is error or (raised.__cause__ is error and not is_interruption(raised))):
                return
            raise
        steps.close()


def around(observe: Callable[..., Steps]) -> Wrapper:
    """Watch a function or a coroutine with a generator function that takes the same arguments.

    The generator runs up to its one `yield`, and then the original is called. The `yield` gives the original's result,
    or raises its exception, so a `with` block can span the call. An error in the generator never reaches the program.
    """

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps | None:
        with guarded:
            steps = observe(*args, **kwargs)
            for _ in steps:
                return steps
        return None

    def wrap(original: Any) -> Any:
        def observed(*args: Any, **kwargs: Any) -> Any:
            steps = begin(args, kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                _resume(steps, None, error)
                raise
            _resume(steps, result, None)
            return result

        async def observed_coroutine(*args: Any, **kwargs: Any) -> Any:
            steps = begin(args, kwargs)
            try:
                result = await original(*args, **kwargs)
            except BaseException as error:
                _resume(steps, None, error)
                raise
            _resume(steps, result, None)
            return result

        return {"function": observed, "coroutine": observed_coroutine}.get(kind_of(original))

    return wrap


def before(observe: Callable[..., None]) -> Wrapper:
    """Call `observe` with the arguments, and then the original."""

    def wrap(original: Any) -> Any:
        def observed(*args: Any, **kwargs: Any) -> Any:
            with guarded:
                observe(*args, **kwargs)
            return original(*args, **kwargs)

        async def observed_coroutine(*args: Any, **kwargs: Any) -> Any:
            return await observed(*args, **kwargs)

        return observed_coroutine if inspect.iscoroutinefunction(original) else observed

    return wrap


def after(observe: Callable[..., None]) -> Wrapper:
    """Call the original, and then `observe` with its result followed by its arguments. Not if it raises."""

    def steps(*args: Any, **kwargs: Any) -> Steps:
        observe((yield), *args, **kwargs)

    return around(steps)
