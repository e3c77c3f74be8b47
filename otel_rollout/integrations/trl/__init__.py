"""TRL's GRPO, RLOO and asynchronous GRPO trainers: steps, phases, metrics, and a rollout for each completion."""

from otel_rollout.integrations import Integration
from otel_rollout.integrations.trl import asynchronous, rollouts, steps

INTEGRATION = Integration("trl", ("1.20", "1.20"), [*steps.HOOKS, *rollouts.HOOKS, *asynchronous.HOOKS])
