"""The run as one HTML file that opens offline."""

from otel_rollout.analysis._report.page import render_report

__all__ = ["render_report"]
