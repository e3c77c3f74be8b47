/** Written by `make frontend` from otel_rollout/_viewer/shapes.py. Change that file, not this one. */

export type Shape =
  | Difference
  | QuestionResult
  | Corrected
  | Example
  | ReviewState
  | StepRate
  | Spread
  | Home
  | Pending
  | Run
  | Activity
  | RunNow
  | Identity
  | Hit
  | Failure
  | Row
  | Share
  | Listed
  | ListPage
  | Related
  | Finding
  | Curve
  | StepRewards
  | StepFigures
  | UnfinishedStep
  | StepTime
  | Overview
  | SplitStep
  | Split
  | Metric
  | LabelChoice
  | FieldChoice
  | Choices
  | Config
  | Unfinished
  | Exporter
  | Host
  | Alert
  | Status
  | ToolResult
  | ToolCall
  | Part
  | Message
  | Thread
  | Span
  | SpanDetails
  | Shortened
  | Rollout
  | StoredLabels
  | Stretch
  | TrainedTokens
  | Tokens
  | Lane
  | Phase
  | Timeline
  | Differences
  | SplitDifferences
  | Pair
  | Comparison
  | Quote
  | QuestionPage
  | WrittenDataset
  | SavedDataset
  | LeftOut
  | Report
  | QuestionSummary;

export interface Difference {
  a: string | null;
  b: string | null;
  name: string;
}
export interface QuestionResult {
  answered: number;
  bounds: number[] | null;
  corrected: Corrected | null;
  examples: Example[];
  groups: number;
  interval: number[] | null;
  model: string;
  name: string;
  onset: number | null;
  part: string | null;
  part_differences: {
    [k: string]: number;
  };
  pay: string;
  question: string;
  quotes_not_found: number;
  rate: number | null;
  review: ReviewState;
  reward_difference: number | null;
  rewarded: boolean;
  run_id: string;
  steps: StepRate[];
  stretches: StepRate[];
  trends: Spread[];
  unanswered: {
    [k: string]: number;
  };
  validation: StepRate[];
  waiting: number;
  where: string | null;
  yes: number;
}
export interface Corrected {
  agreement: number;
  agreement_interval: number[];
  false_no: number;
  false_yes: number;
  interval: number[];
  labels: number;
  rate: number;
  rollouts: number;
}
export interface Example {
  quote: string | null;
  step: number | null;
  trace_id: string;
}
export interface ReviewState {
  trace_ids: string[];
  unlabelled: string[];
}
/**
 * From `step` to `last_step`, which are the same unless it is of a stretch.
 */
export interface StepRate {
  answered: number;
  experiment_name: string | null;
  interval: number[] | null;
  last_step: number | null;
  rate: number | null;
  step: number | null;
  trial: string | null;
  yes: number;
}
export interface Spread {
  direction: string;
  experiment_name: string | null;
  onset: number | null;
  text: string;
  trial: string | null;
}
export interface Home {
  directory: string;
}
/**
 * The answer while the real one is being worked out.
 */
export interface Pending {
  pending: string;
  progress: [number, number] | null;
  version: string | null;
}
export interface Run {
  hosts?: number;
  project: string | null;
  run_id: string;
  size_bytes: number;
  spans?: number;
  started: string;
  state: string;
}
export interface Activity {
  error: string | null;
  is_current: boolean;
  now_s: number;
  rollouts: number | null;
  unsent_labels: {
    [k: string]: string;
  };
  version: string | null;
}
/**
 * What a page asks every few seconds, to learn whether there is anything new.
 */
export interface RunNow {
  error: string | null;
  hosts?: number;
  is_current: boolean;
  now_s: number;
  project: string | null;
  rollouts: number | null;
  run_id: string;
  size_bytes: number;
  spans?: number;
  started: string;
  state: string;
  unsent_labels: {
    [k: string]: string;
  };
  version: string | null;
}
export interface Identity {
  rollout_n: number | null;
  sample: string | null;
  step: number | null;
  trace_id: string;
  validate: boolean | null;
}
export interface Hit {
  after: string;
  before: string;
  match: string;
  role: string;
}
/**
 * The spans of one name in which a rollout's failures began.
 */
