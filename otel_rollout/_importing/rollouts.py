"""A row of a dump as a rollout's spans. Most dumps have no times and no calls, and then none are made up."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from otel_rollout._base import keys
from otel_rollout._base.fields import fields_of
from otel_rollout._base.launch import digest
from otel_rollout._base.settings import Settings
from otel_rollout._journal.span_record import STATUS_ERROR, SpanRecord
from otel_rollout._messages import Message
from otel_rollout._payload.content_filter import ContentFilter
from otel_rollout._payload.encoder import Encoder
from otel_rollout._payload.json_text import CutJsonText
from otel_rollout._record.annotations import reward_attributes
from otel_rollout._record.values import id_value, prompt_hash, user_attributes

GROUND_TRUTH = "ground_truth"
NO_TIMES = (keys.UNKNOWN_TIME_NS, keys.UNKNOWN_TIME_NS)
_REMEMBERED_PROMPTS = 256


class Call(NamedTuple):
    """Of the model, a tool or the reward function."""

    name: str
    kind: str
    input: Any = None
    output: Any = None
    times_ns: tuple[int, int] = NO_TIMES
    attributes: dict[str, Any] | None = None
    error: str | None = None


@dataclass
class DumpRow:
    step: int | None
    prompt: list[Message]
    completion: list[Message]
    reward: float | None
    parts: dict[str, float]
    fields: dict[str, Any] = field(default_factory=dict)
    advantage: float | None = None
    # Without one, a step's rows of one sample are a group.
    group: str | None = None
    # Without one, a sample is known by its prompt and its ground truth.
    sample: Any = None
    # None unless the file says.
    is_validation: bool | None = None
    hit_length_limit: bool = False
    error: str | None = None
    tools: Any = None
    times_ns: tuple[int, int] = NO_TIMES
    # With model calls among them, the transcript is made from those.
    calls: list[Call] = field(default_factory=list)


class Privacy:
    """The variables that say what is recorded apply to what is imported too."""

    def __init__(self, settings: Settings) -> None:
        self._captures = settings.capture_content
        self.encoder = Encoder(
            settings.max_payload_bytes, settings.mask_keys, None, settings.keep_keys, quiet=True, hurried=False
        )
        self.filter = ContentFilter(self.encoder, settings.capture_content)
        # A resource says which process it was, so it is kept even where content is not.
        self.resource_filter = ContentFilter(self.encoder, capture_content=True)

    def payload(self, value: Any, attributes: dict[str, Any]) -> bytes:
        """Notes in `attributes` if it had to be cut."""
        text = self.encoder.encode(value) if self._captures and value is not None else ""
        if isinstance(text, CutJsonText):
            attributes[keys.CUT] = True
        return text.encode()


class RootSpans:
    """For the rows of one import. A row gives the same ids each time, wherever its file lies and whatever its score."""

    def __init__(self, run_id: str, is_validation: bool, privacy: Privacy) -> None:
        self._run_id = run_id
        self._is_validation = is_validation
        self._privacy = privacy
        self._group_sizes: Counter[str] = Counter()
        self._repeats: Counter[bytes] = Counter()
        self._is_taken: Callable[[str], bool] = lambda trace_id: False
        self._prompt_hashes: dict[str, int] = {}

    def begin_file(self, is_taken: Callable[[str], bool]) -> None:
        """`is_taken` says whether another file's rollout has a trace id, as it does if it says just the same."""
        self._repeats, self._is_taken = Counter(), is_taken

    def _ids(self, *content: object) -> str:
        key = hashlib.sha256(ascii((self._run_id, *content)).encode()).digest()
        while True:
            ids = hashlib.sha256(b"%b %d" % (key, self._repeats[key])).hexdigest()
            self._repeats[key] += 1
            if not self._is_taken(ids[:32]):
                return ids

    def _hash_of(self, prompt: Any) -> int:
        """Siblings share it, and hashing means masking it first."""
        if (found := self._prompt_hashes.get(text := repr(prompt))) is None:
            if len(self._prompt_hashes) == _REMEMBERED_PROMPTS:
                self._prompt_hashes.clear()
            found = self._prompt_hashes[text] = prompt_hash(prompt)
        return found

    def of(self, row: DumpRow) -> SpanRecord:
        is_validation = self._is_validation if row.is_validation is None else row.is_validation
        place, asked = f"{row.step}/{'val' if is_validation else 'train'}", self._hash_of(row.prompt)
        ids = self._ids(f"{place}/{row.group or asked}", row.prompt, row.completion)
        truth = row.fields.get(GROUND_TRUTH)
        sample = asked if truth is None else self._hash_of([asked, truth])
        sample = sample if row.sample is None else id_value(row.sample)
        group_id = f"{place}/{row.group or sample}"
        fields = fields_of(row.fields) | {keys.TOOL_DEFINITIONS: row.tools or None}
        attributes = user_attributes(fields, self._privacy.encoder, self._privacy.filter)
        attributes |= {keys.STEP: row.step, keys.SAMPLE_INDEX: sample, keys.ROLLOUT_N: self._group_sizes[group_id]}
        attributes |= {keys.VALIDATE: is_validation, keys.GROUP_ID: group_id, keys.ADVANTAGE: row.advantage}
        attributes |= {keys.OUTPUT_GIVEN: all(call.kind != "llm" for call in row.calls) or None}
        attributes |= {keys.HIT_LENGTH_LIMIT: row.hit_length_limit or None, **reward_attributes(row.reward, row.parts)}
        self._group_sizes[group_id] += 1
        input, output = ({"messages": each} for each in (row.prompt, row.prompt + row.completion))
        whole = Call("rollout", "rollout", input, output, row.times_ns, attributes, row.error)
        return self._span(ids[:32], ids[32:48], None, whole)

    def with_calls(self, row: DumpRow) -> list[SpanRecord]:
        """The root comes last."""
        root = self.of(row)
        if not row.calls:
            return [root]
        identity = {key: value for key, value in root.attributes.items() if key in (*keys.IDENTITY, keys.GROUP_ID)}
        calls = (call._replace(attributes=identity | (call.attributes or {})) for call in row.calls)
        ids = (digest((root.span_id, at), 16) for at in range(len(row.calls)))
        return [*(self._span(root.trace_id, id, root.span_id, call) for id, call in zip(ids, calls, strict=True)), root]

    def _span(self, trace_id: str, span_id: str, parent_id: str | None, call: Call) -> SpanRecord:
        attributes = {key: value for key, value in (call.attributes or {}).items() if value is not None}
        attributes |= {keys.KIND: call.kind, keys.OUTCOME: "error" if call.error else "ok"}
        input, output = (self._privacy.payload(each, attributes) for each in (call.input, call.output))
        resource = {keys.SERVICE_NAME: keys.LIBRARY, keys.RUN_ID: self._run_id}
        span = SpanRecord(trace_id, span_id, parent_id, call.name, *call.times_ns, attributes, resource, input, output)
        if call.error:
            span.status, span.message = STATUS_ERROR, str(self._privacy.filter.text(call.error))
        return span


def number_of(value: Any, name: str) -> float | None:
    """A number may have been written as text."""
    if isinstance(value, str) and value.strip().lower() in ("", "none", "null", "true", "false"):
        value = {"true": 1, "false": 0}.get(value.strip().lower())
    try:
        return None if value is None else float(value)
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"its {name} is {value!r:.40}, which is no number") from None


def step_of(value: Any) -> int:
    number = value if type(value) is int else number_of(value, "step")
    if number is None or isinstance(value, bool) or not abs(number) < 2**62 or number != int(number):
        raise ValueError(f"its step is {value!r:.40}, which is no whole number")
    return int(number)
