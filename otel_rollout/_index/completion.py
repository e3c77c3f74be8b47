"""Makes what training left for later: the text of a span's token ids, and a root's prompt and transcript."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import orjson

from otel_rollout._base import keys
from otel_rollout._base.interruptions import reraise_interruption
from otel_rollout._base.log import warn_once
from otel_rollout._index import stored_tokenizers
from otel_rollout._index.token_text import Addition, Recorded, TokenText
from otel_rollout._index.trace import SKIPPED, SMALL_PAYLOAD, Trace, build_trace, opening_chat, own_ops
from otel_rollout._journal.layout import RunDir, RunError
from otel_rollout._journal.span_record import SpanRecord, merge_text
from otel_rollout._messages import POLICY, is_raw
from otel_rollout._messages.prompts import ID_ARGUMENTS
from otel_rollout._messages.rollout_threads import GENERATED_IDS
from otel_rollout._messages.values import first, items, members
from otel_rollout._payload.encoder import Encoder
from otel_rollout._payload.history import History
from otel_rollout._payload.json_text import ExpandedJson, Payload, SharedJson
from otel_rollout._payload.pieces import TemplateParser, expand, pool_numbers_apart

PROMPT_MASKS = ("attention_mask", "prompt_mask")
TEXT_NAMES = ("prompt_text", "response_text")


class Pending(NamedTuple):
    """The training process's settings, which a span carries as JSON until it is complete."""

    max_payload_bytes: int
    mask_keys: Sequence[str]
    keep_keys: Sequence[str]
    # Empty and not None, since a header with a null in it is written the slow way.
    tokenizer_id: str = ""
    # For a root: those that took some of its spans, once its own segment was full.
    other_segments: Sequence[str] = ()

    def __str__(self) -> str:
        return orjson.dumps(tuple(self)).decode()

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def parse(text: str) -> "Pending":
        return Pending(*(tuple(each) if type(each) is list else each for each in orjson.loads(str(text))))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=16)
def _encoder(limit: int, mask_keys: Sequence[str], keep_keys: Sequence[str]) -> Encoder:
    return Encoder(limit, mask_keys, keep_keys=keep_keys, quiet=True, hurried=False)


def _ids(value: Any) -> list[int] | None:
    """One sequence, which may be a batch of one."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    return value if isinstance(value, list) and (not value or type(value[0]) is type(value[-1]) is int) else None


def _prompt_ids(input: Any, output: Any, is_model_call: bool) -> list[int]:
    arguments = members(input)
    arguments = {**members(arguments.get("kwargs")), **arguments}
    if given := _ids(members(output).get("prompt_ids")):
        return given
    ids = _ids(first(arguments, *ID_ARGUMENTS) if is_model_call else arguments.get("prompt_ids")) or []
    mask = items(first(arguments, *PROMPT_MASKS)) if is_model_call else ()
    mask = mask[0] if len(mask) == 1 and isinstance(mask[0], list) else mask
    return list(itertools.compress(ids, mask)) if len(mask) == len(ids) else ids


def held_by(record: SpanRecord, payload: Payload | None) -> bytes:
    """The payload as a record holds it. The record gains the pieces that it refers to."""
    shared = payload.shared if type(payload) is ExpandedJson else payload
    if not isinstance(shared, SharedJson):
        return shared.encode() if shared else b""
    record.pieces = {**(record.pieces or {}), **shared.pieces()}
    return shared.template


def add_to(record: SpanRecord, added: Addition) -> None:
    record.input, output = held_by(record, added.input) or record.input, held_by(record, added.output)
    record.output = output if added.whole else merge_text(record.output, output)


def root_payloads(trace: Trace, encoder: Encoder, history: History) -> Addition:
    """The prompt and the policy's transcript. A rollout that has neither gets its first input and last output."""
    root, input, output = trace.root, None, None
    ops = list(own_ops(root))
    if root.input is None:
        prompt = opening_chat(root) or trace.transcript[: trace.prompt_length]
        inputs = [op.input for op in sorted(ops, key=lambda op: op.start_ns)]
        input = root.input = _if_small(inputs[:1]) if all(map(is_raw, prompt)) else {"messages": prompt}
    if root.output is None and root.end_ns is not None and not root.attributes.get(keys.OUTPUT_GIVEN):
        speakers = {span_id for thread in trace.threads if thread.source == POLICY for span_id in thread.span_ids}
        outputs = [op.output for op in sorted(ops, key=lambda op: op.end_ns or 0) if op.output is not None]
        has_turns = bool(speakers - {root.span_id}) and not all(map(is_raw, trace.transcript))
        output = {"messages": trace.transcript} if has_turns else _if_small(outputs[-1:])
    # The user's mask function has seen the spans' payloads, from which these come.
    encoded = [
        None if each is None else encoder.encode_for_journal(each, history, masks=False) for each in (input, output)
    ]
    return Addition(encoded[0], encoded[1], whole=output is not None)