export interface Failure {
  count: number;
  error: string;
  kind: string | null;
  name: string;
}
/**
 * A rollout's line in a list.
 */
export interface Row {
  advantage: number | string | null;
  attempt: number;
  batch_timed: boolean;
  duration_s: number | null;
  entropy: number | string | null;
  failed_spans: number;
  failures: Failure[];
  fate: string | null;
  fate_reason: string | null;
  fields: {
    [k: string]: string | null;
  };
  flags: string[];
  group: string;
  has_token_values: boolean;
  hit: Hit | null;
  input_tokens: number | null;
  labels: {
    [k: string]: string;
  };
  llm_s: number | null;
  mismatch: number | string | null;
  mismatch_max: number | string | null;
  outcome: string;
  output_tokens: number | null;
  parts: {
    [k: string]: number | string | null;
  };
  place: number;
  prompt: string | null;
  prompt_key: string;
  reward: number | string | null;
  rollout_n: number | null;
  sample: string | null;
  series: string;
  set: string | null;
  staleness: number | null;
  start_s: number | null;
  step: number | null;
  superseded: boolean;
  tool_s: number | null;
  tools: string[];
  trace_id: string;
  trained_tokens: number | null;
  turns: number | null;
  validate: boolean | null;
}
export interface Share {
  matching: number;
  rollouts: number;
  series: string;
  set: string | null;
  step: number | null;
}
export interface Listed {
  first: number;
  rows: Row[];
  shares: Share[];
  total: number;
  unread: number;
}
export interface ListPage {
  first: number;
  rollouts: number;
  rows: Row[];
  searching: [number, number] | null;
  shares: Share[];
  total: number;
  unread: number;
  version: string;
}
export interface Related {
  rows: Row[];
  total: number;
}
export interface Finding {
  check: string;
  count: number;
  examples: Row[];
  failed: string | null;
  field: string | null;
  has_timeline: boolean;
  headline: string;
  key: string;
  pair: string[];
  part: string | null;
  phrases: string[];
  question: string | null;
  series: string | null;
  set: string | null;
  severity: "critical" | "note" | "warning";
  step: number | null;
  text: string;
  trace_ids: string[];
  validation: boolean | null;
  value: string | null;
}
/**
 * A figure by step that shows a finding.
 */
export interface Curve {
  moved_at: number | null;
  name: string;
  steps: number[];
  unit: "number" | "seconds" | "share";
  values: (number | string | null)[];
}
export interface StepRewards {
  reward_mean: number | string | null;
  reward_parts: {
    [k: string]: number | string | null;
  };
  rollouts: number;
  scored: number;
  series: string;
  set: string | null;
  step: number | null;
  validate: boolean;
}
export interface StepFigures {
  groups: number;
  output_tokens: number | null;
  reward_mean: number | string | null;
  reward_min: number | null;
  reward_parts: {
    [k: string]: number | string | null;
  };
  reward_std: number | string | null;
  rollouts: number;
  scored: number;
  series: string;
  set: string | null;
  step: number | null;
  validate: boolean;
  with_failures: number;
  zero_variance_groups: number;
}
export interface UnfinishedStep {
  began_s: number | null;
  cut_s: number | null;
  outcome: string;
  phase: string | null;
}
export interface StepTime {
  duration_s: number | null;
  outside_phases_s: number | null;
  phases: {
    [k: string]: number;
  };
  series: string;
  step: number | null;
  tail_s: number | null;
  unfinished: UnfinishedStep | null;
}
export interface Overview {
  as_of_s: number;
  findings: Finding[];
  rollouts: number;
  steps: StepFigures[];
  times: StepTime[];
  version: string;
}
export interface SplitStep {
  reward_mean: number | string | null;
  reward_parts: {
    [k: string]: number | string | null;
  };
  rollouts: number;
  scored: number;
  series: string;
  set: string | null;
  step: number | null;
  validate: boolean;
  value: number | null;
}
export interface Split {
  other_values: number;
  steps: SplitStep[];
  values: string[];
}
export interface Metric {
  is_mean: boolean;
  series: string;
  steps: number[];
  values: (number | string | null)[];
}
export interface LabelChoice {
  name: string;
  values: string[];
}
export interface FieldChoice {
  distinct_values: number;
  name: string;
  values: string[];
}
/**
 * What the filters can offer.
 */
