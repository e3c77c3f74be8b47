"""verl: a trace for each rollout and each step, on both trainers."""

from otel_rollout.integrations import Integration
from otel_rollout.integrations.verl import late_values, rollouts, steps, tools, trace_module

INTEGRATION = Integration(
    "verl", ("0.9.1", "0.9.1"), [*trace_module.HOOKS, *rollouts.HOOKS, *tools.HOOKS, *steps.HOOKS, *late_values.HOOKS]
)
