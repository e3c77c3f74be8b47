"""Gathers the public names. Importing it is the program's sign that it will make spans."""

from otel_rollout import _runtime
from otel_rollout._runtime import configure, flush, shutdown
from otel_rollout._tracing.compat import RolloutTraceConfig
from otel_rollout._tracing.ops import rollout_trace_op
from otel_rollout._tracing.rewards import annotate
from otel_rollout._tracing.rollouts import rollout_trace_attr, set_reward
from otel_rollout._tracing.steps import phase, training_step

__all__ = [
    "RolloutTraceConfig",
    "annotate",
    "configure",
    "flush",
    "phase",
    "rollout_trace_attr",
    "rollout_trace_op",
    "set_reward",
    "shutdown",
    "training_step",
]

_runtime.prepare()
