"""One pass over a value that leaves only what orjson writes faithfully. It never changes or consumes the value."""

import dataclasses
import datetime
import enum
import math
import os
import types
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import orjson

from otel_rollout._payload import arrays
from otel_rollout._payload.cutting import FLOATS, INTEGERS, TEXT, LongField, cut_mark
from otel_rollout._payload.secrets import MASK, SecretKeys

_MAX_DEPTH = 40
_MAX_OBJECT_DEPTH = 2  # a plain object's attributes may lead to the whole program
_MAX_REPR = 2000
_MAX_BYTES_SHOWN = 256
_LONG = 200
_NUMBERS = (int, float)


class TooBig(Exception):
    """The value does not fit whole."""


def clean_text(text: str) -> str:
    """Spell out lone surrogates, which no backend can store."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def non_finite_name(number: float) -> str:
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def number_list_json(numbers: Any) -> bytes | None:
    """Serialise without a Python step per number. None if anything but finite numbers is inside."""
    try:
        text = orjson.dumps(numbers)
    except TypeError:
        return None
    return None if b"n" in text or b'"' in text else text


class Walk:
    """Raises TooBig once `room` bytes are used, or with `cutting` stops short and collects the long fields."""

    __slots__ = ("_ancestors", "_object_depth", "_secrets", "cutting", "long_fields", "room")

    def __init__(self, room: int, secrets: SecretKeys, cutting: bool = False) -> None:
        self.room = room
        self.cutting = cutting
        self.long_fields: list[LongField] = []
        self._secrets = secrets
        self._ancestors: list[int] = []
        self._object_depth = 0

    def value(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._text(value)
        self.room -= 2
        if value is None or kind is bool:
            return value
        if kind is int and -(2**63) <= value < 2**63:
            return value
        if kind is float:
            return value if math.isfinite(value) else non_finite_name(value)
        ancestors = self._ancestors
        if (identity := id(value)) in ancestors:
            return "[cycle]"
        if len(ancestors) >= _MAX_DEPTH:
            return "[cut: nested too deeply]"
        ancestors.append(identity)
        try:
            if kind is dict:
                return self._mapping(value)
            if kind is list or kind is tuple:
                return self._sequence(value)
            return self._other(value)
        except TooBig:
            raise
        except Exception as error:  # the user's __repr__, property or mapping, not our code
            return f"<{kind.__name__}: unreadable, {type(error).__name__}>"
        finally:
            ancestors.pop()

    def _text(self, text: str) -> Any:
        if self.cutting and len(text) > _LONG:
            sample = clean_text(text[:: len(text) // _LONG])
            return self._long_field(text, TEXT, (len(orjson.dumps(sample)) - 2) / len(sample))
        self.room -= len(text) + 3
        if self.room < 0 and not self.cutting:
            raise TooBig
        return text if text.isascii() else clean_text(text)

    def _long_field(self, value: Any, rank: int, bytes_per_item: float) -> LongField:
        self.room -= 50
        self.long_fields.append(LongField(value, rank, bytes_per_item, bytes_per_item * len(value)))
        return self.long_fields[-1]

    def _mapping(self, mapping: Mapping[Any, Any]) -> dict[str, Any]:
        if self.cutting:
            return self._cut_mapping(mapping)
        if len(mapping) * 4 > self.room:
            raise TooBig
        result = {}
        secrets = self._secrets
        for key, item in mapping.items():
            if type(key) is not str or not key.isascii():
                key = self._key(key, mapping)
            self.room -= len(key) + 3
            if secrets[key] and secrets.hides(key, item):
                result[key] = MASK
            else:
                result[key] = self._text(item) if type(item) is str else self.value(item)
        if self.room < 0:
            raise TooBig
        return result

    def _cut_mapping(self, mapping: Mapping[Any, Any]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for position, (key, item) in enumerate(mapping.items()):
            left = len(mapping) - position
            if self.room <= 0:
                result["..."] = cut_mark(left, "keys")
                break
            key = self._key(key, mapping)
            # One huge entry must leave room for those after it.
            reserve = min(self.room // 2, 4096 * (left - 1))
            self.room -= reserve + len(key) + 3
            result[key] = MASK if self._secrets.hides(key, item) else self.value(item)
            self.room += reserve
        return result

    def _key(self, key: object, mapping: Mapping[Any, Any]) -> str:
        if isinstance(key, str):
            return clean_text(str.__str__(key)[:_MAX_REPR])
        name = str(Walk(_MAX_REPR, self._secrets, cutting=True).value(key))
        return f"{name} ({type(key).__name__})" if name in mapping else name

    def _sequence(self, items: Any) -> Any:
        count = len(items)
        if count and type(items[0]) in _NUMBERS and type(items[count // 2]) is type(items[-1]) is type(items[0]):
            if self.cutting:
                if count > _LONG and (sample := number_list_json(items[:: count // _LONG])):
                    rank = FLOATS if type(items[0]) is float else INTEGERS
                    return self._long_field(items, rank, len(sample) / (sample.count(b",") + 1))
            elif count * 2 > self.room:
                raise TooBig
            elif text := number_list_json(items):
                self.room -= len(text)
                return orjson.Fragment(text)
        return self._items(items)

    def _items(self, items: Collection[Any]) -> list[Any]:
        if not self.cutting and len(items) * 2 > self.room:
            raise TooBig
        result: list[Any] = []
        for item in items:
            if self.room <= 0:
                if not self.cutting:
                    raise TooBig
                result.append(cut_mark(len(items) - len(result), "items"))
                break
            result.append(self.value(item))
        return result

    def _other(self, value: Any) -> Any:
        kind = type(value)
        if hasattr(kind, "__pydantic_fields_set__") or hasattr(kind, "__fields_set__"):
            # Read the fields directly: model_dump() would copy every token id and run the user's serialisers.
            return self._mapping({**vars(value), **(getattr(value, "__pydantic_extra__", None) or {})})
        if dataclasses.is_dataclass(kind):
            return self._mapping({field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)})
        if arrays.is_array(value):
            values = arrays.array_values(value)
            return self.value(arrays.describe_array(value) if values is None else values)
        if arrays.is_image(value):
            return self.value(arrays.describe_image(value))
        if isinstance(value, Mapping):
            return self._mapping(value)
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return self._mapping(dict(zip(kind._fields, value, strict=True)))
        if isinstance(value, list | tuple | set | frozenset | deque):
            return self._items(value)
        scalar = self._scalar(value)
        return self._object(value) if scalar is None else self.value(scalar)

    def _scalar(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return value.value if isinstance(value.value, str) else value.name
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, float):
            return float(value)
        if isinstance(value, int):
            return int(value) if value.bit_length() < 64 else str(value)
        if isinstance(value, bytes | bytearray | memoryview):
            missing = len(value) - _MAX_BYTES_SHOWN
            return repr(bytes(value[:_MAX_BYTES_SHOWN])) + (cut_mark(missing, "bytes") if missing > 0 else "")
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        return None

    def _object(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind.__repr__ is not object.__repr__ and not isinstance(value, types.SimpleNamespace):
            text = repr(value)
            missing = len(text) - _MAX_REPR
            shown = self._secrets.mask_assignments(text[:_MAX_REPR])
            return self._text(shown + (cut_mark(missing, "characters") if missing > 0 else ""))
        public = {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
        if not public or self._object_depth >= _MAX_OBJECT_DEPTH:
            return f"<{kind.__name__}>"
        self._object_depth += 1
        try:
            return self._mapping(public)
        finally:
            self._object_depth -= 1
