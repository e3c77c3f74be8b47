"""`rollout_trace_op`: a span for each call of a function, coroutine or generator."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal, cast, overload

from opentelemetry import trace

from otel_rollout import _keys as keys
from otel_rollout._guard import guarded
from otel_rollout._payload.cutting import cut_mark
from otel_rollout._payload.encoder import CutJsonText, JsonText
from otel_rollout._recorder import State
from otel_rollout._tracing.calls import KINDS, Call, Op
from otel_rollout._tracing.generators import AsyncRelay, Stepper, relay
from otel_rollout._tracing.scope import Function

Kind = Literal["op", "llm", "tool", "reward"]


@overload
def rollout_trace_op(
    func: Function, *, name: str | None = None, kind: Kind = "op", ignore: Iterable[str] = ()
) -> Function: ...
@overload
def rollout_trace_op(
    func: None = None, *, name: str | None = None, kind: Kind = "op", ignore: Iterable[str] = ()
) -> Callable[[Function], Function]: ...
def rollout_trace_op(
    func: Any = None, *, name: str | None = None, kind: Kind = "op", ignore: Iterable[str] = ()
) -> Any:
    """Record each call as a span with its arguments, as they were at entry, and its result.

    `name` defaults to the function's qualified name. `ignore` lists arguments to leave out.
    """
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
    ignore = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    if func is None:
        return functools.partial(rollout_trace_op, name=name, kind=kind, ignore=ignore)
    if isinstance(func, staticmethod | classmethod):
        return type(func)(rollout_trace_op(func.__func__, name=name, kind=kind, ignore=ignore))
    if not callable(func):
        raise TypeError(f"rollout_trace_op decorates a function, not {func!r}; give a name as name=...")
    return traced(func, Op(func, name, kind, ignore))


def traced(function: Function, op: Op) -> Function:
    wrap = _wrap_function
    if inspect.isasyncgenfunction(function):
        wrap = _wrap_async_generator
    elif inspect.isgeneratorfunction(function):
        wrap = _wrap_generator
    elif inspect.iscoroutinefunction(function):
        wrap = _wrap_coroutine
    return cast(Function, functools.wraps(function)(wrap(function, op)))


def _wrap_function(function: Any, op: Op) -> Any:
    def traced_function(*args: Any, **kwargs: Any) -> Any:
        if (State.known_off and trace._TRACER_PROVIDER is None) or (call := op.start(args, kwargs)) is None:
            return function(*args, **kwargs)
        call.span.__enter__()
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            call.finish(error=error)
            raise
        finally:
            call.span.detach()
        call.finish(result)
        return result

    return traced_function


def _wrap_coroutine(function: Any, op: Op) -> Any:
    async def traced_coroutine(*args: Any, **kwargs: Any) -> Any:
        if (State.known_off and trace._TRACER_PROVIDER is None) or (call := op.start(args, kwargs)) is None:
            return await function(*args, **kwargs)
        call.span.__enter__()
        try:
            result = await function(*args, **kwargs)
        except BaseException as error:
            call.finish(error=error)
            raise
        finally:
            call.span.detach()
        call.finish(result)
        return result

    return traced_coroutine


class _Stream:
    """A generator's call. Its output is the list of what it yielded, each item as it was then."""

    def __init__(self, call: Call | None) -> None:
        self.stepper = Stepper(call.span.context if call else None)
        self._call = call
        self._items: list[str] = []
        self._size = 100
        self._left_out = 0

    def add(self, item: Any) -> None:
        recorder = self._call.span.recorder if self._call else None
        if recorder and recorder.captures:
            with guarded:
                if not self._left_out:
                    text = recorder.encoder.encode(item)
                    self._size += len(text.encode()) + 1
                    if self._size <= recorder.encoder.limit:
                        self._items.append(text)
                        return
                self._left_out += 1

    def __enter__(self) -> "_Stream":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._call is None:
            return
        if isinstance(error, GeneratorExit):  # a consumer that has read enough is no failure
            self._call.span.set({keys.CLOSED_EARLY: True})
            error = None
        marks = [f'"{cut_mark(self._left_out, "items")}"'] if self._left_out else []
        self._call.finish((CutJsonText if marks else JsonText)(f"[{','.join(self._items + marks)}]"), error)


def _wrap_generator(function: Any, op: Op) -> Any:
    def traced_generator(*args: Any, **kwargs: Any) -> Any:
        if (State.known_off and trace._TRACER_PROVIDER is None) or (call := op.start(args, kwargs)) is None:
            return (yield from function(*args, **kwargs))
        with _Stream(call) as stream:
            return (yield from relay(function(*args, **kwargs), stream.stepper, stream.add))

    return traced_generator


def _wrap_async_generator(function: Any, op: Op) -> Any:
    async def traced_async_generator(*args: Any, **kwargs: Any) -> Any:
        off = State.known_off and trace._TRACER_PROVIDER is None
        with _Stream(None if off else op.start(args, kwargs)) as stream:
            steps = AsyncRelay(function(*args, **kwargs), stream.stepper)
            item = await steps.advance()
            while item is not AsyncRelay.DONE:
                stream.add(item)
                try:
                    sent, thrown = (yield item), None
                except BaseException as error:
                    sent, thrown = None, error
                item = await steps.advance(sent, thrown)

    return traced_async_generator
