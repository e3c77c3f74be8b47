"""The SQL behind the views. `_stored` is every segment's rows; docs/analysis.md describes the columns."""

from otel_rollout._journal.table import INPUT, OUTPUT

FAILED = "outcome IN ('error', 'cancelled', 'interrupted')"
# Tune trials, and experiments that share a run, each count their own steps.
SERIES = "run_id, experiment_name, trial"
SCORED = "FILTER (isfinite(reward))"

# Each pass over a long run's files is dear, so the few rows that many questions need are gathered once.
# As separate plain filters, which let DuckDB skip whole files.
RARE_ROWS = " UNION ALL ".join(
    f"SELECT * EXCLUDE (attributes, details, resource, payloads) FROM _stored WHERE {condition}"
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
    SELECT coalesce(bool_and(regexp_full_match(sample_key, '-?[0-9]{1,18}')), true) AS numbers
    FROM (SELECT DISTINCT sample_key FROM _stored WHERE sample_key IS NOT NULL)
"""


def completed(source: str, run_id_literal: str, sample_type: str, has_late_steps: bool) -> str:
    step = "coalesce(step, late_step)" if has_late_steps else "step"
    return f"""
        SELECT * REPLACE ({step} AS step), {run_id_literal} AS run_id, sample_key::{sample_type} AS sample_index,
               (end_ns - start_ns) / 1e9 AS duration_s
        FROM {source} {"LEFT JOIN _late_steps USING (span_id)" if has_late_steps else ""}"""


SPANS = f"""
    SELECT trace_id, span_id, parent_id, name, kind, start_ns, end_ns, duration_s, outcome, step, sample_index,
           rollout_n, validate, {INPUT} AS input, {OUTPUT} AS output,
           attributes, {SERIES}, group_id, message, tool_name, error_type,
           input_tokens, output_tokens, coalesce(symbolic, false) AS symbolic,
           resource ->> '$."host.name"' AS host, (resource ->> '$."process.pid"')::BIGINT AS pid
    FROM _all
"""

ROLLOUTS = f"""
    WITH inside AS (
        SELECT trace_id,
               arg_max(reward, coalesce(annotated_ns, 0)) AS reward,
               arg_max(advantage, coalesce(annotated_ns, 0)) AS advantage,
               count(*) FILTER ({FAILED}) AS failed_spans,
               coalesce(sum(duration_s) FILTER (kind = 'llm'), 0) AS llm_s,
               coalesce(sum(duration_s) FILTER (kind = 'tool'), 0) AS tool_s,
               coalesce(sum(duration_s) FILTER (kind = 'reward'), 0) AS reward_s,
               count(*) FILTER (kind = 'llm') AS turns,
               sum(input_tokens)::BIGINT AS input_tokens, sum(output_tokens)::BIGINT AS output_tokens,
               arg_min(drift_position, start_ns) AS drift_position,
               coalesce(bool_or(hit_length_limit), false) AS hit_length_limit
        FROM _all WHERE group_id IS NOT NULL AND symbolic IS NULL GROUP BY trace_id)
    SELECT trace_id, step, sample_index, rollout_n, validate, group_id, inside.reward, inside.advantage, outcome,
           failed_spans, duration_s, llm_s, tool_s, turns, {SERIES}, name, start_ns, end_ns, reward_s,
           inside.input_tokens, inside.output_tokens, inside.drift_position, inside.hit_length_limit,
           step - 1 - policy_version AS staleness, coalesce(batch_timed, false) AS batch_timed
    FROM _all JOIN inside USING (trace_id) WHERE kind = 'rollout'
"""

REWARD_PARTS = f"""
    SELECT trace_id, any_value(step) AS step, any_value(validate) AS validate, part.key AS name,
           arg_max(TRY_CAST(part.value AS DOUBLE), coalesce(annotated_ns, 0)) AS value, {SERIES}
    FROM (SELECT trace_id, step, validate, annotated_ns, {SERIES},
                 unnest(map_entries(reward_parts::JSON::MAP(VARCHAR, VARCHAR))) AS part
          FROM _all WHERE reward_parts IS NOT NULL)
    GROUP BY trace_id, part.key, {SERIES}
"""

GROUPS = f"""
    SELECT group_id, step, any_value(sample_index) AS sample_index, validate, count(*) AS size,
           avg(reward) {SCORED} AS reward_mean, stddev_samp(reward) {SCORED} AS reward_std, {SERIES},
           count(*) {SCORED} AS scored,
           coalesce(scored > 1 AND min(reward) {SCORED} = max(reward) {SCORED}, false) AS flat
    FROM rollouts GROUP BY group_id, step, validate, {SERIES}
"""

STEPS = f"""
    WITH totals AS (
        SELECT step, {SERIES}, count(*) AS rollouts, avg(reward) {SCORED} AS reward_mean,
               arg_max(trace_id, duration_s) FILTER (NOT batch_timed) AS slowest_trace_id,
               (max(end_ns) - min(start_ns)) / 1e9 AS rollouts_s,
               list_sort(list(end_ns) FILTER (end_ns IS NOT NULL AND NOT batch_timed)) AS ends
        FROM rollouts WHERE NOT validate GROUP BY ALL),
    timed AS (SELECT step, {SERIES}, sum(duration_s) AS step_s FROM _rare WHERE kind = 'step' GROUP BY ALL)
    SELECT totals.step, rollouts, reward_mean, coalesce(step_s, rollouts_s) AS duration_s, slowest_trace_id,
           (ends[-1] - coalesce(ends[-2], ends[-1])) / 1e9 AS straggler_wait_s,
           (ends[-1] - ends[(len(ends) * 9 + 9) // 10]) / 1e9 AS tail_s,
           totals.run_id, totals.experiment_name, totals.trial
    FROM totals LEFT JOIN timed ON totals.step = timed.step AND totals.trial IS NOT DISTINCT FROM timed.trial
        AND totals.experiment_name IS NOT DISTINCT FROM timed.experiment_name
    ORDER BY totals.experiment_name, totals.trial, totals.step
"""

METRICS = f"""
    SELECT step, metric.key AS name, TRY_CAST(metric.value AS DOUBLE) AS value, rank, time_ns, {SERIES}
    FROM (SELECT step, start_ns AS time_ns, {SERIES}, TRY_CAST(attributes ->> '$."rollout.rank"' AS BIGINT) AS rank,
                 unnest(map_entries((attributes ->> '$."rollout.metrics"')::JSON::MAP(VARCHAR, VARCHAR))) AS metric
          FROM _all WHERE kind = 'metrics')
"""

VIEWS = {
    "spans": SPANS,
    "rollouts": ROLLOUTS,
    "reward_parts": REWARD_PARTS,
    "groups": GROUPS,
    "steps": STEPS,
    "metrics": METRICS,
}
