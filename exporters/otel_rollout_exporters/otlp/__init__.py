"""OTLP over HTTP or gRPC, set up by the standard variables.

The stock exporters' `export` is not called: it does not split by size, takes a partial rejection for success, and does
not say why a request failed. tests/exporters/test_otlp_differential.py compares what they send with what we send.
"""

from otel_rollout_exporters.otlp._exporter import OtlpSpanExporter

__all__ = ["OtlpSpanExporter"]
