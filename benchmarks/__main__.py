"""python -m benchmarks [PART ...]. With no part named it runs them all, and prints a Markdown table."""

import os
import sqlite3
import statistics
import subprocess
import sys
import time

from benchmarks import workload
from benchmarks.harness import PYTHON, ShipperWatch, Sink, prepare, report, result_of, scratch, start
from otel_rollout._journal.layout import find_run
from tests.slow.conftest import mlflow_serving
from tests.support.workspace import ROOT

ROUNDS, STEPS = int(os.environ.get("BENCH_ROUNDS", 3)), 12


def measure(name, payload, steps=STEPS):
    sink, folder = Sink(), scratch()
    python = ROOT / ".venv-logfire/bin/python" if name == "logfire" else PYTHON
    env = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{sink.url}/v1/traces"}
    if name == "verl_mlflow":
        env = {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
    with sink.running():
        process = start("tracers", name, payload, steps, python=python, cwd=folder, **env)
        while process.stdout.readline().strip():
            pass
        shipper = ShipperWatch(folder / "rollout_traces") if name == "ours" else None
        found = result_of(process)
        if shipper:
            shipper.join()
            found["shipper_us"] = (shipper.cpu_s - shipper.cpu_at_start_s) * 1e6 / (steps * workload.SPANS_PER_STEP)
            found["disk_kb"] = shipper.host.run.size_bytes() / 1000 / (found["made"] / workload.SPANS_PER_ROLLOUT)
            found["wire_kb"] = sink.bytes_taken() / 1000 / (found["made"] / workload.SPANS_PER_ROLLOUT)
    found["delivered"] = sink.counts()[0]
    if name == "verl_mlflow":
        (found["delivered"],) = sqlite3.connect(folder / "mlflow.db").execute("SELECT count(*) FROM spans").fetchone()
    return found


def side_by_side(payload):
    """The rounds take turns, so that a noisy minute hits all alike."""
    rounds = [{name: measure(name, payload) for name in ("untraced", "ours", "stock")} for _ in range(ROUNDS)]
    return {
        name: {key: statistics.median(each[name][key] for each in rounds) for key in found}
        for name, found in rounds[0].items()
    }


def cpu(peers=True):
    for payload, target in (("full", 0.33), ("tiny", 0.75)):
        found = side_by_side(payload)
        if peers:
            found |= {"logfire": measure("logfire", payload, 3), "verl_mlflow": measure("verl_mlflow", payload, 1)}
        for name, each in found.items():
            delivered = "" if name == "untraced" else f", {each['delivered']:,} of {each['made']:,} delivered"
            report(f"CPU per span, {payload}: {name}", f"{each['us']:.0f} µs{delivered}")
        ours, stock = found["ours"], found["stock"]["us"]
        report(f"ours / stock, {payload}", f"{ours['us'] / stock:.2f}", f"at most {target}")
        both = f"{(ours['us'] + ours['shipper_us']) / stock:.2f} (shipper {ours['shipper_us']:.0f} µs)"
        report(f"ours with the shipper / stock, {payload}", both, "at most 0.75" if payload == "full" else "")
        if payload == "full":
            if peers:
                report("verl with MLflow / ours, full", f"{found['verl_mlflow']['us'] / ours['us']:.0f}", "at least 75")
            report("disk per rollout, compacted", f"{ours['disk_kb']:.1f} kB", "at most 15 kB")
            report("OTLP bytes per rollout, uncompressed", f"{ours['wire_kb']:.0f} kB")


def quick_cpu():
    cpu(peers=False)


def idle():
    report("an op with tracing off", f"{result_of(start('probes', 'switched_off')):.2f} µs added", "under 1 µs")
    # The .pth line itself, timed in a fresh interpreter: whole start-ups vary by more than it costs.
    program = (
        "import os, sys, time; sys.path.insert(0, sys.argv[1]); line = open(sys.argv[2]).read(); "
        "began = time.perf_counter(); exec(line); print((time.perf_counter() - began) * 1000)"
    )
    command = [sys.executable, "-S", "-c", program, ROOT, ROOT / "otel_rollout_autoload.pth"]
    for label, env, target in (("no variable", {}, 1), ("a variable", {"OTEL_TRACES_EXPORTER": "otlp"}, 10)):
        times = [float(subprocess.check_output(command, env=os.environ | env)) for _ in range(21)]
        report(f"start-up with {label} set", f"{statistics.median(times):.2f} ms added", f"under {target} ms")


def text():
    found = result_of(start("probes", "token_text", OTEL_ROLLOUT_DIR="runs"))
    stall = f"longest {found['max_ms']:.1f} ms, 99th percentile {found['p99_ms']:.1f} ms"
    stall += f" (idle: {found['idle_max_ms']:.1f} ms)"
    report("event-loop stall from token2text", stall, "none over 5 ms")
    report("decodes per token", f"{found['decodes']:.2f}", "about 1")


def scale():
    """A million full spans with the backend down, then its return."""
    sink, large = Sink(), scratch()
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": sink.url, "OTEL_ROLLOUT_DIR": large}
    process = start("probes", "memory", "full", 100_000, 1_000_000, **env)
    shipper = ShipperWatch(large)
    early, late = result_of(process)
    report(
        "memory added to training, backend down",
        f"{early:.0f} MB at 100k spans, {late:.0f} MB at 1M",
        "under 50 MB, flat",
    )
    with sink.running():
        shipper.join()
    report(
        "shipper's peak memory with that backlog",
        f"{shipper.peak_mb:.0f} MB, {sink.counts()[0]:,} delivered",
        "under 300 MB",
    )


def mlflow():
    """The same spans to the same server: by the shipper's code from the journal, and as requests made beforehand."""
    import requests

    from otel_rollout._delivery.destinations import Destination
    from otel_rollout._delivery.progress import Progress
    from otel_rollout._shipper.sender import Sender
    from otel_rollout_exporters.mlflow._server import Server

    def recorded():
        result_of(start("probes", "record", "full", 1, OTEL_ROLLOUT_DIR=(folder := scratch())))
        while (host := find_run(folder, None).host()).raw_segments():
            time.sleep(0.1)
        return host

    def seconds(action):
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    with mlflow_serving(scratch()) as url:
        Server(url).find_or_create_experiment("otel_rollout")
        destination, rounds, real_send = Destination("mlflow", {"MLFLOW_TRACKING_URI": url}), [], requests.Session.send
        for _ in range(ROUNDS):
            ours = seconds(Sender(Progress(recorded(), destination), print, check_json=False).drain)
            ready = []

            def hold_back(session, request, ready=ready, **options):
                if not request.path_url.endswith(("/v1/traces", "/assessments")):
                    return real_send(session, request, **options)
                ready.append(request)
                response = requests.Response()
                response.status_code = 200
                return response

            requests.Session.send = hold_back
            Sender(Progress(recorded(), destination), print, check_json=False).drain()
            requests.Session.send = real_send
            session, took = requests.Session(), {"traces": 0, "assessments": 0}
            for request in ready:
                took[request.path_url.rpartition("/")[2]] += seconds(
                    lambda r=request, s=session: s.send(r).raise_for_status()
                )
            rounds.append((ours, sum(took.values()), took["traces"]))
    ours, ready, spans_only = (
        workload.SPANS_PER_STEP / statistics.median(column) for column in zip(*rounds, strict=True)
    )
    report("MLflow delivery, with a reward for each rollout", f"{ours:.0f} spans/s")
    report("ours / the same requests, ready-made", f"{ours / ready:.2f} (of {ready:.0f} spans/s)", "at least 0.9")
    report("ours / ready-made spans with no reward", f"{ours / spans_only:.2f} (of {spans_only:.0f} spans/s)")


prepare()
print("| Figure | Measured | Target |\n|---|---|---|")
for part in sys.argv[1:] or ("cpu", "idle", "text", "mlflow", "scale"):
    globals()[part]()
