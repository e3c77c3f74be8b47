"""The state of one training process: switching tracing on, and getting its spans into the journal."""
