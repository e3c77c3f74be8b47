"""`otel-rollout import`: makes a run from the files that another tool wrote."""
