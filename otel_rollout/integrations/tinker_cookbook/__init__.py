"""tinker-cookbook's RL loop: a trace for each trajectory and each iteration."""

from otel_rollout.integrations import Integration
from otel_rollout.integrations.tinker_cookbook import rollouts, steps

INTEGRATION = Integration("tinker_cookbook", ("0.6.1", "0.6.1"), [*rollouts.HOOKS, *steps.HOOKS])
