"""Answers from a run directory, with no server, during the run or after it."""

from otel_rollout._journal.layout import RunError
from otel_rollout.analysis._run import Run, open_run
from otel_rollout.analysis._trace import Span, Trace

__all__ = ["Run", "RunError", "Span", "Trace", "open_run"]
