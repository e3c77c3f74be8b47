"""Times a block on the CPU's clock, or on a CUDA stream."""

import enum
import sys
import time
from typing import Any

from otel_rollout._base.log import warn_once


class TimerDevice(str, enum.Enum):
    CPU = "cpu"
    CUDA = "cuda"


def _cuda() -> Any:
    # A program that has not imported torch has no CUDA work of torch's to time.
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_available():
        return torch.cuda
    warn_once("cuda timer", "TimerDevice.CUDA was asked for, but CUDA is not available: the CPU's clock is used")
    return None


class Timer:
    """Starts when it is made."""

    def __init__(self, name: str, device: TimerDevice = TimerDevice.CPU, device_sync: bool = False) -> None:
        self.name = name
        self._cuda = _cuda() if TimerDevice(device.lower()) is TimerDevice.CUDA else None
        self._device_sync = device_sync
        self._stopped_at: Any = None
        self._started_at = self._now()

    def _now(self) -> Any:
        if self._cuda is None:
            return time.perf_counter()
        if self._device_sync:
            self._cuda.synchronize()
        event = self._cuda.Event(enable_timing=True)
        event.record()
        return event

    def _stop(self) -> None:
        self._stopped_at = self._now()

    @property
    def elapsed_time(self) -> float:
        """Seconds, so far or in all. On CUDA, reading it waits for the timed work to finish."""
        end = self._now() if self._stopped_at is None else self._stopped_at
        if self._cuda is None:
            return float(end - self._started_at)
        # The two may be on different streams, so the later one says nothing of the earlier.
        self._started_at.synchronize()
        end.synchronize()
        return float(self._started_at.elapsed_time(end)) / 1000


class CompiledTimer:
    """Stands in for a Timer under torch.compile, where no clock can be read."""

    elapsed_time = float("nan")

    def __init__(self, name: str) -> None:
        self.name = name
