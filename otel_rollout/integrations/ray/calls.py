"""Carries the context across task and actor calls, in a keyword that the user's function never sees."""

import inspect
from typing import Any

from otel_rollout._guard import guarded
from otel_rollout._tracing import carrier
from otel_rollout._tracing.generators import Stepper
from otel_rollout.integrations._base import Hook, before
from otel_rollout.integrations.ray.shims import CARRIER_KEY, KEYWORD, receiving


def stepper_for(packed: dict[str, Any] | None) -> Stepper:
    with guarded:
        return Stepper(None if packed is None else carrier.unpack(packed))
    return Stepper(None)


def _with_context(kwargs: dict[str, Any] | None) -> dict[str, Any] | None:
    if (packed := carrier.pack()) is None:
        return kwargs
    rays_own = (kwargs or {}).get(KEYWORD) or {}
    return {**(kwargs or {}), KEYWORD: {**rays_own, CARRIER_KEY: packed}}


def _accepting_keyword(function: Any) -> Any:
    """Ray checks a call against the signature, so the shim's must show the keyword."""
    shim, signature = receiving(function), inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.name != KEYWORD]
    parameters.append(inspect.Parameter(KEYWORD, inspect.Parameter.KEYWORD_ONLY, default=None))
    shim.__signature__ = signature.replace(parameters=sorted(parameters, key=lambda each: each.kind))
    # Ray follows __wrapped__ to find a method's signature.
    del shim.__wrapped__
    return shim


def _submit_task(original: Any) -> Any:
    def submit(self: Any, *args: Any, **options: Any) -> Any:
        with guarded:
            from ray.util.tracing.tracing_helper import _is_tracing_enabled

            # Ray's own tracing, where it is on, owns the keyword for tasks and carries the span itself.
            if not (self._is_cross_language or _is_tracing_enabled() or args):
                with self._inject_lock:
                    if self._function_signature is None and inspect.isfunction(self._function):
                        self._function = _accepting_keyword(self._function)
                if hasattr(self._function, "_takes_rollout_context"):
                    options["kwargs"] = _with_context(options.get("kwargs"))
        return original(self, *args, **options)

    return submit


def _call_actor(original: Any) -> Any:
    def call(self: Any, method_name: str, *args: Any, **options: Any) -> Any:
        with guarded:
            signature = () if self._ray_is_cross_language or args else self._ray_method_signatures[method_name]
            if any(parameter.name == KEYWORD for parameter in signature):
                options["kwargs"] = _with_context(options.get("kwargs"))
        return original(self, method_name, *args, **options)

    return call


def _shim_generator_methods(actor_class: type) -> None:
    """Ray gives the keyword to all other methods itself."""
    for name in dir(actor_class):
        method = inspect.getattr_static(actor_class, name, None)
        is_generator = inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)
        is_plain = inspect.isfunction(method) and not hasattr(method, "_takes_rollout_context")
        if is_generator and is_plain and not name.startswith("__"):
            setattr(actor_class, name, _accepting_keyword(method))


def _make_executor(original: Any) -> Any:
    def make(self: Any, method_name: str, method: Any, *args: Any, **kwargs: Any) -> Any:
        with guarded:
            if getattr(method, "__ray_tracing_wrapped__", False) and inspect.isfunction(method):
                method = receiving(method)
        return original(self, method_name, method, *args, **kwargs)

    return make


_CONTEXT = "context across Ray calls"
HOOKS = [
    Hook("ray.remote_function", "RemoteFunction._remote", _submit_task, _CONTEXT),
    Hook("ray.actor", "ActorHandle._actor_method_call", _call_actor, _CONTEXT),
    Hook("ray.util.tracing.tracing_helper", "_inject_tracing_into_class", before(_shim_generator_methods), _CONTEXT),
    Hook("ray._private.function_manager", "FunctionActorManager._make_actor_method_executor", _make_executor, _CONTEXT),
]
