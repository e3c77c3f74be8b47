"""What the pages are given. `make frontend` writes frontend/src/api/types.ts from these types.

JavaScript's numbers cannot hold nanoseconds, hashes or every sample_index, so times are seconds and the others text.
"""

from typing import Literal, TypedDict

from otel_rollout.analysis._finding import Severity
from otel_rollout.analysis._queries.config import Difference
from otel_rollout.analysis._queries.questions import QuestionResult

# JSON has no NaN, so a page may get "NaN", "Infinity" or "-Infinity".
Figure = float | str | None
# How many rollouts have been read, and how many there are.
Progress = tuple[int, int]
# A series and a step. A series is an experiment or a trial, each of which counts its own steps.
StepKey = tuple[str, int | None]


class Home(TypedDict):
    directory: str


class Pending(TypedDict):
    """The answer while the real one is being worked out."""

    pending: str
    progress: Progress | None
    version: str | None


class _ReadableRun(TypedDict, total=False):
    spans: int
    hosts: int


class Run(_ReadableRun):
    run_id: str
    project: str | None
    started: str
    size_bytes: int
    state: str


class Activity(TypedDict):
    # Changes whenever the server has read something new.
    version: str | None
    # Whether nothing has been written since.
    is_current: bool
    # By the server's clock, which a reader's may not agree with.
    now_s: float
    rollouts: int | None
    error: str | None
    # Why each backend does not have the labels yet.
    unsent_labels: dict[str, str]


class RunNow(Run, Activity):
    """What a page asks every few seconds, to learn whether there is anything new."""


class Identity(TypedDict):
    trace_id: str
    step: int | None
    sample: str | None
    rollout_n: int | None
    validate: bool | None


class Hit(TypedDict):
    role: str
    before: str
    match: str
    after: str


class Failure(TypedDict):
    """The spans of one name in which a rollout's failures began."""

    kind: str | None
    name: str
    error: str
    count: int


class Row(Identity):
    """A rollout's line in a list."""

    # Among its step's rollouts.
    place: int
    series: str
    # The validation set's name.
    set: str | None
    reward: Figure
    advantage: Figure
    parts: dict[str, Figure]
    outcome: str
    failed_spans: int
    failures: list[Failure]
    duration_s: float | None
    start_s: float | None
    llm_s: float | None
    tool_s: float | None
    turns: int | None
    input_tokens: int | None
    output_tokens: int | None
    staleness: int | None
    batch_timed: bool
    attempt: int
    superseded: bool
    fate: str | None
    fate_reason: str | None
    trained_tokens: int | None
    mismatch: Figure
    mismatch_max: Figure
    entropy: Figure
    has_token_values: bool
    prompt: str | None
    flags: list[str]
    tools: list[str]
    group: str
    prompt_key: str
    fields: dict[str, str | None]
    labels: dict[str, str]
    hit: Hit | None


class Share(TypedDict):
    series: str
    step: int | None
    set: str | None
    rollouts: int
    matching: int


class Listed(TypedDict):
    rows: list[Row]
    # The place of the first row in the whole list.
    first: int
    total: int
    # How many rollouts have no text that a search could read.
    unread: int
    shares: list[Share]


class ListPage(Listed):
    version: str
    rollouts: int
    searching: Progress | None


class Related(TypedDict):
    rows: list[Row]
    total: int


class Finding(TypedDict):
    key: str
    check: str
    severity: Severity
    headline: str
    text: str
    step: int | None
    count: int
    # None if it is about the whole run.
    series: str | None
    validation: bool | None
    set: str | None
    phrases: list[str]
    part: str | None
    field: str | None
    value: str | None
    # The name of the span that failed, where that was in a rollout.
    failed: str | None
    # The name of the question whose answers it stands on.
    question: str | None
    # Whether its step's timeline is evidence for it.
    has_timeline: bool
    pair: list[str]
    trace_ids: list[str]
    # Those of its first traces that are rollouts.
    examples: list[Row]


class Curve(TypedDict):
    """A figure by step that shows a finding."""

    name: str
    unit: Literal["number", "share", "seconds"]
    steps: list[int]
    values: list[Figure]
    # Where it left its usual level.
    moved_at: int | None


