"""A million spans from eight processes, while the receiver is killed and restarted. It fails if one is lost.

Give a directory to keep the run in it.
"""

import statistics
import sys
import time
from pathlib import Path

from benchmarks import workload
from benchmarks.harness import ShipperWatch, Sink, prepare, report, result_of, scratch, start
from benchmarks.questions import time_commands

PROCESSES, STEPS, UP_S, DOWN_S = 8, 62, 25, 5
# The first outage is long, so that the backlog has to come back from compacted segments too.
FIRST_DOWN_S = 60

prepare()
sink, folder = Sink(), Path(sys.argv[1]) if sys.argv[1:] else scratch()
env = {"OTEL_EXPORTER_OTLP_ENDPOINT": sink.url, "OTEL_ROLLOUT_DIR": folder, "OTEL_ROLLOUT_RUN_ID": "soak"}
began = time.monotonic()
processes = [start("probes", "record", "full", STEPS, 1 + number * STEPS, **env) for number in range(PROCESSES)]
shipper, restarts = ShipperWatch(folder), 0
while shipper.is_alive():
    with sink.running():
        shipper.join(UP_S)
    shipper.join(DOWN_S if restarts else FIRST_DOWN_S)
    restarts += shipper.is_alive()
early, late = (max(column) for column in zip(*map(result_of, processes), strict=True))
made, (distinct, taken) = PROCESSES * STEPS * workload.SPANS_PER_STEP, sink.counts()
quarter = len(shipper.resident) // 4
quarters = ", ".join(f"{statistics.median(shipper.resident[i * quarter :][:quarter]):.0f}" for i in range(4))
took = time.monotonic() - began
report("soak", f"{made:,} spans, {restarts} restarts, {took:.0f} s: {made - distinct} lost, {taken - distinct} twice")
report("the largest training process", f"{early:.0f} MB after a tenth, {late:.0f} MB at the end")
report("the shipper, quarter by quarter", f"{quarters} MB; peak {shipper.peak_mb:.0f} MB")
time_commands(folder, "the soak's run", ["summary", "status", "show --worst", "report"])
sys.exit(made != distinct)
