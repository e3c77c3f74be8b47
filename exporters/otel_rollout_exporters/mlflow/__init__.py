"""Spans as MLflow traces, through a tracking server or straight into a SQL store."""

from otel_rollout_exporters.mlflow._exporter import MlflowSpanExporter

__all__ = ["MlflowSpanExporter"]
