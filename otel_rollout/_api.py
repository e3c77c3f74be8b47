"""Gathers the public names. Importing it is the program's sign that it will make spans."""

from otel_rollout._runtime import lifecycle
from otel_rollout._runtime.configure import configure
from otel_rollout._runtime.lifecycle import flush, shutdown
from otel_rollout._tracing.annotations import annotate
from otel_rollout._tracing.continuation import continue_rollout
from otel_rollout._tracing.ops import rollout_trace_op
from otel_rollout._tracing.rollouts import rollout_trace_attr, set_reward
from otel_rollout._tracing.steps import phase, training_step
from otel_rollout._tracing.verl_config import RolloutTraceConfig

__all__ = [
    "RolloutTraceConfig",
    "annotate",
    "configure",
    "continue_rollout",
    "flush",
    "phase",
    "rollout_trace_attr",
    "rollout_trace_op",
    "set_reward",
    "shutdown",
    "training_step",
]

lifecycle.prepare()
