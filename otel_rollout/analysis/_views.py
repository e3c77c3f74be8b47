"""The SQL behind the views. `_stored` is every segment's rows; docs/analysis.md describes the columns."""

from otel_rollout._base import keys
from otel_rollout._base.fields import OUR_KEYS, OUR_PREFIXES
from otel_rollout._journal.columns import SHARING_COLUMNS
from otel_rollout._journal.sql import literal, shortened
from otel_rollout._journal.table import INPUT, OUTPUT

FAILED = "outcome IN ('error', 'cancelled', 'interrupted')"
# Tune trials, and experiments that share a run, each count their own steps.
SERIES = "run_id, experiment_name, trial"
SCORED = "FILTER (isfinite(reward))"
_BULKY = ", ".join(("attributes", "details", "resource", "payloads", *SHARING_COLUMNS))

# Each pass over a long run's files is dear, so the few rows that many questions need are gathered once.
# As separate plain filters, which let DuckDB skip whole files.
RARE_ROWS = " UNION ALL ".join(
    f"SELECT * EXCLUDE ({_BULKY}) FROM _stored WHERE {condition}"
    for condition in (
        "kind IN ('phase', 'step', 'metrics')",
        f"outcome <> 'ok' AND {FAILED} AND coalesce(kind, '') NOT IN ('phase', 'step', 'metrics')",
    )
)

# A phase that did not know its step takes it from the next metrics that its process logged.
LATE_STEPS = """
    WITH few AS (
        SELECT span_id, kind, step, start_ns, regexp_replace(segment, '-[0-9]+$', '') AS writer FROM _rare_stored
        WHERE kind IN ('phase', 'step', 'metrics'))
    SELECT unknown.span_id, logged.step AS late_step
    FROM (FROM few WHERE step IS NULL AND kind <> 'metrics') unknown
    ASOF JOIN (FROM few WHERE step IS NOT NULL AND kind = 'metrics') logged
        ON unknown.writer = logged.writer AND unknown.start_ns <= logged.start_ns
"""

SAMPLES_ARE_NUMBERS = """
    SELECT coalesce(bool_and(regexp_full_match(sample_key, '0|-?[1-9][0-9]{0,17}')), true) AS numbers
    FROM (SELECT DISTINCT sample_key FROM _stored WHERE sample_key IS NOT NULL)
"""


_MOVABLE = ("step", "validate", "group_id", "rollout_n", "policy_version")
LATE_IDENTITIES = f"""
    SELECT trace_id, {", ".join(f"arg_max({name}, annotated_ns) AS moved_{name}" for name in _MOVABLE)}
    FROM _stored WHERE kind = 'annotation' AND name = '{keys.LATE_IDENTITY_SPAN}' GROUP BY trace_id
"""

# One framework makes a run's rollouts, so any of them tells how the steps are counted.
FIRST_STEP = f"""
    SELECT TRY_CAST(attributes ->> '$."{keys.FIRST_STEP}"' AS BIGINT) AS step
    FROM (SELECT attributes FROM _stored WHERE kind = 'rollout' AND policy_version IS NOT NULL LIMIT 1)
"""


def _known(time: str) -> str:
    return f"nullif({time}, {keys.UNKNOWN_TIME_NS})"


_TIMES = f"{_known('start_ns')} AS start_ns, {_known('end_ns')} AS end_ns"
# A file that has no times has no calls either, so these are not known to be 0.
_CALL_FIGURES = ", ".join(
    f"if(_rollouts.start_ns = {keys.UNKNOWN_TIME_NS}, NULL, {name}) AS {name}"
    for name in ("turns", "llm_s", "tool_s", "reward_s")
)


def completed(
    source: str, run_id_literal: str, sample_type: str, has_late_steps: bool, has_moved: bool, has_attempts: bool
) -> str:
    """The joins are left out of the many runs that do not need them."""
    columns = {"step": "coalesce(step, late_step)" if has_late_steps else "step"}
    if has_moved:
        columns = {name: f"coalesce(moved_{name}, {columns.get(name, name)})" for name in _MOVABLE}
    replaced = ", ".join(f"{value} AS {name}" for name, value in columns.items())
    return f"""
        SELECT * REPLACE ({replaced}), {run_id_literal} AS run_id, sample_key::{sample_type} AS sample_index,
               (end_ns - {_known("start_ns")}) / 1e9 AS duration_s,
               {"coalesce(later_attempt, 1)" if has_attempts else 1} AS attempt
        FROM {source} {"LEFT JOIN _late_steps USING (span_id)" if has_late_steps else ""}
        {"LEFT JOIN _late_identities USING (trace_id)" if has_moved else ""}
        {"LEFT JOIN _later_attempts USING (segment)" if has_attempts else ""}"""


