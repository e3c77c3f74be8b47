"""Follows a rollout's turns, so that its root can hold the prompt and the final transcript."""

import re
from typing import Any

import orjson

from otel_rollout._base import keys
from otel_rollout._payload.encoder import JsonText
from otel_rollout._runtime.decoder import DecodedText, Job
from otel_rollout._runtime.recorder import Recorder
from otel_rollout._tracing.spans import OpenSpan
from otel_rollout._tracing.text_cache import TextCache
from otel_rollout._tracing.tokens import MAX_TOKENS, added_text, drift_position, token_list

MESSAGE_ARGUMENTS = ("messages", "raw_prompt")
# A larger payload is on the op already, and would only be ids again.
_MAX_COPIED = 4096


class Conversation:
    def __init__(self) -> None:
        self.has_input = self.has_output = False
        self.root_output: JsonText | None = None
        self.first_input: JsonText | None = None
        self.first_chat_input: JsonText | None = None
        self.last_output: JsonText | None = None
        self.last_chat_turn: tuple[JsonText, JsonText] | None = None
        self.prompt_messages: list[Any] | None = None
        # The latest token sequence, where the model wrote in it, and how to decode it.
        self.ids: list[int] = []
        self.prompt_length = 0
        self.generated_ranges: list[tuple[int, int]] = []
        self.cache: TextCache | None = None
        # The framework's, for ops whose owner has none.
        self.tokenizer: Any = None
        self.adds_plain_text = False
        self._leading_op = ""
        self._sequence_by_op: dict[str, list[int]] = {}

    def cache_for(self, tokenizer: Any) -> TextCache:
        if self.cache is None:
            self.cache = TextCache(tokenizer)
        return self.cache if self.cache.tokenizer is tokenizer else TextCache(tokenizer)

    def begin_turn(self, op: str, given: Any) -> tuple[list[int] | None, int | None]:
        """A private copy of the prompt's ids, and where they stop repeating the previous turn, if they do.

        Turns are compared op by op, so that a judge model's call is not taken for the policy's next turn.
        """
        previous = self._sequence_by_op.pop(op, None)
        if previous is None:
            return token_list(given), None
        known = len(previous)
        if type(given) is list and known <= len(given) <= MAX_TOKENS:
            # Growing the previous turn's list copies only the new tokens. Its readers use their own ranges.
            previous += given[known:]
            if previous == given:
                return previous, None
            del previous[known:]
        prompt = token_list(given)
        return prompt, drift_position(previous, prompt) if prompt else None

    def add_turn(self, op: str, ids: list[int], prompt_length: int) -> None:
        self._sequence_by_op[op] = ids
        self._leading_op = self._leading_op or op
        if op == self._leading_op:
            if not self.generated_ranges or (ids is not self.ids and drift_position(self.ids, ids) is not None):
                self.prompt_length, self.generated_ranges = prompt_length, []
            self.ids = ids
            self.generated_ranges.append((prompt_length, len(ids)))

    def add_chat_turn(self, input: JsonText, output: JsonText) -> None:
        self.first_chat_input, self.last_chat_turn = self.first_chat_input or input, (input, output)

    def set_tokens(self, prompt: list[int], response: list[int], mask: list[int]) -> None:
        """The framework's own account of the finished rollout, where 1 in `mask` is a token that the model wrote."""
        self.ids, self.prompt_length, self.adds_plain_text = prompt + response, len(prompt), True
        runs = re.finditer(b"\x01+", bytes(map(bool, mask)))
        self.generated_ranges = [(len(prompt) + run.start(), len(prompt) + run.end()) for run in runs]

    def complete_root(self, root: OpenSpan, recorder: Recorder) -> Job | None:
        if not recorder.captures:
            return None
        if self.first_chat_input and self.prompt_messages is None:
            self.prompt_messages = _messages_in(self.first_chat_input)
        if not self.has_input and self.prompt_messages:
            self.has_input = True
            root.set_payload(keys.INPUT, recorder.encoder.encode_unmasked({"messages": self.prompt_messages}))
        elif not self.has_input and self.first_input and len(self.first_input) <= _MAX_COPIED:
            root.set_payload(keys.INPUT, self.first_input)
        if self.has_output:
            return None
        if self.last_chat_turn and (messages := _messages_in(self.last_chat_turn[0])) and not self.adds_plain_text:
            answer = _as_message(orjson.loads(self.last_chat_turn[1].encode()))
            if answer or not self.ids:
                root.set_output(recorder.encoder.encode_unmasked({"messages": messages + ([answer] if answer else [])}))
                return None
        if self.tokenizer is not None:
            self.cache_for(self.tokenizer)
        if self.ids and self.cache and recorder.decodes:
            span_id = root.span.get_span_context().span_id
            return recorder.decoder.promise(span_id, len(self.ids), lambda: self._decode(recorder))
        if self.last_output and len(self.last_output) <= _MAX_COPIED and not self.adds_plain_text:
            root.set_output(self.last_output)
        return None

    def _decode(self, recorder: Recorder) -> DecodedText:
        assert self.cache is not None
        cache, ids, position = self.cache, self.ids, self.prompt_length
        markup = _markup_pattern(cache.tokenizer)

        def message(role: str, begin: int, end: int) -> dict[str, str]:
            return {"role": role, "content": markup.sub("", cache.text(ids, begin, end)).strip()}

        prompt = self.prompt_messages or [message("user", 0, position)]
        messages = list(prompt)
        for begin, end in [*self.generated_ranges, (len(ids), len(ids))]:
            messages += [message("tool", position, begin)] if begin > position else []
            messages += [message("assistant", begin, end)] if end > begin else []
            position = end
        members: dict[str, Any] = {"messages": messages}
        if self.adds_plain_text:
            members["prompt_text"] = cache.text(ids, 0, self.prompt_length)
            members["response_text"] = cache.text(ids, self.prompt_length)
        return added_text(
            recorder.background_encoder, self.root_output, members, None if self.has_input else {"messages": prompt}
        )


def _markup_pattern(tokenizer: Any) -> re.Pattern[str]:
    """Chat-template tokens and the role names after them. The ops' `prompt_text` and `response_text` keep these."""
    special = getattr(tokenizer, "all_special_tokens", None)
    tokens = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) if isinstance(special, list) else ""
    return re.compile(rf"(?:{tokens})(?:(?:system|user|assistant|tool)\n)?" if tokens else "(?!)")


def _messages_in(input: JsonText) -> list[Any] | None:
    arguments = orjson.loads(input.encode())
    found = [arguments.get(name) for name in MESSAGE_ARGUMENTS] if isinstance(arguments, dict) else []
    return next((messages for messages in found if isinstance(messages, list)), None)


def _as_message(output: Any) -> dict[str, Any] | None:
    if isinstance(output, dict):
        if isinstance(output.get("choices"), list) and output["choices"]:
            return _as_message(output["choices"][0])
        if "role" in output:
            return output
        return next((_as_message(output[key]) for key in ("message", "content", "text") if key in output), None)
    return {"role": "assistant", "content": output} if isinstance(output, str) else None
