"""Reads the per-token values that a loss function worked out and did not return."""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

_FRAMES_SEARCHED = 12


class LossValues:
    """Gets the tensors that the loss function of this name works out and does not return, such as its masks."""

    def __init__(self, function: str) -> None:
        self._function = function
        self._frame: FrameType | None = None

    def note_frame(self) -> None:
        """Call this from a hook on something that the loss function calls."""
        frame: FrameType | None = sys._getframe(1)
        for _ in range(_FRAMES_SEARCHED):
            if frame and frame.f_code.co_name == self._function:
                self._frame = frame
                return
            frame = frame and frame.f_back

    def take(self, names: Iterable[str]) -> dict[str, Any]:
        """Once it has returned: its local tensors of these names, still on their device and without their graph."""
        frame, self._frame = self._frame, None
        found = frame.f_locals if frame else {}
        return {name: found[name].detach() for name in names if hasattr(found.get(name), "detach")}
