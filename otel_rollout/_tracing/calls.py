"""One traced call of an op."""

from collections.abc import Callable, Iterable
from typing import Any

from opentelemetry.context import get_current

from otel_rollout._base import keys
from otel_rollout._base.guard import guarded
from otel_rollout._payload.encoder import JsonText
from otel_rollout._payload.walk import clean_text
from otel_rollout._runtime import lifecycle
from otel_rollout._runtime.decoder import DecodedText
from otel_rollout._runtime.recorder import Recorder, State
from otel_rollout._runtime.scope import scope_in
from otel_rollout._tracing import tokens
from otel_rollout._tracing.arguments import Binder
from otel_rollout._tracing.spans import NOTHING, OpenSpan, start_with
from otel_rollout._tracing.text_cache import TextCache
from otel_rollout._tracing.transcript import Conversation
from otel_rollout._tracing.values import field_of
from otel_rollout._tracing.wrapping import attribute_of

KINDS = ("op", "llm", "tool", "reward")
_PLAIN_TYPES = (str, int, float, bool, list, tuple, type(None))
_NO_SPAN = OpenSpan()


class Op:
    """What is known of an op before any call. It is pickled with its function, so no call may change it."""

    def __init__(self, function: Callable[..., Any], name: str | None, kind: str, ignore: Iterable[str]) -> None:
        self.name = clean_text(name or attribute_of(function, "__qualname__", str) or type(function).__qualname__)
        self.kind = kind
        self.ignore = tuple(ignore)
        self.binder = Binder(function)
        self.attributes = {keys.KIND: kind}
        if kind == "llm":
            self.attributes[keys.OPERATION] = "chat"
        elif kind == "tool":
            tool_name = self.name if name else self.name.rpartition("<locals>.")[2]
            self.attributes |= {keys.OPERATION: "execute_tool", keys.TOOL_NAME: tool_name}


class Call:
    """It exists before its span does, so that the wrapper can end the span wherever an interruption comes."""

    __slots__ = ("_chat_input", "_conversation", "_limit", "_op", "_owner", "_prompt", "_recorder", "span")
    _recorder: Recorder
    _conversation: Conversation | None

    def __init__(self, op: Op) -> None:
        self._op = op
        self.span = _NO_SPAN
        self._prompt: list[int] | None = None
        self._chat_input: JsonText | None = None
        self._limit: int | None = None

    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenSpan:
        with guarded:
            recorder = State.recorder or lifecycle.recorder()
            context = get_current()
            scope = scope_in(context)
            if recorder is not None and not scope.muted:
                self._recorder = recorder
                self._conversation = scope.rollout.conversation if scope.rollout else None
                self._owner, inputs = self._op.binder.bind(args, kwargs)
                self.span = start_with(recorder, context, scope, self._op.name, self._read_inputs(inputs))
        return self.span

    def _read_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        op, conversation, attributes = self._op, self._conversation, self._op.attributes.copy()
        for name in op.ignore:
            inputs.pop(name, None)
        extra = inputs.get(op.binder.extra)
        if extra:
            for name in op.ignore:
                extra.pop(name, None)
        named = {**extra, **inputs} if extra else inputs
        if op.kind == "llm":
            self._limit = tokens.requested_limit(named)
        if "prompt_ids" in named and conversation:
            self._prompt, drift = conversation.begin_turn(op.name, named["prompt_ids"])
            if drift is not None:
                attributes[keys.DRIFT_POSITION] = drift  # type: ignore[assignment]
        elif "prompt_ids" in named:
            self._prompt = tokens.token_list(named["prompt_ids"])
        if self._recorder.captures:
            text = attributes[keys.INPUT] = self._recorder.encoder.encode(inputs)
            if conversation:
                conversation.first_input = conversation.first_input or text
                if "messages" in inputs or "raw_prompt" in inputs:
                    self._chat_input = text
                    conversation.first_chat_input = conversation.first_chat_input or text
        return attributes

    def finish(self, output: Any = NOTHING, error: BaseException | None = None) -> None:
        span = self.span
        span.detach()
        if span.recorder:
            with guarded:
                self._read_output(output)
            span.end(error)

    def _read_output(self, output: Any) -> None:
        kind, conversation = self._op.kind, self._conversation
        text = None if output is NOTHING else self.span.set_output(output)
        if conversation and text and kind != "reward":
            conversation.last_output = text
            if kind == "llm" and self._chat_input:
                conversation.last_chat_turn = (self._chat_input, text)
        tokenizer = self._tokenizer()
        if self._prompt is None and tokenizer is None and kind != "llm":
            return
        if output is NOTHING or type(output) in _PLAIN_TYPES or isinstance(output, JsonText):
            output = {}

        generated = tokens.generated_ids(output)
        prompt = tokens.token_list(field_of(output, "prompt_ids")) or self._prompt
        if kind == "llm":
            self.span.set(tokens.turn_attributes(output, prompt, generated, self._limit))
        is_turn = conversation and self._prompt and generated is not None
        ids, prompt_length = prompt or [], len(prompt or ())
        ids += generated or ()  # in place: the prompt is a copy already
        if conversation and is_turn:
            conversation.add_turn(self._op.name, ids, prompt_length)
        if tokenizer is None or (prompt is None and generated is None):
            return

        wanted = {
            "prompt_text": (0, prompt_length) if prompt_length else None,
            "response_text": None if generated is None else (prompt_length, len(ids)),
        }
        ranges = {name: part for name, part in wanted.items() if part and field_of(output, name) is None}
        cache = conversation.cache_for(tokenizer) if conversation and prompt_length else TextCache(tokenizer)
        encoder = self._recorder.background_encoder

        def decode() -> DecodedText:
            return tokens.added_text(encoder, text, {name: cache.text(ids, *part) for name, part in ranges.items()})

        self._recorder.decoder.promise(self.span.span.get_span_context().span_id, len(ids), decode)

    def _tokenizer(self) -> Any:
        if not self._recorder.decodes:
            return None
        owned = None if self._owner is None else field_of(self._owner, "tokenizer")
        if hasattr(owned, "decode"):
            return owned
        frameworks = self._conversation.tokenizer if self._conversation else None
        return self._recorder.tokenizer if frameworks is None else frameworks
