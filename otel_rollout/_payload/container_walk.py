"""The part of the walk that goes through mappings and lists, such as chats and token ids."""

from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import Any

import orjson

from otel_rollout._payload import budget
from otel_rollout._payload.base_walk import FEW, LONG, MAX_REPR, TooBig
from otel_rollout._payload.budget import CONTAINER, ENTRY
from otel_rollout._payload.json_text import clean_text
from otel_rollout._payload.number_lists import PLAIN_KINDS, is_numpy_number, number_list_json
from otel_rollout._payload.secrets import MASK
from otel_rollout._payload.shapes import KEPT
from otel_rollout._payload.snapshots import has_fields
from otel_rollout._payload.text_walk import TextWalk
from otel_rollout._payload.truncation import FLOATS, INTEGERS

_SHORT = 16  # shorter text can give a credential only after "=" or ":"
_MAX_ROLLOUT = 1 << 18


class ContainerWalk(TextWalk):
    __slots__ = ()

    shortest_chat = FEW + 1
    number_credit = budget.ROLLOUT
    _chat_credit = budget.CHAT_MESSAGES

    def value(self, value: Any) -> Any:
        raise NotImplementedError

    def _object_as_key(self, key: object) -> str:
        raise NotImplementedError

    def _dict(self, mapping: dict[Any, Any]) -> dict[str, Any]:
        """The hot path: a few known keys, with the common values handled in line."""
        count = len(mapping)
        if count > FEW or self.cutting:
            return self._entries(mapping, mapping.items(), count)
        self.work -= CONTAINER + ENTRY * count
        result: dict[str, Any] = {}
        verdict_of = self._secrets.get
        used = 6 * count
        for key, item in mapping.items():
            if type(key) is not str or verdict_of(key, 1):
                name, recorded = self._entry(mapping, key, item)
                result[name] = recorded
                continue
            used += len(key)
            kind = type(item)
            if kind is str:
                if len(item) < _SHORT and item.isascii() and "=" not in item and ":" not in item:
                    used += len(item)
                    result[key] = item
                    continue
            elif item is None or (kind is int and -(2**63) <= item < 2**63):
                result[key] = item
                continue
            if self.work < 0:
                self._draw_reserve()
            result[key] = self._text(item) if kind is str else self.value(item)
        self.room -= used
        if self.room < 0:
            raise TooBig
        return result

    def _entry(self, mapping: Mapping[Any, Any], key: Any, item: Any) -> tuple[str, Any]:
        secrets = self._secrets
        if self.work < 0:
            self._draw_reserve()
        name = key if type(key) is str and key in secrets else self._key(key, mapping)
        self.room -= len(name) + 3
        self.work -= 2 * ENTRY
        judged = key[-200:].decode("latin-1") if type(key) is bytes else name
        if verdict := secrets[judged]:
            self.work -= CONTAINER if type(item) in PLAIN_KINDS or type(item) is str else 4 * CONTAINER
            if secrets.hides_member(mapping, judged, item):
                return name, MASK
            if verdict == KEPT and type(item) is str and len(item) <= MAX_REPR and len(item) <= self.room:
                self.room -= len(item)
                return name, clean_text(item)
        return name, self.value(item)

    def _entries(self, mapping: Mapping[Any, Any], entries: Iterable[tuple[Any, Any]], count: int) -> dict[str, Any]:
        if not self.cutting and count * 4 > self.room:
            raise TooBig
        self.work -= CONTAINER
        held = self._hold_back(count * budget.NEW_KEY // 2)
        result: dict[str, Any] = {}
        left = count
        try:
            for key, item in entries:
                if self.room <= 0 and not self.cutting:
                    raise TooBig
                if self.room <= 0 or (
                    self.work < 0 and (held or self._loads_slowly(mapping) or not self._draw_reserve())
                ):
                    self.out_of_work |= self.room > 0
                    result["..."] = self._mark(max(left, 1), "keys")
                    break
                left -= 1
                self.work -= ENTRY
                # One huge entry must leave room for those after it.
                reserve = min(self.room // 2, 4096 * max(left, 0)) if self.cutting else 0
                self.room -= reserve
                name, recorded = self._entry(mapping, key, item)
                result[name] = recorded
                self.room += reserve
        finally:
            self.work += held
        return result

    def _loads_slowly(self, mapping: Mapping[Any, Any]) -> bool:
        """The reserves are for small values, and cannot pay for more items like the last one."""
        return not isinstance(mapping, dict) and self.work < -budget.ORDINARY_CALL

    def _key(self, key: object, mapping: Mapping[Any, Any]) -> str:
        self.work -= budget.NEW_KEY
        if isinstance(key, str):
            name = str.__str__(key)[:MAX_REPR]
            return self.beginning_of_text(name, MAX_REPR) if ":" in name or "=" in name else clean_text(name)
        name = str(key) if type(key) is int and key.bit_length() < 64 else self._object_as_key(key)
        # A lazy mapping would load the item to answer.
        return f"{name} ({type(key).__name__})" if isinstance(mapping, dict) and name in mapping else name

    def _sequence(self, items: Any) -> Any:
        count = len(items)
        if not count:
            return []
        kind = type(items[-1])
        if count <= FEW:
            if kind in PLAIN_KINDS and PLAIN_KINDS.issuperset(map(type, items)) and not self.cutting:
                text, cost = number_list_json(items)
                if text:
                    self.work -= 2 * CONTAINER + count * 2 * budget.FLOAT + cost
                    self.room -= len(text)
                    return orjson.Fragment(text)
            elif count == 2 and type(items[0]) in (str, bytes):
                self.work -= CONTAINER
                if self._secrets.hides_pair(*items):
                    return [self.value(items[0]), MASK]
        elif (kind is type(items[0]) is type(items[count // 2]) and kind in PLAIN_KINDS) or _seem_numbers(items):
            if not self.cutting:
                if count * 2 > self.room:
                    raise TooBig
                return self._numbers(items)
            self.work -= 40 * CONTAINER
            if count > LONG and (sample := number_list_json(items[:: count // LONG])[0]):
                return self._long_field(
                    items, FLOATS if b"." in sample else INTEGERS, len(sample) / (sample.count(b",") + 1)
                )
        is_chat = count > FEW or (count >= self.shortest_chat and _is_record(items[0]) and _is_record(items[-1]))
        return (
            self._messages(items)
            if is_chat and _is_message(items[0]) and _is_message(items[-1])
            else self._items(items)
        )

    def _numbers(self, items: Any) -> Any:
        return self.beginning_of_numbers(items, len(items))

    def _messages(self, items: Any) -> Any:
        return self._chat(items) if FEW < len(items) <= 2 * self._chat_credit else self._items(items)

    def _chat(self, messages: Any) -> list[Any]:
        texts = [each.get("content") for each in messages[::FEW] if type(each) is dict]
        if (
            not self.cutting
            and len(texts) > 8
            and min(len(t) if type(t) is str else 0 for t in texts) * len(messages) > 2 * self.room
        ):
            raise TooBig  # before the work of masking what will not fit
        paid = min(len(messages), self._chat_credit)
        self._chat_credit -= paid
        before, outer_credit = self.work, self._text_credit
        self.work += paid * budget.MESSAGE
        self._text_credit = paid * budget.MESSAGE_TEXT
        try:
            return self._items(messages)
        finally:
            self.work, self._text_credit = min(self.work, before), outer_credit

    def beginning_of_numbers(self, items: Any, count: int) -> Any:
        """At most `count` numbers, and fewer if they cost too much to write."""
        size = len(items)
        rate = budget.INTEGER if hasattr(items[size // 2], "__index__") else budget.FLOAT
        on_credit = count * rate <= self.number_credit and size <= _MAX_ROLLOUT
        # Beyond any rollout's length, allow for the dearest case: numpy scalars, or many that are not finite.
        if not on_credit and count > LONG and count * rate * (1 if size <= _MAX_ROLLOUT else 2) > self.work:
            self.out_of_work = True
            count = min(count, max(self.work // 3 // rate, LONG))
        shown = items if count >= size else items[:count]
        text, cost = number_list_json(shown)
        if on_credit and text:
            self.number_credit -= count * rate
            self.work -= 2 * CONTAINER
        else:
            self.work -= 2 * CONTAINER + count * rate + cost
        if text is None:
            return self._items(items, count)
        self.room -= len(text)
        if count < size:
            text = b'%s%s"%s"]' % (text[:-1], b"," if count else b"", self._mark(size - count, "items").encode())
        return orjson.Fragment(text)

    def _items(self, items: Collection[Any], most: int | None = None) -> list[Any]:
        count = len(items)
        if not self.cutting and most is None and count * 2 > self.room:
            raise TooBig
        self.work -= 2 * CONTAINER
        held = 0
        if count > FEW:
            nested = isinstance(next(iter(items)), dict | list | tuple)
            held = self._hold_back(count * (ENTRY + CONTAINER if nested else ENTRY))
        result: list[Any] = []
        flag = ""
        try:
            for item in items if most is None else islice(items, most):
                if self.room <= 0:
                    if not self.cutting:
                        raise TooBig
                    break
                self.work -= ENTRY
                if self.work < 0 and (count > FEW or not self._draw_reserve()):
                    self.out_of_work = True
                    break
                if flag:
                    self.work -= budget.NEW_KEY
                    hidden, flag = self._secrets.hides_argument(flag, item), ""
                    if hidden:
                        result.append(MASK)
                        continue
                if type(item) is str:
                    if "-" in item and item[0] == "-":
                        flag = item[:100]
                    elif len(item) < _SHORT and item.isascii() and "=" not in item and ":" not in item:
                        self.room -= len(item) + 3
                        result.append(item)
                        continue
                if self.cutting and count <= FEW:  # one huge item must leave room for those after it
                    reserve = min(self.room // 2, 4096 * (count - len(result) - 1))
                    self.room -= reserve
                    result.append(self.value(item))
                    self.room += reserve
                else:
                    result.append(self.value(item))
        finally:
            self.work += held
        if len(result) < count:
            result.append(self._mark(count - len(result), "items"))
        return result


def _is_record(item: Any) -> bool:
    return type(item) is dict or has_fields(type(item))


def _is_message(item: Any) -> bool:
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", None) or getattr(item, "__slots__", ())
    # The Responses API's tool calls and results have no role.
    return "role" in fields or "content" in fields or "from" in fields or "call_id" in fields


def _seem_numbers(items: Any) -> bool:
    kinds = {type(items[0]), type(items[len(items) // 2]), type(items[-1])}
    return all(map(is_numpy_number, kinds - PLAIN_KINDS))
