"""One traced call of an op."""

from collections.abc import Callable, Iterable
from typing import Any

from opentelemetry.context import Context, get_current

from otel_rollout._base import keys
from otel_rollout._base.guard import guarded
from otel_rollout._journal.span_record import merge_text
from otel_rollout._messages import SpanData, engine_output_as_data
from otel_rollout._payload.encoder import JsonText
from otel_rollout._payload.walk import clean_text
from otel_rollout._runtime import lifecycle
from otel_rollout._runtime.decoder import DecodedText
from otel_rollout._runtime.recorder import Recorder, State
from otel_rollout._runtime.scope import scope_in
from otel_rollout._tracing import gen_ai, tokens
from otel_rollout._tracing.arguments import Binder
from otel_rollout._tracing.spans import NOTHING, OpenSpan, start_with
from otel_rollout._tracing.text_cache import TextCache
from otel_rollout._tracing.transcript import PLACE_KEY, Conversation, Place
from otel_rollout._tracing.values import field_of
from otel_rollout._tracing.wrapping import attribute_of

KINDS = ("op", "llm", "tool", "reward")
_PLAIN_TYPES = (str, int, float, bool, list, tuple, type(None))
_TEXT_FIELDS = frozenset(("text", "content", "message", "choices", "response_text", "prompt_text"))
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
            self.attributes |= {keys.OPERATION: "chat", keys.PROVIDER: gen_ai.UNKNOWN_PROVIDER}
        elif kind == "tool":
            tool_name = self.name if name else self.name.rpartition("<locals>.")[2]
            self.attributes |= {keys.OPERATION: "execute_tool", keys.TOOL_NAME: tool_name}


