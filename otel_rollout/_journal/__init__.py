"""The run directory: how spans are written to it, read from it and compacted."""
