"""What a span costs in training and in the shipper, beside the last release and the peers."""

import os
import sqlite3
import statistics
import sys

from benchmarks import conversation, workload
from benchmarks.harness import (
    PYTHON,
    RELEASE,
    ShipperWatch,
    Sink,
    check_delivery,
    released_path,
    report,
    result_of,
    scratch,
    start,
)
from otel_rollout.analysis import open_run
from tests.support.workspace import ROOT

ROUNDS, STEPS = int(os.environ.get("BENCH_ROUNDS", 3)), int(os.environ.get("BENCH_STEPS", 12))
# Our own code in other ways: the tracer to run, and its variables.
VARIANTS = {
    RELEASE: lambda: ("ours", {"PYTHONPATH": released_path()}),
    f"{RELEASE}, decoding": lambda: ("decoding", {"PYTHONPATH": released_path()}),
    "ours": lambda: ("ours", {}),
    "ours, decoding": lambda: ("decoding", {}),
    "ours, stock spans": lambda: ("ours", {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": 1}),
}


def measure(name, payload, steps=STEPS):
    sink, folder = Sink(), scratch()
    python = ROOT / ".venv-logfire/bin/python" if name == "logfire" else PYTHON
    tracer, env = VARIANTS[name]() if name in VARIANTS else (name, {})
    env["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"{sink.url}/v1/traces"
    if name == "verl_mlflow":
        env = {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
    with sink.running():
        process = start("tracers", tracer, payload, steps, python=python, cwd=folder, **env)
        while process.stdout.readline().strip():
            pass
        shipper = ShipperWatch(folder / "rollout_traces") if name in VARIANTS else None
        found = result_of(process)
        if shipper:
            shipper.join()
            found["shipper_us"] = (shipper.cpu_s - shipper.cpu_at_start_s) * 1e6 / found["timed"]
            found["watcher_us"] = shipper.watcher_s * 1e6 / found["timed"]
            if not name.startswith(RELEASE):
                open_run(shipper.host.run.path).close()  # so that the size includes the merged index
            found["disk_kb"] = shipper.host.run.size_bytes() / 1000 / (found["made"] / workload.SPANS_PER_ROLLOUT)
    delivered = sink.counts()[0]
    if name == "verl_mlflow":
        (delivered,) = sqlite3.connect(folder / "mlflow.db").execute("SELECT count(*) FROM spans").fetchone()
    if name != "untraced":
        check_delivery(f"{name}, {payload}", found["made"], delivered, is_ours=name in VARIANTS)
    return found


def side_by_side(names, payload, steps=STEPS):
    """The rounds take turns, so that a noisy minute hits all alike."""
    rounds = [{name: measure(name, payload, steps) for name in names} for _ in range(ROUNDS)]
    return {
        name: {key: statistics.median(each[name][key] for each in rounds) for key in found}
        for name, found in rounds[0].items()
    }


def spans(peers=True):
    """A job with a tokenizer, as verl's is, decodes by default."""
    for payload in ("full", "tiny"):
        names = ["untraced", RELEASE, "ours", "stock"]
        if payload == "full":
            names += [f"{RELEASE}, decoding", "ours, decoding"]
        found = side_by_side([*names, "ours, stock spans"] if peers else names, payload)
        if peers:
            found |= {"logfire": measure("logfire", payload, 3), "verl_mlflow": measure("verl_mlflow", payload, 1)}
        for name, each in found.items():
            stock, figures = found["stock"]["us"], ""
            if name in VARIANTS:
                together = (each["us"] + each["shipper_us"]) / stock
                figures = f"; shipper {each['shipper_us']:.0f} µs, together {together:.2f}x"
                figures += f"; watcher {each['watcher_us']:.0f} µs; {each['disk_kb']:.1f} kB"
            report(f"CPU a span, {payload}: {name}", f"{each['us']:.0f} µs, {each['us'] / stock:.2f}x stock{figures}")


def quick():
    spans(peers=False)


def long_rollouts():
    for shape in conversation.SHAPES:
        found = side_by_side((RELEASE, "ours", "stock"), shape, 5)
        if shape == "ids":
            found["ours, decoding"] = measure("ours, decoding", shape, 3)
        for name, each in found.items():
            figures = f"{each['us']:.0f} µs a turn, {each['us'] / found['stock']['us']:.2f} of stock"
            if name in VARIANTS:
                figures += f"; {each['written_mb']:.2f} MB written; turn 300 / turn 10 {each['growth']:.1f}"
            report(f"300 turns as {shape}: {name}", figures)


def openai_client():
    for messages in (2, 100):
        bare, traced = result_of(
            start("probes", "openai_calls", messages, python=sys.executable, OTEL_ROLLOUT_DIR="runs")
        )
        report(f"an `openai` call with {messages} messages", f"{traced - bare:.0f} µs added to {bare:.0f} µs")


def short_processes(count=40):
    for name in (RELEASE, "ours"):
        sink, folder = Sink(), scratch()
        with sink.running():
            env = VARIANTS[name]()[1] | {"OTEL_EXPORTER_OTLP_ENDPOINT": sink.url}
            process = start("short_processes", count, cwd=folder, **env)
            process.stdout.readline()
            shipper = ShipperWatch(folder / "rollout_traces")
            made = result_of(process)
            shipper.join()
        check_delivery(f"short processes, {name}", made, sink.counts()[0])
        report(
            f"the shipper's CPU a short-lived process: {name}",
            f"{(shipper.cpu_s - shipper.cpu_at_start_s) / count:.3f} s",
        )
