"""How fast spans reach an MLflow server, and whether several requests at once would be faster."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import requests

from benchmarks import workload
from benchmarks.cpu import ROUNDS
from benchmarks.harness import report, result_of, scratch, start
from otel_rollout._delivery.destinations import Destination
from otel_rollout._delivery.progress import Progress
from otel_rollout._journal.layout import find_run
from otel_rollout._shipper.sender import Sender
from tests.slow.conftest import mlflow_serving, postgres_serving


def sender_of_a_step(url):
    result_of(start("probes", "record", "full", 1, OTEL_ROLLOUT_DIR=(folder := scratch())))
    while (host := find_run(folder, None).host()).raw_segments():
        time.sleep(0.1)
    return Sender(Progress(host, Destination("mlflow", {"MLFLOW_TRACKING_URI": url})), print, checks_all=False)


def rate(action):
    began = time.perf_counter()
    action()
    return workload.SPANS_PER_STEP / (time.perf_counter() - began)


def ready_made(url):
    """The requests that the sender would make for a step: first the spans', then the rewards'."""
    held, real_send = {"traces": [], "assessments": []}, requests.Session.send

    def hold_back(session, request, **options):
        if not request.path_url.endswith(("/v1/traces", "/assessments")):
            return real_send(session, request, **options)
        held[request.path_url.rpartition("/")[2]].append(request)
        response = requests.Response()
        response.status_code, response.request, response.url = 200, request, request.url
        return response

    with mock.patch.object(requests.Session, "send", hold_back):
        sender_of_a_step(url).drain()
    return held.values()


def rate_in_flight(url, count):
    def send(request):
        with requests.Session() as session:
            session.send(request).raise_for_status()

    groups = ready_made(url)
    with ThreadPoolExecutor(count) as pool:
        return rate(lambda: [list(pool.map(send, group)) for group in groups])


def measure(label, url, counts):
    rounds = [(rate(sender_of_a_step(url).drain), *(rate_in_flight(url, n) for n in counts)) for _ in range(ROUNDS)]
    ours, *others = map(statistics.median, zip(*rounds, strict=True))
    report(f"MLflow on {label}: our sender", f"{ours:.0f} spans/s")
    for count, other in zip(counts, others, strict=True):
        report(f"MLflow on {label}: the same requests ready-made, {count} at a time", f"{other:.0f} spans/s")


def main():
    with mlflow_serving(scratch()) as url:
        measure("SQLite", url, [1])
    with postgres_serving() as store, mlflow_serving(scratch(), "--workers", 2, store=store) as url:
        measure("PostgreSQL with two workers", url, [1, 2, 4])