export interface Choices {
  fates: string[];
  fields: FieldChoice[];
  figures: string[];
  flags: string[];
  labels: LabelChoice[];
  metrics: string[];
  outcomes: string[];
  series: string[];
  sets: string[];
  tools: string[];
}
export interface Config {
  settings: {
    [k: string]: string | null;
  };
}
export interface Unfinished {
  age_s: number;
  host: string | null;
  in_rollout: boolean;
  name: string;
  pid: number | null;
  rollout_n: number | null;
  sample: string | null;
  span: string;
  span_age_s: number;
  span_kind: string | null;
  state: string;
  step: number | null;
  trace_id: string;
  validate: boolean | null;
}
export interface Exporter {
  backlog: number;
  destination: string;
  dropped: number;
  failing: boolean;
  host: string;
  last_error: string | null;
  rejected: number;
  sent: number;
}
export interface Host {
  damaged: number;
  dropped: number;
  host: string;
  notices: string[];
}
export interface Alert {
  headline: string;
  key: string;
  series: string | null;
  severity: "critical" | "note" | "warning";
  step: number | null;
  time_s: number;
}
export interface Status {
  alerts: Alert[];
  exporters: Exporter[];
  hosts: Host[];
  interrupted: Unfinished[];
  interrupted_count: number;
  open: Unfinished[];
  open_count: number;
}
export interface ToolResult {
  duration_s: number | null;
  error: string;
  outcome: string;
  result: string | null;
  span_id: string;
}
export interface ToolCall {
  arguments: [string, string | null][];
  name: string;
  ran: ToolResult | null;
  written: string | null;
}
/**
 * It has one of the two.
 */
export interface Part {
  image?: string;
  text?: string;
}
export interface Message {
  calls: ToolCall[];
  name: string | null;
  parts: Part[];
  reasoning: string | null;
  role: string;
}
export interface Thread {
  messages: Message[];
  source: string;
}
export interface Span {
  depth: number;
  drift: number | null;
  duration_s: number | null;
  error: string;
  hit_length_limit: boolean;
  input_tokens: number | null;
  kind: string | null;
  name: string;
  outcome: string;
  output_tokens: number | null;
  span_id: string;
  start: number;
}
export interface SpanDetails {
  attributes: {
    [k: string]: string | null;
  };
  input: string | null;
  output: string | null;
}
/**
 * How many of each a report leaves out of a rollout.
 */
export interface Shortened {
  other_calls: number;
  spans: number;
  threads: number;
}
export interface Rollout {
  annotations: {
    [k: string]: number | string | null;
  };
  as_of_s: number;
  batch_timed: boolean;
  duration_s: number | null;
  fields: {
    [k: string]: string | null;
  };
  has_tokens: boolean;
  is_rollout: boolean;
  labels: {
    [k: string]: string;
  };
  links: {
    [k: string]: string;
  };
  name: string;
  other_calls: ToolCall[];
  outcome: string;
  prompt_length: number;
  reward: number | string | null;
  reward_parts: {
    [k: string]: number | string | null;
  };
  rollout_n: number | null;
  row: Row | null;
  sample: string | null;
  shortened: Shortened | null;
  spans: Span[];
  start_s: number | null;
  step: number | null;
  threads: Thread[];
  trace_id: string;
  validate: boolean | null;
}
/**
 * A rollout that is asked for after this time has them.
 */
