"""Tracing of frameworks with no change of code, and the kit for writing such an integration.

Each module here holds one `INTEGRATION`, which is found through an entry point named after the framework's package.
"""

from otel_rollout._base import fates
from otel_rollout._base.guard import guarded
from otel_rollout._hooks.hook import Hook
from otel_rollout._hooks.integration import Integration
from otel_rollout._hooks.observers import Steps, after, around, before
from otel_rollout._hooks.user_classes import watch_method
from otel_rollout._record.host_copy import to_host
from otel_rollout._record.recorded_rollouts import RecordedRollout, record_rollout
from otel_rollout._record.run_config import record_config
from otel_rollout._record.training import record_training_batch
from otel_rollout._record.values import prompt_hash
from otel_rollout.integrations._shared.late import ByObject, settle
from otel_rollout.integrations._shared.loss_values import LossValues
from otel_rollout.integrations._shared.rows import scored_parts, small_fields
from otel_rollout.integrations._shared.trainers import TrainerIntegration

__all__ = [
    "ByObject",
    "Hook",
    "Integration",
    "LossValues",
    "RecordedRollout",
    "Steps",
    "TrainerIntegration",
    "after",
    "around",
    "before",
    "fates",
    "guarded",
    "prompt_hash",
    "record_config",
    "record_rollout",
    "record_training_batch",
    "scored_parts",
    "settle",
    "small_fields",
    "to_host",
    "watch_method",
]
