"""What actions report while they run."""

import enum
from dataclasses import dataclass
from typing import Any


class ActionState(str, enum.Enum):
    Preceding = "Preceding"
    Running = "Running"
    Done = "Done"
    Error = "Error"
    Stopped = "Stopped"


@dataclass
class Event:
    action_class: type
    action_id: str
    action_state: ActionState
    description: str | None = None
    data: Any = None


class EventHandler:
    def dispatch(self, event: Event) -> None:
        """Called in the thread that made the event. An exception here is told once, and the action goes on."""
