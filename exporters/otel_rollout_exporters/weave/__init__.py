"""Spans as Weave calls."""

from otel_rollout_exporters.weave._exporter import WeaveSpanExporter

__all__ = ["WeaveSpanExporter"]
