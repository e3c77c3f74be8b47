"""One pass over a value that leaves only what orjson writes faithfully. It never changes or consumes the value."""

import array
import dataclasses
import datetime
import enum
import math
import os
import types
import uuid
from collections import OrderedDict, UserList, UserString, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import orjson

from otel_rollout._base.interruptions import reraise_interruption
from otel_rollout._payload import arrays, budget
from otel_rollout._payload.base_walk import FEW, LONG, MAX_REPR, TooBig
from otel_rollout._payload.budget import CONTAINER, ENTRY, Stopwatch
from otel_rollout._payload.container_walk import ContainerWalk
from otel_rollout._payload.number_lists import non_finite_name
from otel_rollout._payload.text_walk import OVERLAP
from otel_rollout._payload.weight import Look

_MAX_DEPTH = 40
_MAX_OBJECT_DEPTH = 2  # a plain object's attributes may lead to the whole program
_MAX_BYTES_SHOWN = 256
_MAX_INTEGER_BITS = 14_000  # printing is quadratic, and Python refuses a little above this
_MAX_TYPES = 2000

_readers: dict[type, Callable[["Walk", Any], Any]] = {}
_slow_types: set[type] = set()


class Walk(ContainerWalk):
    """Chooses how each value is read, and reads objects that are neither text nor plain containers."""

    __slots__ = ()

    _object_depth = 0

    def value(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._text(value)
        self.room -= 2
        if kind is not dict and kind is not list:
            if value is None or kind is bool or (kind is int and -(2**63) <= value < 2**63):
                return value
            if kind is float:
                return value if math.isfinite(value) else non_finite_name(value)
        ancestors = self._ancestors
        if (identity := id(value)) in ancestors:
            return "[cycle]"
        if len(ancestors) >= _MAX_DEPTH:
            self.cut = True
            return "[cut: nested too deeply]"
        if self.work < 0:
            return self._too_costly(kind)
        ancestors.append(identity)
        try:
            if kind is dict:
                return self._dict(value)
            if kind is list or kind is tuple:
                return self._sequence(value)
            self.work -= budget.OBJECT
            return (_readers.get(kind) or _choose_reader(value))(self, value)
        except TooBig:
            raise
        except Exception as error:  # the user's __repr__, property or mapping, not our code
            reraise_interruption(error)
            self.work -= 20 * budget.REPR
            return f"<{kind.__name__}: unreadable, {type(error).__name__}>"
        finally:
            ancestors.pop()

    def _object_as_key(self, key: object) -> str:
        inner = Walk(MAX_REPR, self._secrets, allowed := min(self.work, 100 * CONTAINER) + CONTAINER)
        inner._reserves = (0,)
        try:
            plain = inner.value(key)
            name = plain if type(plain) is str else str(orjson.loads(orjson.dumps(plain)))
        except TooBig:
            name = self._too_costly(type(key))
        self.work -= allowed - inner.work + budget.NEW_KEY
        return name

    def _model(self, value: Any) -> Any:
        # Read the fields directly: model_dump() would copy every token id and run the user's serialisers.
        extra = getattr(value, "__pydantic_extra__", None)
        self.work += budget.OBJECT - 2 * ENTRY - (len(extra) * budget.FLOAT if extra else 0)
        return self._dict({**vars(value), **extra} if extra else vars(value))

    def _dataclass(self, value: Any) -> Any:
        return self._dict({field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)})

    def _named_tuple(self, value: Any) -> Any:
        return self._dict(dict(zip(type(value)._fields, value, strict=True)))

    def _array(self, value: Any) -> Any:
        self.work -= 2 * budget.OBJECT
        if (values := arrays.array_values(value)) is None:
            self.work -= 2 * budget.REPR
            return self.value(arrays.describe_array(value))
        size = math.prod(value.shape)
        if self.cutting or size <= LONG or size * budget.INTEGER > self.number_credit:
            self.work -= size * budget.CONVERTED_NUMBER
        if size > LONG and len(values) == size and type(values[0]) is list:  # a column
            self.work -= size * ENTRY
        return self._sequence(values) if type(values) is list else self.value(values)

    def _image(self, value: Any) -> Any:
        return self._image_fields(value)

    def _image_fields(self, value: Any) -> Any:
        return self.value(arrays.describe_image(value))

    def _mapping(self, mapping: Any) -> Any:
        if type(mapping) in _slow_types:
            return self._too_costly(type(mapping))
        self.work -= budget.OBJECT
        return self._entries(mapping, self._fetched(mapping), len(mapping))

    def _fetched(self, mapping: Any) -> Iterator[tuple[Any, Any]]:
        """A mapping of the user's may compute or load each item."""
        watch = Stopwatch()
        for entry in mapping.items():
            self.work -= budget.OBJECT
            self._charge_call(type(mapping), watch.lap())
            yield entry
            if type(entry[1]) is not str:
                watch.lap()

    def _charge_call(self, kind: type, spent: int) -> None:
        self.work -= spent
        if spent > budget.SLOW_CALL and len(_slow_types) < _MAX_TYPES:
            _slow_types.add(kind)

    def _scalar(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return self.value(value.value if isinstance(value.value, str) else value.name or repr(value))
        if isinstance(value, str):
            return self._text(str.__str__(value))
        if isinstance(value, float):
            return self.value(float(value))
        if isinstance(value, int):
            if (bits := value.bit_length()) > _MAX_INTEGER_BITS:
                self.cut = True
                return f"[cut: an integer of {bits} bits]"
            self.work -= bits * bits // 500
            return self.value(int(value) if bits < 64 else str(value))
        if isinstance(value, bytes | bytearray | memoryview):
            self.work -= budget.REPR
            return self._bytes(value.cast("B") if isinstance(value, memoryview) else value)
        if isinstance(value, uuid.UUID):
            return self._text(str(value))
        return self.value(os.fspath(value) if isinstance(value, os.PathLike) else value.isoformat())

    def _bytes(self, value: Any) -> Any:
        missing = len(value) - _MAX_BYTES_SHOWN
        shown = repr(bytes(value[:_MAX_BYTES_SHOWN]))
        return self._text(shown + (self._mark(missing, "bytes") if missing > 0 else ""))

    def _printed(self, value: Any) -> Any:
        kind, look = type(value), Look()
        avoided = kind in _slow_types or look.holds_much(value)
        self.work -= budget.REPR + look.visits * CONTAINER
        if avoided:
            return self._unprinted(value)
        watch = Stopwatch()
        try:
            text = repr(value)
        finally:
            self._charge_call(kind, watch.lap())
        shown, cost = self._secrets.scan(text[: MAX_REPR + OVERLAP], printed=True)
        self.work -= cost
        if len(text) > MAX_REPR:
            shown = shown[: max(len(shown) - min(len(text) - MAX_REPR, OVERLAP), 0)]
            shown += self._mark(len(text) - MAX_REPR, "characters")
        return self._text(shown)

    def _unprinted(self, value: Any) -> Any:
        """Only what the repr is known to show: another attribute may be left out of it for a reason."""
        kind = type(value)
        if isinstance(value, UserList | UserString):
            return self.value(value.data)
        if isinstance(value, array.array):
            return (
                [*self._items(value[:LONG]), self._mark(len(value) - LONG, "items")]
                if len(value) > LONG
                else self._items(value)
            )
        if fields := getattr(kind, "__attrs_attrs__", None):
            return self._dict({field.name: getattr(value, field.name, None) for field in fields if field.repr is True})
        mark = self._too_costly(kind)
        return [mark, self.value(value.args)] if isinstance(value, BaseException) else mark

    def _attributes(self, value: Any) -> Any:
        attributes = getattr(value, "__dict__", {})
        if self._object_depth >= _MAX_OBJECT_DEPTH:
            return f"<{type(value).__name__}>"
        self.work -= len(attributes) * ENTRY
        if self.work < 0 and len(attributes) > FEW:
            self.work += len(attributes) * ENTRY
            return self._too_costly(type(value))
        if not (public := {name: item for name, item in attributes.items() if not name.startswith("_")}):
            return f"<{type(value).__name__}>"
        self._object_depth += 1
        try:
            return self._dict(public)
        finally:
            self._object_depth -= 1


def _reader_for(value: Any) -> Callable[[Walk, Any], Any]:
    kind: Any = type(value)
    if hasattr(kind, "__pydantic_fields_set__") or hasattr(kind, "__fields_set__"):
        return Walk._model
    if dataclasses.is_dataclass(kind):
        return Walk._dataclass
    if arrays.is_array(value):
        return Walk._array
    if arrays.is_image(value):
        return Walk._image
    if kind in (OrderedDict, defaultdict):
        return Walk._dict
    if issubclass(kind, Mapping):
        return Walk._mapping
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return Walk._named_tuple
    if issubclass(kind, list | tuple):
        return Walk._sequence
    if issubclass(kind, set | frozenset | deque):
        return Walk._items
    scalars = (enum.Enum, str, float, int, bytes, bytearray, memoryview, os.PathLike, datetime.date, datetime.time)
    if issubclass(kind, (*scalars, uuid.UUID)):
        return Walk._scalar
    if kind.__repr__ is object.__repr__ or issubclass(kind, types.SimpleNamespace):
        return Walk._attributes
    return Walk._printed


def _choose_reader(value: Any) -> Callable[[Walk, Any], Any]:
    if len(_readers) >= _MAX_TYPES:
        _readers.clear()
    reader = _readers[type(value)] = _reader_for(value)
    return reader
