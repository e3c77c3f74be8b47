"""The part of the walk that masks and cuts text."""

import math
import re
from typing import Any

import orjson

from otel_rollout._payload import budget
from otel_rollout._payload.base_walk import LONG, MAX_REPR, BaseWalk, TooBig
from otel_rollout._payload.budget import CONTAINER, LONG_TEXT
from otel_rollout._payload.json_text import clean_text
from otel_rollout._payload.secret_text import TooCostly
from otel_rollout._payload.truncation import TEXT

_MAX_MESSAGE = 50_000
OVERLAP = 700  # masked beyond a cut, so that the cut cannot hide what gives a credential away

may_give_a_credential = re.compile("[:=_'\"BJ-]").search


class TextWalk(BaseWalk):
    __slots__ = ()

    _long_text_credit = budget.LONG_TEXTS
    _text_credit = 0

    def _text(self, text: str) -> Any:
        size = len(text)
        if size < 80 and text.isascii() and not may_give_a_credential(text):
            self.room -= size + 3
            return text
        if self.cutting:
            if size > LONG:
                self.work -= 4 * CONTAINER + min(size, MAX_REPR) * budget.SCANNED_CHARACTER
                sample = clean_text(text[:: size // LONG])
                return self._long_field(text, TEXT, (len(orjson.dumps(sample)) - 2) / len(sample))
        elif size > self.room and (self.room < self.work // 4 or self._text_credit > 0):
            raise TooBig  # with more room than that, it is the work that cuts it
        return self._long_text(text) if size > MAX_REPR else self._whole_text(text)

    def _long_text(self, text: str) -> Any:
        size = len(text)
        if size <= _MAX_MESSAGE and self._text_credit > 0:
            return self._whole_text(text)
        before, credit = self.work, self._long_text_credit if size > _MAX_MESSAGE else 0
        self.work += credit
        text = self.beginning_of_text(text, size)
        self._long_text_credit -= min(before + credit - self.work, credit)
        self.work = min(self.work, before)
        self.room -= len(text) + 3
        return text

    def _whole_text(self, text: str) -> str:
        size = len(text)
        self.room -= size + 3
        if (cost := self._secrets.harmless.get(hash(text))) is None:
            text, cost = self._secrets.scan(text)
        if not text.isascii():
            text = clean_text(text)
            cost += size * budget.OTHER_CHARACTER
        if self._text_credit > 0:
            self._text_credit -= size + cost
        else:
            self.work -= LONG_TEXT + size + cost
        return text

    def beginning_of_text(self, text: str, count: int) -> str:
        """At most `count` characters, and fewer if they cost too much to mask and write."""
        rate = budget.ASCII_CHARACTER if text.isascii() else budget.OTHER_CHARACTER
        if count > MAX_REPR and count * (rate + 1) > self.work:
            count = self._affordable(count, rate + budget.SCANNED_CHARACTER)
        while True:
            shown = text if count >= len(text) else text[: count + OVERLAP]
            allowance = math.inf if count <= MAX_REPR else max(self.work - count * rate, 10 * budget.REPR)
            try:
                cost = self._secrets.harmless.get(hash(shown))
                masked, cost = self._secrets.scan(shown, allowance) if cost is None else (shown, cost)
                if cost <= allowance:
                    break
            except TooCostly:
                pass
            self.work -= int(allowance) * 2 // 3
            count = self._affordable(count // 4, 2 * budget.SCANNED_CHARACTER)
        self.work -= LONG_TEXT + cost + len(shown) * rate
        if count >= len(text):
            return clean_text(masked)
        kept = count if masked is shown else min(count, max(len(masked) - (len(shown) - count), 0))
        return clean_text(masked[:kept]) + self._mark(len(text) - count, "characters")

    def _affordable(self, count: int, rate: int) -> int:
        self.out_of_work = True
        return min(count, max(self.work // 2 // rate, MAX_REPR))
