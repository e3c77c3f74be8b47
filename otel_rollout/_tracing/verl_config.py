"""verl's RolloutTraceConfig, so that code written for verl needs only its import changed."""

import importlib
import operator
import os
import tempfile
from typing import Any, ClassVar

from otel_rollout._runtime import lifecycle
from otel_rollout._runtime.session import Setup
from otel_rollout._base.settings import VARIABLES, variable
from otel_rollout._tracing.rollouts import limit_samples


def verl_default_mlflow_uri() -> str:
    return "sqlite:///" + os.path.join(tempfile.gettempdir(), "mlruns.db")


class RolloutTraceConfig:
    """A singleton with verl's interface. New code can call `configure` instead."""

    _instance: ClassVar["RolloutTraceConfig | None"] = None
    _initialized = False
    backend: str | None = None
    token2text = False
    project_name: str | None = None
    experiment_name: str | None = None
    max_samples_per_step_per_worker: int | None = None

    def __new__(cls) -> "RolloutTraceConfig":
        if cls._instance is None:
            cls._instance = super().__new__(cls)
        return cls._instance

    @classmethod
    def get_instance(cls) -> "RolloutTraceConfig":
        return cls()

    @classmethod
    def init(
        cls,
        project_name: str,
        experiment_name: str,
        backend: str | None,
        token2text: bool = False,
        max_samples_per_step_per_worker: int | None = None,
    ) -> None:
        """With a backend, switch tracing on. The first call wins."""
        config = cls()
        if config._initialized:
            return
        limit = max_samples_per_step_per_worker
        if limit is not None and operator.index(limit) < 0:
            raise ValueError(f"max_samples_per_step_per_worker must be zero or more, not {limit}")
        if backend:
            arguments = {"exporters": backend, "project_name": project_name, "experiment_name": experiment_name}
            given: dict[str, object] = {name: value for name, value in arguments.items() if value is not None}
            # False is also the default, so it yields to the variable.
            if token2text or not variable(VARIABLES["token2text"]):
                given["token2text"] = bool(token2text)
            lifecycle.switch_on(Setup(given, default_mlflow_uri=verl_default_mlflow_uri()))
        elif session := lifecycle.session():
            session.suggest_names(project_name, experiment_name)
        limit_samples(limit)
        config.backend, config.token2text, config.max_samples_per_step_per_worker = backend, token2text, limit
        config.project_name, config.experiment_name = project_name, experiment_name
        config._initialized = True

    @classmethod
    def get_backend(cls) -> str | None:
        return cls().backend

    @classmethod
    def get_client(cls) -> Any:
        """The `mlflow` module for that backend, pointed at the store that gets the traces; else None."""
        if cls().backend != "mlflow":
            return None
        mlflow = importlib.import_module("mlflow")
        if not mlflow.is_tracking_uri_set() and (session := lifecycle.session()):
            mlflow.set_tracking_uri(session.claim_run().default_mlflow_uri)
        return mlflow

    @classmethod
    def enable_token2text(cls) -> bool:
        return cls().token2text

    @classmethod
    def reset(cls) -> None:
        """Forget `init`, and end the run that it began."""
        if cls().backend:
            lifecycle.shutdown()
        limit_samples(None)
        cls._instance = None