def same(columns: str, one: str, other: str) -> str:
    return " AND ".join(f"{one}.{name} IS NOT DISTINCT FROM {other}.{name}" for name in columns.split(", "))


# Validation sets are told apart by their rollouts' name.
SET_NAME = "CASE WHEN validate THEN name END"

# The traces of steps that a later attempt did again.
REDONE = f"""
    SELECT trace_id, experiment_name, trial, step, coalesce(validate, false) AS validate, attempt FROM _all
    WHERE kind IN ('rollout', 'step') AND step IS NOT NULL
    QUALIFY attempt < max(attempt) OVER (
        PARTITION BY experiment_name, trial, step, coalesce(validate, false), {SET_NAME})
"""

# Rollouts that failed, and were then begun again under the same number.
RETRIED = f"""
    SELECT DISTINCT failed.trace_id FROM _rare failed JOIN _all again
        ON failed.group_id = again.group_id AND failed.rollout_n = again.rollout_n AND again.start_ns >= failed.end_ns
        AND {same("experiment_name, trial, step, validate, name, attempt", "failed", "again")}
    WHERE failed.kind = 'rollout' AND again.kind = 'rollout' AND again.trace_id <> failed.trace_id
"""

# Steps, phases, metrics and failures, less those of steps that were done again.
CURRENT_RARE = f"""
    FROM _rare WHERE trace_id NOT IN (SELECT trace_id FROM _redone) AND (group_id IS NOT NULL OR NOT EXISTS (
        FROM _redone WHERE NOT _redone.validate
        AND {same("experiment_name, trial, step, attempt", "_rare", "_redone")}))
"""


def busy_seconds(spans: str, by: str) -> str:
    """How long any of the spans was running, in the process where that was longest. Ranks do not add up."""
    return f"""
        SELECT {by}, max(busy_ns) / 1e9 AS seconds FROM (
            SELECT {by}, sum(greatest(end_ns - greatest(start_ns, covered_ns), 0))
                             FILTER (end_ns IS NOT NULL) AS busy_ns
            FROM (SELECT *, regexp_replace(segment, '-[0-9]+$', '') AS writer, max(end_ns) OVER (
                      PARTITION BY {by}, writer ORDER BY start_ns ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
                  ) AS covered_ns FROM ({spans}))
            GROUP BY {by}, writer)
        GROUP BY {by}"""


_SPAN_COLUMNS = f"""trace_id, span_id, parent_id, name, kind, {_TIMES}, duration_s, outcome, step, sample_index,
           rollout_n, validate, {INPUT} AS input, {OUTPUT} AS output,
           attributes, {SERIES}, attempt, group_id, message, tool_name, error_type,
           input_tokens, output_tokens, coalesce(symbolic, false) AS symbolic,
           resource ->> '$."host.name"' AS host, (resource ->> '$."process.pid"')::BIGINT AS pid"""
SPANS = f"SELECT {_SPAN_COLUMNS} FROM _all WHERE payloads_at IS NULL UNION ALL SELECT {_SPAN_COLUMNS} FROM _sharing"


def with_kinds(has_old_segments: bool) -> str:
    """The first release did not mark other libraries' model calls."""
    operation = f"""attributes ->> '$."{keys.OPERATION}"'"""
    theirs = f"CASE WHEN ({operation}) IN ('chat', 'text_completion', 'generate_content') THEN 'llm' END"
    return f"SELECT * REPLACE (coalesce(kind, {theirs}) AS kind) FROM _all" if has_old_segments else "FROM _all"


