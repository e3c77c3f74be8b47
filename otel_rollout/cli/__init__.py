"""The `otel-rollout` command."""

from otel_rollout.cli._main import main

__all__ = ["main"]
