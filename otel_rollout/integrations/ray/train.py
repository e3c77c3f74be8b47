"""Ray Train (V2): a `run` span for each fit, a span for each worker, and each report as metrics."""

import contextvars
import itertools
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from otel_rollout._base import keys
from otel_rollout._base.guard import guarded
from otel_rollout._tracing import propagation
from otel_rollout._tracing.spans import OpenSpan, start_span
from otel_rollout._tracing.steps import record_metrics
from otel_rollout._hooks.patch import Hook, before
from otel_rollout.integrations.ray import setup_tags
from otel_rollout.integrations.ray.shims import train_worker

_TRAINER = "ray.train.v2.api.data_parallel_trainer"
_worker: contextvars.ContextVar[tuple[int, Iterator[int]] | None] = contextvars.ContextVar("train worker", default=None)


def _describe(trainer: Any) -> dict[str, Any]:
    config = trainer.run_config
    return {
        "entry_point": "Trainer.fit",
        "trainer": setup_tags.class_name(trainer),
        "storage": setup_tags.storage_type(urlsplit(str(config.storage_path)).scheme, config.storage_filesystem),
        "variables": setup_tags.variables_set(),
        **setup_tags.callback_tags(config.callbacks),
    }


def _fit(original: Any) -> Any:
    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        with start_span("Trainer.fit", "run") as span:
            with guarded:
                span.set(setup_tags.as_attributes(_describe(self)))
            return original(self, *args, **kwargs)

    return fit


def _get_train_func(original: Any) -> Any:
    def get(self: Any, *args: Any, **kwargs: Any) -> Any:
        function = original(self, *args, **kwargs)
        with guarded:
            return train_worker(function, propagation.pack())
        return function

    return get


def worker_span(packed: dict[str, Any] | None) -> OpenSpan:
    span = OpenSpan()
    with guarded:
        import ray.train

        rank = ray.train.get_context().get_world_rank()
        _worker.set((rank, itertools.count(1)))
        span = start_span("train_worker", "op", inherited={keys.RANK: rank}, context=packed and propagation.unpack(packed))  # type: ignore[arg-type]
    return span


def _on_report(metrics: Any, *args: Any, **kwargs: Any) -> None:
    if worker := _worker.get():
        record_metrics(metrics, next(worker[1]), rank=worker[0])


HOOKS = [
    Hook(_TRAINER, "DataParallelTrainer.fit", _fit, "Train runs"),
    Hook(_TRAINER, "DataParallelTrainer._get_train_func", _get_train_func, "Train's workers"),
    Hook("ray.train.v2.api.train_fn_utils", "report", before(_on_report), "Train's reports"),
]
