"""Pipelines of actions that can be stopped and resumed, each action a span."""

from otel_rollout import _api as _api
from otel_rollout.pipeline._action import BaseAction, with_event
from otel_rollout.pipeline._events import ActionState, Event, EventHandler
from otel_rollout.pipeline._pipeline import Pipeline, PipelineError
from otel_rollout.pipeline._trainer import Trainer

__all__ = ["ActionState", "BaseAction", "Event", "EventHandler", "Pipeline", "PipelineError", "Trainer", "with_event"]
