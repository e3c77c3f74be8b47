"""SpanExporters for OTLP, MLflow and Weave."""
