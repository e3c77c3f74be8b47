"""The payload encoder: any value in, valid JSON text of bounded size out."""

from collections.abc import Callable, Iterable
from typing import Any

import orjson

from otel_rollout._guard import warn_once
from otel_rollout._payload.cutting import LongField, share_out
from otel_rollout._payload.secrets import SecretKeys
from otel_rollout._payload.walk import TooBig, Walk, clean_text, number_list_json


class JsonText(str):
    """Text that this module made: valid JSON on one line, which the journal stores without escaping it again."""

    __slots__ = ()


class CutJsonText(JsonText):
    """JSON text from which something was cut to meet the limit."""

    __slots__ = ()


class Encoder:
    def __init__(self, limit: int, mask_keys: Iterable[str] = (), mask: Callable[[Any], Any] | None = None) -> None:
        self.limit = limit
        self.secrets = SecretKeys(mask_keys)
        self._mask = mask

    def encode(self, value: object) -> JsonText:
        text = self.encode_unmasked(value)
        if self._mask is None:
            return text
        try:
            masked = self._mask(orjson.loads(text.encode()))
        except Exception as error:
            warn_once("mask", f"the mask function raised {type(error).__name__}; such payloads are not recorded")
            return JsonText('"[not recorded: the mask function failed]"')
        result = self.encode_unmasked(masked)
        return CutJsonText(result) if isinstance(text, CutJsonText) else result

    def encode_unmasked(self, value: object) -> JsonText:
        """Encode without the user's mask function. Credential-like keys are masked all the same."""
        try:
            data = orjson.dumps(Walk(self.limit, self.secrets).value(value))
            if len(data) <= self.limit:
                return JsonText(data, "utf-8")
        except TooBig:
            pass
        return CutJsonText(self._cut(value), "utf-8")

    def _cut(self, value: object) -> bytes:
        # Sizes are estimates from samples, so the result is checked and the aim lowered if it missed.
        room = int(self.limit * 0.98)
        for _ in range(8):
            walk = Walk(room, self.secrets, cutting=True)
            tree = walk.value(value)
            share_out(walk.long_fields, max(walk.room, 0))
            data = orjson.dumps(tree, default=self._render, option=orjson.OPT_PASSTHROUGH_DATACLASS)
            if len(data) <= self.limit:
                return data
            room = int(room * 0.9 * self.limit / len(data))
        return b'"[cut: too large to record]"'

    def _render(self, field: LongField) -> Any:
        kept = field.kept()
        if isinstance(kept, str):
            return clean_text(kept)
        numbers = number_list_json(kept[:-1])
        try:
            if numbers and isinstance(kept[-1], str):
                return [*kept[:-1], clean_text(kept[-1][:100])]
            return Walk(self.limit * 2, self.secrets).value(kept)
        except TooBig:  # something large hid among the numbers
            return "[cut: too large to record]"
