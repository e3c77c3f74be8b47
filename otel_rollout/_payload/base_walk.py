"""What a walk over a value may spend, and how it marks what it leaves out."""

from typing import Any

from otel_rollout._payload import budget
from otel_rollout._payload.budget import CONTAINER
from otel_rollout._payload.secrets import SecretKeys
from otel_rollout._payload.truncation import TEXT, LongField, cut_mark

MAX_REPR = 2000
LONG = 200
FEW = 32


class TooBig(Exception):
    """The value does not fit whole."""


class BaseWalk:
    """Spends `room` in bytes and `work` in nominal nanoseconds.

    Out of work, it cuts where it stands. Out of room, it raises TooBig, or with `cutting` stops short and collects
    the long fields. TextWalk, ContainerWalk and Walk each add one family of values.
    """

    __slots__ = ("__dict__", "_ancestors", "_secrets", "cutting", "long_fields", "room", "work")

    # Defaults on the classes, since most walks are tiny and never touch them.
    cut = False
    out_of_work = False
    _reserves: tuple[int, ...] = budget.RESERVES

    def __init__(self, room: int, secrets: SecretKeys, work: int = budget.TOTAL, cutting: bool = False) -> None:
        self.room = room
        self.work = work
        self.cutting = cutting
        self.long_fields: list[LongField] = []
        self._secrets = secrets
        self._ancestors: list[int] = []

    def _too_costly(self, kind: type) -> str:
        self.cut = self.out_of_work = True
        self.room -= 50
        self.work -= CONTAINER
        return f"[cut: {kind.__name__}, too costly to record]"

    def _mark(self, count: int, unit: str) -> str:
        self.cut = True
        return cut_mark(count, unit)

    def _draw_reserve(self) -> bool:
        """Let the values that follow a large one be recorded, on half of what their depth has left."""
        level = min(max(len(self._ancestors), 1), len(self._reserves)) - 1
        reserves = list(self._reserves)
        grant = reserves[level] = reserves[level] // 2
        self._reserves = tuple(reserves)
        if level == 0 and grant:
            grant = max(grant, 50 * CONTAINER)
        if grant < 10 * CONTAINER:
            return False
        self.work = grant
        return True

    def _hold_back(self, least_cost: int) -> int:
        """A container that cannot be whole gets only a preview. Returns the work to hand back after it."""
        if least_cost <= self.work:
            return 0
        held = max(self.work - min(budget.PREVIEW, self.work // 2), 1)
        self.work -= held
        return held

    def _long_field(self, value: Any, rank: int, bytes_per_item: float) -> LongField:
        self.room -= 50
        shallow = len(self._ancestors) <= (2 if rank == TEXT else 3)
        self.long_fields.append(LongField(value, rank, bytes_per_item, bytes_per_item * len(value), shallow))
        return self.long_fields[-1]