export interface StoredLabels {
  stored_s: number;
}
export interface Stretch {
  continues?: boolean;
  count?: number;
  drift?: number | null;
  ids: number[];
  kind: "given" | "model" | "replaced";
  logprobs: (number | string | null)[] | null;
  position: number | null;
  stray_logprobs?: number;
  texts: string[] | null;
}
/**
 * The tokens as the trainer saw them, from the first in the loss mask to the last.
 */
export interface TrainedTokens {
  entropies: (number | string | null)[];
  gaps: (number | string | null)[];
  ids: number[] | null;
  in_loss: boolean[];
  texts: string[] | null;
  worst: number | null;
}
export interface Tokens {
  has_wrong_tokenizer: boolean;
  is_cut: boolean;
  stretches: Stretch[];
  trained: TrainedTokens | null;
}
export interface Lane {
  batch_timed: boolean;
  call_count: number;
  calls: [string, string, number | null, number | null, string][];
  end: number | null;
  failed_spans: number;
  outcome: string;
  reward: number | string | null;
  rollout_n: number | null;
  sample: string | null;
  set: string | null;
  start: number | null;
  trace_id: string;
  validate: boolean;
}
export interface Phase {
  depth: number;
  end: number | null;
  error: string;
  kind: string;
  name: string;
  outcome: string;
  start: number;
}
export interface Timeline {
  as_of_s: number;
  origin_s: number | null;
  phases: Phase[];
  rollouts: Lane[];
  series: string;
  step: number | null;
}
export interface Differences {
  interval: [number, number] | null;
  mean_a: number | null;
  mean_b: number | null;
  mean_difference: number | null;
  prompts: number;
}
export interface SplitDifferences {
  interval: [number, number] | null;
  mean_a: number | null;
  mean_b: number | null;
  mean_difference: number | null;
  prompts: number;
  value: string | null;
}
export interface Pair {
  a: number;
  b: number;
  difference: number;
  prompt: string | null;
  /**
   * @minItems 2
   * @maxItems 2
   */
  rollouts: [number, number];
  sample_index: string | null;
  /**
   * @minItems 2
   * @maxItems 2
   */
  trace_ids: [string, string];
}
export interface Comparison {
  as_of_s: number;
  better: number;
  by: string | null;
  interval: [number, number] | null;
  mean_a: number | null;
  mean_b: number | null;
  mean_difference: number | null;
  moved_most: Pair[];
  only_in_a: number;
  only_in_b: number;
  parts: {
    [k: string]: Differences;
  };
  parts_disagree: boolean;
  prompts: number;
  run_a: string;
  run_b: string;
  settings: Difference[] | null;
  splits: SplitDifferences[];
  steps: [number, number] | null;
  validation: boolean;
  worse: number;
}
export interface Quote {
  quote: string | null;
  row: Row;
}
export interface QuestionPage {
  quotes: Quote[];
  result: QuestionResult;
}
export interface WrittenDataset {
  examples: number;
  left_out: string[];
}
export interface SavedDataset {
  examples: number;
  left_out: string[];
  url: string;
}
export interface LeftOut {
  named: number;
  shortened: number;
  steps: number;
}
/**
 * All that a report holds.
 */
export interface Report {
  choices: Choices;
  config: Config;
  curves: {
    [k: string]: Curve[];
  };
  detailed_steps: [string, number | null][];
  group_sizes: {
    [k: string]: number;
  };
  left_out: LeftOut;
  metrics: {
    [k: string]: Metric[];
  };
  overview: Overview;
  prompt_sizes: {
    [k: string]: number;
  };
  questions: {
    [k: string]: QuestionPage;
  };
  rollouts: {
    [k: string]: Rollout;
  };
  run: RunNow;
  splits: {
    [k: string]: Split;
  };
  status: Status;
  timelines: Timeline[];
  tokens: {
    [k: string]: Tokens;
  };
  whole_steps: [string, number | null][];
}
export interface QuestionSummary {
  answered: number;
  interval: number[] | null;
  model: string;
  name: string;
  question: string;
  rate: number | null;
  where: string | null;
  yes: number;
}