# The llm spans that are not wholly the policy's own: a judge's, and those around another that has the counts.
UNCOUNTED = """
    WITH RECURSIVE
    -- One pass over the files, with ids as numbers: a long run has millions of these.
    links AS MATERIALIZED (
        SELECT hash(span_id) AS id, hash(parent_id) AS parent, kind = 'llm' AS is_llm, kind = 'reward' AS is_reward,
               input_tokens IS NOT NULL AS has_input, output_tokens IS NOT NULL AS has_output
        FROM _with_kinds WHERE parent_id IS NOT NULL),
    below AS (
        SELECT child.id, child.is_llm, child.has_input, child.has_output, top.id AS top, top.is_reward AS top_is_reward
        FROM links child JOIN links top ON child.parent = top.id WHERE top.is_llm OR top.is_reward
        UNION
        SELECT child.id, child.is_llm, child.has_input, child.has_output, top, top_is_reward
        FROM links child JOIN below ON child.parent = below.id),
    judges AS (SELECT id FROM below WHERE is_llm AND top_is_reward)
    -- A request counts once, as its innermost span. A span around it adds only the counts that it lacks.
    SELECT id, bool_or(is_judge) AS is_judge, bool_or(input) AS input_known, bool_or(output) AS output_known
    FROM (SELECT id, true AS is_judge, true AS input, true AS output FROM judges
          UNION ALL
          SELECT top, false, has_input, has_output FROM below
          WHERE is_llm AND NOT top_is_reward AND id NOT IN (FROM judges))
    GROUP BY id
"""

ROOT_TEXTS = "segment, span_id, attributes, payloads"

# One row for each rollout. The root's texts pass through, and cost nothing unless a query asks for them.
ROLLOUT_FIGURES = f"""
    WITH inside AS (
        SELECT hash(trace_id) AS trace,
               arg_max(reward, coalesce(annotated_ns, 0)) AS reward,
               arg_max(advantage, coalesce(annotated_ns, 0)) AS advantage,
               count(*) FILTER ({FAILED}) AS failed_spans,
               coalesce(sum(duration_s) FILTER (kind = 'llm' AND is_judge IS NULL), 0) AS llm_s,
               coalesce(sum(duration_s) FILTER (kind = 'tool'), 0) AS tool_s,
               coalesce(sum(duration_s) FILTER (kind = 'reward'), 0) AS reward_s,
               count(*) FILTER (kind = 'llm' AND is_judge IS NULL) AS turns,
               sum(input_tokens) FILTER (kind = 'llm' AND input_known IS NOT true)::BIGINT AS input_tokens,
               sum(output_tokens) FILTER (kind = 'llm' AND output_known IS NOT true)::BIGINT AS output_tokens,
               arg_min(drift_position, start_ns) FILTER (is_judge IS NOT true) AS drift_position,
               coalesce(bool_or(hit_length_limit) FILTER (is_judge IS NOT true), false) AS hit_length_limit
        FROM _with_kinds LEFT JOIN _uncounted ON id = hash(span_id)
        WHERE group_id IS NOT NULL AND symbolic IS NULL GROUP BY trace)
    SELECT trace_id, step, sample_index, rollout_n, validate, group_id, inside.reward, inside.advantage, outcome,
           failed_spans, duration_s, llm_s, tool_s, turns, {SERIES}, name, start_ns, end_ns, reward_s,
           inside.input_tokens, inside.output_tokens, inside.drift_position, inside.hit_length_limit,
           if(validate, NULL, step - coalesce((FROM _first_step), 1) - policy_version) AS staleness,
           coalesce(batch_timed, false) AS batch_timed, attempt,
           trace_id IN (SELECT trace_id FROM _redone) AS redone, trace_id IN (FROM _retried) AS retried,
           {ROOT_TEXTS}
    FROM _all JOIN inside ON trace = hash(trace_id) WHERE kind = 'rollout'
"""


def _attributes_where(condition: str) -> str:
    entries = "map_entries(attributes::JSON::MAP(VARCHAR, JSON))"
    return f"to_json(map_from_entries([entry FOR entry IN {entries} IF {condition}]))"


def _among(names: tuple[str, ...]) -> str:
    return f"list_contains([{', '.join(map(literal, names))}], entry.key)"


_IS_OURS = " OR ".join([_among(OUR_KEYS), *(f"starts_with(entry.key, {literal(each)})" for each in OUR_PREFIXES)])
FIELDS = _attributes_where(f"NOT ({_IS_OURS})")
PROMPT_CHARACTERS = 200


