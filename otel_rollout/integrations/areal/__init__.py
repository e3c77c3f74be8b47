"""AReaL: a trace for each episode of a workflow, and for each step."""

from otel_rollout.integrations import Integration
from otel_rollout.integrations.areal import rollouts, steps

INTEGRATION = Integration("areal", ("1.0.4", "1.0.4"), [*rollouts.HOOKS, *steps.HOOKS])
