"""The detached process that sends a host's journal to the backends. `otel-rollout export` uses its sender too."""