def prompt_of(payload: str, characters: int = PROMPT_CHARACTERS) -> str:
    """The first user message in a span's input, or the input itself if that is text."""
    valid = f"(CASE WHEN json_valid({payload}) THEN {payload} END)"
    said = f"""[message FOR message IN json_extract({valid}, '$.messages[*]')
                IF json_extract_string(message, '$.role') = 'user'][1]"""
    parts = f"nullif(array_to_string(json_extract_string({said}, '$.content[*].text'), ' '), '')"
    content = f"json_extract_string({said}, '$.content')"
    bare = f"CASE WHEN json_type({valid}) = 'VARCHAR' THEN json_extract_string({valid}, '$') END"
    text = f"coalesce({parts}, {content}, {bare}, json_extract_string({valid}, '$.prompt'))"
    return f"[{shortened('it', characters)} FOR it IN [{text}]][1]"


def rollouts(directory_literal: str) -> str:
    identity = _attributes_where(_among((*keys.IDENTITY, keys.TRIAL, keys.GROUP_ID)))
    launch_id = "regexp_extract(segment, '_([0-9a-f]*)-', 1)"
    ref = f"json_array(run_id, trace_id, span_id, start_ns, {identity}, {directory_literal}, {launch_id})"
    return f"""
    WITH unfinished AS (  -- A root gets its input when it ends. Until then the first call has it.
        SELECT trace_id, arg_min({INPUT}, start_ns) AS first_input FROM _all
        WHERE kind = 'llm' AND trace_id IN (
            SELECT trace_id FROM _all WHERE kind = 'rollout' AND outcome IN ('open', 'unknown', 'interrupted'))
        GROUP BY trace_id)
    SELECT * EXCLUDE (redone, retried, {ROOT_TEXTS}, first_input) REPLACE ({_TIMES}, {_CALL_FIGURES}),
           redone OR retried AS superseded,
           'r1.' || translate(to_base64(encode({ref}::VARCHAR)), '+/', '-_') AS ref, {FIELDS} AS fields,
           {prompt_of(f"coalesce({INPUT}, first_input)")} AS prompt
    FROM _rollouts LEFT JOIN unfinished USING (trace_id)
"""


# The rollouts that count.
CURRENT = f"SELECT * EXCLUDE ({ROOT_TEXTS}) FROM _rollouts WHERE NOT (redone OR retried)"

REWARD_PARTS = f"""
    SELECT trace_id, any_value(step) AS step, any_value(validate) AS validate, part.key AS name,
           arg_max(TRY_CAST(part.value AS DOUBLE), coalesce(annotated_ns, 0)) AS value, {SERIES}
    FROM (SELECT trace_id, step, validate, annotated_ns, {SERIES},
                 unnest(map_entries(reward_parts::JSON::MAP(VARCHAR, VARCHAR))) AS part
          FROM _all WHERE reward_parts IS NOT NULL)
    GROUP BY trace_id, part.key, {SERIES}
"""


def groups(source: str, also_by: str = "") -> str:
    return f"""
    SELECT group_id, step, any_value(sample_index) AS sample_index, validate, count(*) AS size,
           avg(reward) {SCORED} AS reward_mean, stddev_samp(reward) {SCORED} AS reward_std, {SERIES},
           count(*) {SCORED} AS scored,
           coalesce(scored > 1 AND min(reward) {SCORED} = max(reward) {SCORED}, false) AS flat,
           min(name) AS name, attempt, bool_and(redone) AS superseded {also_by}
    FROM {source} WHERE NOT retried GROUP BY group_id, step, validate, {SERIES}, attempt, {SET_NAME} {also_by}
"""