class Completion:
    """For one trace, whose spans may come a few at a time. It changes their records in place."""

    def __init__(self, run: RunDir, keep: Callable[[SpanRecord, Addition, dict[str, Any]], None] | None = None) -> None:
        """`keep` is given each addition, with the attributes that go with it."""
        self._run = run
        self._keep = keep
        self._token_text = TokenText(History(), beside_training=False)
        self._has_model_call = False
        # The trace's complete spans in other segments, which its root's transcript takes in too.
        self.elsewhere: list[SpanRecord] = []

    def add_text(self, records: Sequence[SpanRecord]) -> None:
        """For the spans other than a rollout's root."""
        parser = TemplateParser()
        for record in sorted(records, key=lambda record: (record.end_ns is None, record.position)):
            self._has_model_call |= record.kind == "llm"
            if record.pending is not None and record.kind != "rollout":
                self._complete(record, functools.partial(self._text_of_call, record, parser))

    def trace_of(self, records: list[SpanRecord], root: SpanRecord, open_outcomes: Mapping[str, str]) -> Trace:
        self.add_text(records)
        trace = build_trace(records, open_outcomes, skips_lists=True)
        if root.pending is None:
            return trace
        if "response_mask" in members(trace.root.output) and not root.attributes.get(keys.OUTPUT_GIVEN):
            self._complete(root, functools.partial(self._text_of_root, root, trace))
            return build_trace(records, open_outcomes, skips_lists=True) if keys.TOKENIZER in root.attributes else trace
        whole = build_trace(records + self.elsewhere, open_outcomes, skips_lists=True) if self.elsewhere else trace
        self._complete(root, lambda encoder, tokenizer: root_payloads(whole, encoder, self._token_text.history))
        return trace

    def _complete(self, record: SpanRecord, make: Callable[[Encoder, Any], Addition]) -> None:
        added, attributes = Addition(), {}
        if record.pending:
            try:
                limit, mask_keys, keep_keys, tokenizer_id, _ = Pending.parse(record.pending)
                tokenizer = tokenizer_id and stored_tokenizers.load(self._run, tokenizer_id)
                with pool_numbers_apart():
                    added = make(_encoder(limit, mask_keys, keep_keys), tokenizer)
                attributes = {keys.TOKENIZER: tokenizer_id} if tokenizer_id else {}
            except Exception as error:  # one odd span must not hold up those behind it
                reraise_interruption(error)
                cause = str(error) if isinstance(error, RunError) else f"decoding raised {type(error).__name__}"
                warn_once("decode", f"{cause}: such spans keep their ids but no text")
        attributes |= added.attributes
        if self._keep:
            self._keep(record, added, attributes)
        record.pending = None
        record.attributes |= attributes
        add_to(record, added)

    def _text_of_call(self, record: SpanRecord, parser: TemplateParser, encoder: Encoder, tokenizer: Any) -> Addition:
        input, output = (
            parser.parse(each, record.pieces or {}) if each else None for each in (record.input, record.output)
        )
        is_model_call = record.kind == "llm"
        prompt, reply = _prompt_ids(input, output, is_model_call), _ids(first(members(output), *GENERATED_IDS))
        if not prompt and reply is None:
            return Addition()
        return self._token_text.of_call(
            tokenizer,
            encoder,
            prompt + (reply or []),
            len(prompt),
            reply is not None,
            Recorded(lambda: (input, output), len(expand(record.output, record.pieces or {}))),
            given=[name for name in TEXT_NAMES if members(output).get(name) is not None],
            names_markup=keys.GROUP_ID in record.attributes and (is_model_call or not self._has_model_call),
        )

    def _text_of_root(self, root: SpanRecord, trace: Trace, encoder: Encoder, tokenizer: Any) -> Addition:
        output = trace.root.output
        prompt, reply, mask = (items(output.get(name)) for name in ("prompt_ids", "response_ids", "response_mask"))
        prompt, reply, mask = (each[0] if len(each) == 1 and items(each[0]) else each for each in (prompt, reply, mask))
        if not (tokenizer and (prompt or reply)):
            return root_payloads(trace, encoder, self._token_text.history)
        return self._token_text.of_rollout(
            tokenizer,
            encoder,
            [*prompt, *reply],
            len(prompt),
            list(mask),
            Recorded(lambda: (trace.root.input, output), len(root.whole().output)),
            chat=opening_chat(trace.root),
            needs_input=not root.input,
        )


def _if_small(payloads: Sequence[Any]) -> Any:
    text = orjson.dumps(payloads[0]) if payloads else b""
    return payloads[0] if 0 < len(text) <= SMALL_PAYLOAD and SKIPPED.encode() not in text else None
