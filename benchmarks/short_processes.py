"""A launcher whose children each record one rollout and end: python -m benchmarks.short_processes COUNT"""

import subprocess
import sys
import time

CHILD = "import otel_rollout as o\nwith o.rollout_trace_attr(1): o.rollout_trace_op(abs)(1)"

if __name__ == "__main__":
    import otel_rollout

    otel_rollout.rollout_trace_op(abs)(1)
    subprocess.run([sys.executable, "-c", CHILD], check=True)
    otel_rollout.flush()
    time.sleep(3)  # the shipper loads DuckDB for its first compaction
    print(flush=True), input()
    for _ in range(count := int(sys.argv[1])):
        subprocess.run([sys.executable, "-c", CHILD], check=True)
    print(2 * count + 3)
