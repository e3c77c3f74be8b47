from otel_rollout.cli import main

main(prog_name="otel-rollout")