STEPS = f"""
    WITH totals AS (
        SELECT step, {SERIES}, count(*) AS rollouts, avg(reward) {SCORED} AS reward_mean, max(attempt) AS attempt,
               arg_max(trace_id, duration_s) FILTER (NOT batch_timed) AS slowest_trace_id,
               (max(end_ns) - min({_known("start_ns")}) FILTER (is_latest)) / 1e9 AS rollouts_s,
               list_sort(list(end_ns) FILTER (duration_s IS NOT NULL AND NOT batch_timed AND is_latest)) AS ends
        -- Rollouts with no step are never superseded, but the time between attempts is not theirs.
        FROM (SELECT *, attempt = max(attempt) OVER (PARTITION BY step, {SERIES}) AS is_latest
              FROM _current WHERE NOT validate)
        GROUP BY ALL),
    timed AS ({busy_seconds("FROM _current_rare WHERE kind = 'step'", "experiment_name, trial, step")})
    SELECT totals.step, rollouts, reward_mean, coalesce(seconds, rollouts_s) AS duration_s, slowest_trace_id,
           (ends[-1] - coalesce(ends[-2], ends[-1])) / 1e9 AS straggler_wait_s,
           (ends[-1] - ends[(len(ends) * 9 + 9) // 10]) / 1e9 AS tail_s,
           totals.run_id, totals.experiment_name, totals.trial, attempt
    FROM totals LEFT JOIN timed ON totals.step = timed.step AND {same("experiment_name, trial", "totals", "timed")}
    ORDER BY totals.experiment_name, totals.trial, totals.step
"""

METRICS = f"""
    SELECT step, metric.key AS name, TRY_CAST(metric.value AS DOUBLE) AS value, rank, time_ns, {SERIES}, attempt
    FROM (SELECT step, start_ns AS time_ns, {SERIES}, attempt,
                 TRY_CAST(attributes ->> '$."rollout.rank"' AS BIGINT) AS rank,
                 unnest(map_entries((attributes ->> '$."rollout.metrics"')::JSON::MAP(VARCHAR, VARCHAR))) AS metric
          FROM _all WHERE kind = 'metrics')
"""

LABELS = f"""
    SELECT trace_id, label.key[{len(keys.ANNOTATION_PREFIX) + 1}:] AS name, arg_max(label.value, annotated_ns) AS value,
           max(annotated_ns) AS time_ns, {SERIES}
    FROM (SELECT trace_id, annotated_ns, {SERIES}, unnest(map_entries(attributes::JSON::MAP(VARCHAR, VARCHAR))) AS label
          FROM _all WHERE kind = 'annotation' AND name = '{keys.LABEL_SPAN}')
    WHERE starts_with(label.key, '{keys.ANNOTATION_PREFIX}') GROUP BY trace_id, label.key, {SERIES}
    HAVING arg_max(label.value, annotated_ns) <> ''
"""

# A reward op that failed, or whose last call did. One that was tried again with success does not count.
_FAILED_REWARDS = f"""
    WITH touched AS MATERIALIZED (
        SELECT trace_id, span_id, parent_id, name, kind, end_ns, start_ns, {FAILED} AS failed FROM _all
        WHERE trace_id IN (SELECT trace_id FROM _rare WHERE {FAILED} AND symbolic IS NULL)),
    last_calls AS (SELECT parent_id AS span_id, arg_max(failed, end_ns) AS call_failed FROM touched GROUP BY ALL)
    SELECT trace_id FROM touched LEFT JOIN last_calls USING (span_id) WHERE kind = 'reward'
    GROUP BY trace_id, name HAVING arg_max(failed OR coalesce(call_failed, false), start_ns)"""

FLAGS = f"""
    SELECT trace_id, unnest(list_concat(coalesce(flags, []), [name FOR name IN [
               if(hit_length_limit, 'truncated', NULL), if(drift_position IS NOT NULL, 'drift', NULL),
               if(isfinite(reward) AND trace_id IN ({_FAILED_REWARDS}), 'reward_error', NULL)] IF name IS NOT NULL])
           ) AS name, {SERIES}
    FROM _rollouts LEFT JOIN _texts USING (trace_id)
"""

VIEWS = ("spans", "rollouts", "reward_parts", "groups", "steps", "metrics", "messages", "flags", "labels")


def public_views(directory_literal: str) -> dict[str, str]:
    """All but `messages` and `flags`, which are made when a query first names them."""
    return {
        "spans": SPANS,
        "rollouts": rollouts(directory_literal),
        "reward_parts": REWARD_PARTS,
        "groups": groups("_rollouts"),
        "steps": STEPS,
        "metrics": METRICS,
        "labels": LABELS,
    }
