"""Metric trackers with timers. Each timed block is a `phase` span."""

from otel_rollout import _api as _api
from otel_rollout.trackers._base import BaseTracker, DummyTracker, SequentialTracker
from otel_rollout.trackers._services import MlflowTracker, OtelTracker, WandbTracker, initialize_trackers
from otel_rollout.trackers._timer import Timer, TimerDevice

__all__ = [
    "BaseTracker",
    "DummyTracker",
    "MlflowTracker",
    "OtelTracker",
    "SequentialTracker",
    "Timer",
    "TimerDevice",
    "WandbTracker",
    "initialize_trackers",
]
