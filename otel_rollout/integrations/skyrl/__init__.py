"""SkyRL: a trace for each trajectory and each step."""

from otel_rollout.integrations import Integration
from otel_rollout.integrations.skyrl import rollouts, steps

INTEGRATION = Integration("skyrl", ("0.4.0", "0.4.0"), [*rollouts.HOOKS, *steps.HOOKS])
