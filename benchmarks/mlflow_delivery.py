"""How fast spans reach an MLflow server, by the number of requests in flight, and beside bare spans."""

import dataclasses
import statistics
import time
from unittest import mock

from benchmarks import workload
from benchmarks.cpu import ROUNDS
from benchmarks.harness import report, result_of, scratch, start
from otel_rollout._journal.layout import find_run
from otel_rollout._ship.destinations import Destination
from otel_rollout._ship.progress import Progress
from otel_rollout._ship.sender import Sender
from otel_rollout_exporters._shared.protobuf import encode_requests
from otel_rollout_exporters.mlflow import MlflowSpanExporter
from otel_rollout_exporters.mlflow._server import Server
from otel_rollout_exporters.mlflow._translate import translate, without_tags
from tests.slow.conftest import mlflow_serving, postgres_serving


def sender_of_a_step(url):
    result_of(start("probes", "record", "full", 1, OTEL_ROLLOUT_DIR=(folder := scratch())))
    while (host := find_run(folder, None).host()).raw_segments():
        time.sleep(0.1)
    return Sender(Progress(host, Destination("mlflow", {"MLFLOW_TRACKING_URI": url})), print, checks_all=False)


def rate(url, in_flight):
    sender = sender_of_a_step(url)
    with mock.patch.object(Server, "requests_in_flight", in_flight):
        began = time.perf_counter()
        sender.drain()
        return workload.SPANS_PER_STEP / (time.perf_counter() - began)


def bare_rate(url):
    """The server's own limit: the same spans and payloads, with no tags of ours, no previews and no feedback."""

    def post_spans(self, spans):
        bare = [dataclasses.replace(without_tags(translate(span)), resource=span.resource) for span in spans]
        for body in encode_requests(bare):
            self._store._post_spans(self._experiment_id, body).raise_for_status()

    with mock.patch.object(MlflowSpanExporter, "_put", post_spans):
        return rate(url, Server.requests_in_flight)


def measure(label, url, counts):
    # The first requests make the experiment and load the server's modules.
    rate(url, 1)
    rounds = [[bare_rate(url), *(rate(url, count) for count in counts)] for _ in range(ROUNDS)]
    bare = statistics.median(each[0] for each in rounds)
    ways = ["bare spans", *(f"{count} in flight" for count in counts)]
    for way, rates in zip(ways, zip(*rounds, strict=True), strict=True):
        median = statistics.median(rates)
        spread = f"{min(rates):.0f} to {max(rates):.0f}"
        report(f"MLflow on {label}, {way}", f"{median:.0f} spans/s ({spread}), {median / bare:.2f}x bare spans")


def main():
    with mlflow_serving(scratch()) as url:
        measure("SQLite", url, [1, 2])
    with postgres_serving() as store, mlflow_serving(scratch(), "--workers", 2, store=store) as url:
        measure("PostgreSQL with two workers", url, [1, 2, 4])
