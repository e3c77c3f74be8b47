"""What all trackers share: timers that add up until the next `log`."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from otel_rollout import _keys as keys
from otel_rollout._guard import guarded, warn_once
from otel_rollout._shipper.backend import describe
from otel_rollout._tracing.spans import start_span
from otel_rollout.trackers._timer import Timer, TimerDevice

_MAX_PENDING_TIMERS = 1024


class BaseTracker:
    """Subclass it and override `log` and `finish`. `log` gets the timers' totals among the metrics."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "log" in vars(cls):
            cls.log = _with_timings(cls.log)  # type: ignore[method-assign]

    @functools.cached_property
    def _timers(self) -> list[Timer]:
        return []

    @functools.cached_property
    def _totals(self) -> dict[str, float]:
        return {}

    @contextmanager
    def timed(self, name: str, device: TimerDevice = TimerDevice.CPU, device_sync: bool = False) -> Iterator[Timer]:
        """Time the block as a phase. Its seconds add up under `name` until the next `log`, also if it raises."""
        with start_span(name, "phase") as span:
            timer = Timer(name, device, device_sync)
            try:
                yield timer
            finally:
                with guarded:  # a CUDA error here must not hide the block's own
                    timer._stop()
                    self._timers.append(timer)
                    if device_sync and timer._cuda:
                        span.set({keys.DEVICE_SECONDS: timer.elapsed_time})
                    if len(self._timers) > _MAX_PENDING_TIMERS:
                        self._add_up(_MAX_PENDING_TIMERS // 2)

    def _add_up(self, count: int) -> None:
        # Put off until now, because reading a CUDA timer waits for its stream.
        for _ in range(count):
            timer = self._timers.pop(0)
            self._totals[timer.name] = self._totals.get(timer.name, 0.0) + timer.elapsed_time

    def _take_timings(self) -> dict[str, float]:
        self._add_up(len(self._timers))
        totals = dict(self._totals)
        self._totals.clear()
        return totals

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        """Report the metrics and the timers' totals, and reset the timers."""
        self._take_timings()

    def finish(self) -> None:
        """Safe to repeat."""


def _with_timings(log: Callable[..., None]) -> Any:
    @functools.wraps(log)
    def log_with_timings(self: BaseTracker, metrics: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        log(self, {**self._take_timings(), **metrics}, *args, **kwargs)

    return log_with_timings


class DummyTracker(BaseTracker):
    """Logs nowhere."""


class SequentialTracker(BaseTracker):
    """Passes each call on, in order. A tracker that fails is told once, and stops neither the others nor training."""

    def __init__(self, trackers: Sequence[BaseTracker]) -> None:
        self.trackers = list(trackers)
        self._finished = False

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        for tracker in self.trackers:
            with surviving(type(tracker).__name__, "log"):
                tracker.log(dict(metrics), step)

    def finish(self) -> None:
        finished, self._finished = self._finished, True
        for tracker in () if finished else self.trackers:
            with surviving(type(tracker).__name__, "finish"):
                tracker.finish()


@contextmanager
def surviving(tracker: str, doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn_once(f"{tracker} {doing}", f"{tracker} failed to {doing}, and training goes on: {describe(error)}")