class StepRewards(TypedDict):
    series: str
    step: int | None
    validate: bool
    set: str | None
    rollouts: int
    scored: int
    reward_mean: Figure
    reward_parts: dict[str, Figure]


class StepFigures(StepRewards):
    reward_std: Figure
    reward_min: float | None
    with_failures: int
    groups: int
    zero_variance_groups: int
    output_tokens: int | None


class UnfinishedStep(TypedDict):
    # One of open, unknown and interrupted.
    outcome: str
    began_s: float | None
    # Its process's last sign of life, if it was interrupted.
    cut_s: float | None
    phase: str | None


class StepTime(TypedDict):
    series: str
    step: int | None
    # None until it has ended.
    duration_s: float | None
    tail_s: float | None
    outside_phases_s: float | None
    phases: dict[str, float]
    unfinished: UnfinishedStep | None


class Overview(TypedDict):
    version: str
    as_of_s: float
    rollouts: int
    findings: list[Finding]
    steps: list[StepFigures]
    times: list[StepTime]


class SplitStep(StepRewards):
    # The value's place in `values`, -1 for any other value, and None for rollouts without the field.
    value: int | None


class Split(TypedDict):
    values: list[str]
    other_values: int
    steps: list[SplitStep]


class Metric(TypedDict):
    series: str
    steps: list[int]
    values: list[Figure]
    is_mean: bool


class LabelChoice(TypedDict):
    name: str
    values: list[str]


class FieldChoice(LabelChoice):
    distinct_values: int


class Choices(TypedDict):
    """What the filters can offer."""

    series: list[str]
    sets: list[str]
    outcomes: list[str]
    fates: list[str]
    flags: list[str]
    tools: list[str]
    metrics: list[str]
    # What the list can be sorted and filtered by besides the reward, such as "part:correct" or "entropy".
    figures: list[str]
    fields: list[FieldChoice]
    labels: list[LabelChoice]


class Config(TypedDict):
    settings: dict[str, str | None]


class Unfinished(Identity):
    name: str
    state: str
    age_s: float
    span: str
    span_kind: str | None
    span_age_s: float
    host: str | None
    pid: int | None
    in_rollout: bool


class Exporter(TypedDict):
    destination: str
    host: str
    sent: int
    backlog: int
    rejected: int
    dropped: int
    failing: bool
    last_error: str | None


class Host(TypedDict):
    host: str
    dropped: int
    damaged: int
    notices: list[str]


class Alert(TypedDict):
    key: str
    severity: Severity
    headline: str
    series: str | None
    # The run's latest step when it was told.
    step: int | None
    time_s: float


class Status(TypedDict):
    alerts: list[Alert]
    open: list[Unfinished]
    open_count: int
    interrupted: list[Unfinished]
    interrupted_count: int
    exporters: list[Exporter]
    hosts: list[Host]


class ToolResult(TypedDict):
    span_id: str
    outcome: str
    error: str
    duration_s: float | None
    result: str | None


class ToolCall(TypedDict):
    name: str
    # Each with its name.
    arguments: list[tuple[str, str | None]]
    # The arguments as the model wrote them. None if no message names the call.
    written: str | None
    ran: ToolResult | None


class Part(TypedDict, total=False):
    """It has one of the two."""

    text: str
    image: str


class Message(TypedDict):
    role: str
    name: str | None
    reasoning: str | None
    parts: list[Part]
    calls: list[ToolCall]


class Thread(TypedDict):
    source: str
    messages: list[Message]


class Span(TypedDict):
    span_id: str
    name: str
    kind: str | None
    outcome: str
    error: str
    depth: int
    start: float
    duration_s: float | None
    input_tokens: int | None
    output_tokens: int | None
    drift: int | None
    hit_length_limit: bool


class SpanDetails(TypedDict):
    input: str | None
    output: str | None
    attributes: dict[str, str | None]


class Shortened(TypedDict):
    """How many of each a report leaves out of a rollout."""

    spans: int
    threads: int
    other_calls: int