class Call:
    """It exists before its span does, so that the wrapper can end the span wherever an interruption comes."""

    __slots__ = (
        "_attributes",
        "_conversation",
        "_has_chat",
        "_op",
        "_owner",
        "_place",
        "_prompt",
        "_recorder",
        "_request",
        "span",
    )
    _recorder: Recorder
    _conversation: Conversation | None
    _attributes: dict[str, Any]
    _has_chat: bool

    def __init__(self, op: Op) -> None:
        self._op = op
        self.span = _NO_SPAN
        self._prompt: list[int] | None = None
        self._request = gen_ai.NO_REQUEST
        self._place: Place | None = None

    @property
    def is_model_call(self) -> bool:
        return self._op.kind == "llm"

    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenSpan:
        with guarded:
            recorder = State.recorder or lifecycle.recorder()
            context = get_current()
            scope = scope_in(context)
            if recorder is not None and not scope.muted:
                self._recorder = recorder
                conversation = self._conversation = scope.rollout.conversation if scope.rollout else None
                if conversation:
                    outer = context.get(PLACE_KEY)
                    self._place = conversation.place_of(self._op.kind, outer, context, scope.rollout.root.recorder)
                    if self._place is not outer:
                        context = Context({**context, PLACE_KEY: self._place})
                self._owner, inputs = self._op.binder.bind(args, kwargs)
                self.span = start_with(recorder, context, scope, self._op.name, self._read_inputs(inputs))
        return self.span

    def _read_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        op, conversation = self._op, self._conversation
        attributes: dict[str, Any] = op.attributes.copy()
        for name in op.ignore:
            inputs.pop(name, None)
        extra = inputs.get(op.binder.extra)
        if extra:
            for name in op.ignore:
                extra.pop(name, None)
        named = {**extra, **inputs} if extra else inputs
        ids = named.get("prompt_ids")
        if op.kind == "llm":
            if not gen_ai.ARGUMENTS.isdisjoint(named):
                self._request = gen_ai.read_arguments(named, attributes)
                ids = self._request.ids
        elif op.kind == "tool" and type(call_id := named.get("tool_call_id")) is str:
            attributes[keys.TOOL_CALL_ID] = clean_text(call_id[:200])
        if ids is not None and conversation:
            self._prompt, drift = conversation.sequences.begin_turn(self._sequence_key(), ids)
            if drift is not None:
                attributes[keys.DRIFT_POSITION] = drift
        elif ids is not None:
            self._prompt = tokens.token_list(ids)
        self._attributes, self._has_chat = attributes, "messages" in named or "raw_prompt" in named
        if self._recorder.captures:
            text = attributes[keys.INPUT] = self._recorder.encoder.encode(inputs)
            if conversation and (self._place is None or not self._place.is_judge):
                conversation.first_input = conversation.first_input or text
                if self._has_chat or (ids is None and op.kind == "llm"):
                    conversation.note_prompt(text)
        return attributes

    def _sequence_key(self) -> tuple[str, bool]:
        return self._op.name, self._place is not None and self._place.is_judge

    def mark_as_stream(self) -> None:
        if self.is_model_call and self.span.recorder:
            self._attributes[keys.REQUEST_STREAM] = True
            self.span.set({keys.REQUEST_STREAM: True})

    def finish(self, output: Any = NOTHING, error: BaseException | None = None, reply: Any = None) -> None:
        """`reply` is where the counts are, if they are not in `output`."""
        span = self.span
        span.detach()
        if span.recorder:
            with guarded:
                self._read_output(output, reply)
            span.end(error)

    def _read_output(self, output: Any, reply: Any) -> None:
        kind, conversation, place = self._op.kind, self._conversation, self._place
        if kind == "llm" and type(output) is not dict:
            output = engine_output_as_data(output)
        text = None if output is NOTHING else self.span.set_output(output)
        if kind == "llm" and text and text[0] == '"' and not isinstance(output, str):
            # An object that is recorded by its name or its repr must not be read as the model's text.
            self._attributes[keys.OPAQUE_OUTPUT] = True
            self.span.set({keys.OPAQUE_OUTPUT: True})
        # The root's transcript is the policy's, and is kept only in the process where the root is open.
        shown_in = conversation if place and place.reaches_root and self._recorder.captures else None
        if conversation and text and not (place and place.is_judge):
            conversation.last_output = text
            if shown_in and kind == "tool" and shown_in.turns:
                shown_in.add_span(self._span_data("tool", None, text), self._recorder)
        tokenizer = self._tokenizer()
        if self._prompt is None and tokenizer is None and kind != "llm":
            return
        fields = {} if output is NOTHING or type(output) in _PLAIN_TYPES or isinstance(output, JsonText) else output
        generated = tokens.generated_ids(fields)
        prompt = tokens.token_list(field_of(fields, "prompt_ids")) or self._prompt
        if kind == "llm":
            reply = output if reply is None and output is not NOTHING else reply
            provider = self._op.attributes.get(keys.PROVIDER)
            self.span.set(gen_ai.reply_attributes(reply, self._request, prompt, generated, tokenizer, provider))
        is_turn = bool(self._prompt) and generated is not None
        ids, prompt_length = prompt or [], len(prompt or ())
        ids += generated or ()  # in place: the prompt is a copy already
        if conversation and is_turn:
            conversation.sequences.add_turn(self._sequence_key(), ids)
        # Any op that turns ids into ids can give the transcript, as long as no llm op does.
        if shown_in and kind != "llm" and (shown_in.has_llm_op or not is_turn):
            shown_in = None
        if tokenizer is not None and (prompt is not None or generated is not None):
            wanted = {
                "prompt_text": (0, prompt_length) if prompt_length else None,
                "response_text": None if generated is None else (prompt_length, len(ids)),
            }
            ranges = {name: part for name, part in wanted.items() if part and field_of(fields, name) is None}
            self._decode_later(tokenizer, ids, ranges, text, shown_in, bool(prompt_length))
        elif shown_in and (prompt is None or self._has_chat or isinstance(output, str) or _has_text(fields)):
            shown_in.add_span(self._span_data("llm", self._attributes.get(keys.INPUT), text), self._recorder)

    def _span_data(self, kind: str, input: str | None, output: str | None) -> SpanData:
        assert self._place is not None
        names = (keys.TOOL_NAME, keys.TOOL_CALL_ID, keys.REQUEST_STREAM, keys.OPAQUE_OUTPUT)
        attributes = {name: self._attributes.get(name) for name in names}
        return self._place.span_data(self.span, kind, attributes, input, output, self._op.kind == kind)

    def _decode_later(
        self,
        tokenizer: Any,
        ids: list[int],
        ranges: dict[str, tuple[int, int]],
        text: JsonText | None,
        shown_in: Conversation | None,
        has_prompt: bool,
    ) -> None:
        conversation, recorder = self._conversation, self._recorder
        cache = conversation.cache_for(tokenizer) if conversation and has_prompt else TextCache(tokenizer)
        names_markup = conversation is not None and (shown_in is not None or self.is_model_call)
        span = None
        if shown_in:
            input = self._attributes.get(keys.INPUT) if self._has_chat or not has_prompt else None
            span = self._span_data("llm", input, None)
            shown_in.await_text(span, recorder)

        def decode() -> DecodedText:
            members: dict[str, Any] = {name: cache.text(ids, *part) for name, part in ranges.items()}
            # Readers have no tokenizer, and need these to tell the template's markup from the messages.
            if names_markup and (found := cache.special_tokens_in(list(members.values()))):
                members["special_tokens"] = found
            decoded = tokens.added_text(recorder.background_encoder, text, members)
            if shown_in and span:
                whole = decoded.output if decoded.whole else merge_text((text or "").encode(), decoded.output)
                shown_in.add_span(span._replace(output=whole.decode() or None), recorder)
            return decoded

        recorder.decoder.promise(self.span.span.get_span_context().span_id, len(ids), decode)

    def _tokenizer(self) -> Any:
        if not self._recorder.decodes:
            return None
        owned = None if self._owner is None else field_of(self._owner, "tokenizer")
        if hasattr(owned, "decode"):
            return owned
        frameworks = self._conversation.tokenizer if self._conversation else None
        return self._recorder.tokenizer if frameworks is None else frameworks


def _has_text(output: Any) -> bool:
    if type(output) is dict:
        return not _TEXT_FIELDS.isdisjoint(output)
    return any(field_of(output, name) is not None for name in _TEXT_FIELDS)