class Rollout(Identity):
    name: str
    is_rollout: bool
    row: Row | None
    outcome: str
    start_s: float | None
    duration_s: float | None
    as_of_s: float
    batch_timed: bool
    reward: Figure
    reward_parts: dict[str, Figure]
    annotations: dict[str, Figure]
    fields: dict[str, str | None]
    labels: dict[str, str]
    links: dict[str, str]
    threads: list[Thread]
    # How many of the policy's messages it began with.
    prompt_length: int
    other_calls: list[ToolCall]
    spans: list[Span]
    has_tokens: bool
    shortened: Shortened | None


class StoredLabels(TypedDict):
    """A rollout that is asked for after this time has them."""

    stored_s: float


class _StretchDetails(TypedDict, total=False):
    drift: int | None
    continues: bool
    # Of all the tokens that were replaced.
    count: int
    # How many logprobs came with it, if that was not one for each id.
    stray_logprobs: int


class Stretch(_StretchDetails):
    kind: Literal["given", "model", "replaced"]
    position: int | None
    ids: list[int]
    logprobs: list[Figure] | None
    texts: list[str] | None


class TrainedTokens(TypedDict):
    """The tokens as the trainer saw them, from the first in the loss mask to the last."""

    ids: list[int] | None
    texts: list[str] | None
    in_loss: list[bool]
    # The trainer's logprob less the sampler's.
    gaps: list[Figure]
    entropies: list[Figure]
    # The place of the largest gap.
    worst: int | None


class Tokens(TypedDict):
    stretches: list[Stretch]
    trained: TrainedTokens | None
    is_cut: bool
    has_wrong_tokenizer: bool


class Lane(TypedDict):
    trace_id: str
    sample: str | None
    rollout_n: int | None
    validate: bool
    set: str | None
    reward: Figure
    outcome: str
    failed_spans: int
    batch_timed: bool
    start: float | None
    end: float | None
    # Each has its kind, name, start, end and outcome.
    calls: list[tuple[str, str, float | None, float | None, str]]
    call_count: int


class Phase(TypedDict):
    name: str
    # How many steps and phases it ran inside.
    depth: int
    kind: str
    outcome: str
    error: str
    start: float
    end: float | None


class Timeline(TypedDict):
    series: str
    step: int | None
    origin_s: float | None
    as_of_s: float
    phases: list[Phase]
    rollouts: list[Lane]


class Differences(TypedDict):
    prompts: int
    mean_a: float | None
    mean_b: float | None
    mean_difference: float | None
    interval: tuple[float, float] | None


class SplitDifferences(Differences):
    value: str | None


class Pair(TypedDict):
    prompt: str | None
    sample_index: str | None
    a: float
    b: float
    difference: float
    rollouts: tuple[int, int]
    trace_ids: tuple[str, str]


class Comparison(Differences):
    run_a: str
    run_b: str
    as_of_s: float
    validation: bool
    steps: tuple[int, int] | None
    parts: dict[str, Differences]
    parts_disagree: bool
    # None if either run recorded no settings.
    settings: list[Difference] | None
    only_in_a: int
    only_in_b: int
    better: int
    worse: int
    by: str | None
    splits: list[SplitDifferences]
    moved_most: list[Pair]


class Quote(TypedDict):
    row: Row
    quote: str | None


class QuestionPage(TypedDict):
    result: QuestionResult
    quotes: list[Quote]


class WrittenDataset(TypedDict):
    examples: int
    left_out: list[str]


class SavedDataset(WrittenDataset):
    url: str


class LeftOut(TypedDict):
    steps: int
    shortened: int
    # Of the rollouts that findings name.
    named: int


class Report(TypedDict):
    """All that a report holds."""

    run: RunNow
    status: Status
    overview: Overview
    curves: dict[str, list[Curve]]
    choices: Choices
    config: Config
    questions: dict[str, QuestionPage]
    splits: dict[str, Split]
    metrics: dict[str, list[Metric]]
    rollouts: dict[str, Rollout]
    tokens: dict[str, Tokens]
    group_sizes: dict[str, int]
    prompt_sizes: dict[str, int]
    timelines: list[Timeline]
    whole_steps: list[StepKey]
    detailed_steps: list[StepKey]
    left_out: LeftOut
