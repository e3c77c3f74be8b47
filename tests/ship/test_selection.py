"""Sending less, sending later, and keeping the disk bounded."""

import collections
import sys

import pytest

from otel_rollout._ship import sender
from otel_rollout._ship.backend import Backend
from otel_rollout._ship.destinations import Destination
from otel_rollout._ship.progress import Progress
from otel_rollout._ship.sender_thread import LagDetector
from tests.support.workspace import eventually, notices

GROUPS = """
    @rollout_trace_op(kind="tool")
    def tool(fail):
        if fail: raise ValueError
    refs = []
    for sample in range(40):
        for n in range(3):
            with training_step(1), rollout_trace_attr(sample, rollout_n=n) as rollout:
                tool(False)
                if sample == 0: flush()  # the failure comes after earlier spans were passed over
                try: tool(n == 2 and sample < 10)
                except ValueError: pass
                set_reward(-sample)
            refs.append(rollout.ref)
    for ref in refs: annotate(ref, advantage=1)
    assert flush()
"""


def rollouts_in(receiver):
    spans = collections.Counter(
        (span.attributes["sample_index"], span.attributes["rollout_n"])
        for span in receiver.spans
        if span.kind != "step"
    )
    assert set(spans.values()) == {4}, "each is whole, annotation included, and sent once"
    return set(spans)


def test_the_ratio_picks_whole_groups_and_every_failed_rollout(work, receiver):
    work.python(GROUPS, OTEL_ROLLOUT_EXPORT_RATIO="0.25")
    sent = rollouts_in(receiver)
    picked = {sample for sample, n in sent if n == 0}
    assert 4 <= len(picked) <= 16
    assert 0 not in picked
    assert sent == {(sample, n) for sample in picked for n in range(3)} | {(sample, 2) for sample in range(10)}
    assert work.sql("SELECT count(*) FROM rollouts") == [(120,)]

    work.settle()
    for _ in range(2):
        work.cli("export", "--where", "reward < -29 AND step > 0")
        assert rollouts_in(receiver) == sent | {(sample, n) for sample in range(30, 40) for n in range(3)}


def test_an_interrupted_rollout_is_sent_whole_at_ratio_zero(work, receiver):
    source = "for i in range(2):\n  with rollout_trace_attr(i):\n    rollout_trace_op(abs)(i), flush()\n    if i: os._exit(0)"
    work.python(source, OTEL_ROLLOUT_EXPORT_RATIO="0")
    work.settle()
    assert sorted((span.attributes["sample_index"], span.outcome) for span in receiver.spans) == [
        (1, "interrupted"),
        (1, "ok"),
    ]


def test_a_local_run_goes_to_a_new_backend_once_however_it_is_asked(work, receiver):
    work.python(GROUPS, OTEL_TRACES_EXPORTER="none")
    assert "has no backend yet" in work.cli("export", status=1, OTEL_TRACES_EXPORTER="none").stderr
    assert "Binder Error" in work.cli("export", "--to", "otlp", "--where", "rewrd < 0", status=1).stderr
    work.cli("export", "--to", "otlp", "--where", "sample_index = 3")
    assert rollouts_in(receiver) == {(3, 0), (3, 1), (3, 2)}
    together = [work.start(sys.executable, "-m", "otel_rollout", "export", "--to", " OTLP,") for _ in range(2)]
    for process in together:
        work.finish(process)
    assert len(rollouts_in(receiver)) == 120
    assert work.json("export", "--to", "otlp")[0]["sent"] == 0


def test_only_a_steady_lag_gets_a_suggested_ratio():
    def verdict(samples):
        pace = LagDetector()
        return [pace.share_that_keeps_up(*sample) for sample in samples][-1]

    assert verdict([(1000 * i, 500 * i) for i in range(1, 8)]) == 0.45
    assert verdict([(1000 * i, 500 * i) for i in range(1, 4)]) is None
    assert verdict([(1000 * i, 1000 * i - 300) for i in range(1, 8)]) is None
    assert verdict([(1000 * i, 0) for i in range(1, 8)]) is None


FILLS = """
    import otel_rollout._journal.v2.writer as writer
    writer.SEGMENT_BYTES = 500_000
    for step in range(10):
        with rollout_trace_attr(0, step, 0):
            rollout_trace_op(len)(os.urandom(300_000).hex())
            set_reward(step)
    flush()
    print()
    input()
    with rollout_trace_attr(0, 10, 0): rollout_trace_op(len)("last")
"""


def test_past_the_disk_limit_the_oldest_payloads_go_and_the_rest_stays(work):
    process = work.spawn(FILLS, OTEL_ROLLOUT_DIR=work.traces, OTEL_ROLLOUT_MAX_DISK="2MB")
    eventually(lambda: len(work.host.compacted_segments()) == 9 and work.host.run.size_bytes() < 2_000_000)
    process.stdin.write("\n")
    (warning,) = notices(work.finish(process).stderr)
    assert "over OTEL_ROLLOUT_MAX_DISK" in warning
    work.settle()
    given_up = [
        gone
        for (gone,) in work.sql(
            "SELECT input LIKE '%given up%' FROM spans WHERE kind = 'op' AND step < 10 ORDER BY step"
        )
    ]
    assert given_up == sorted(given_up, reverse=True)
    assert 3 < sum(given_up) < 10
    assert work.sql("SELECT sum(reward), count(duration_s) FROM rollouts") == [(45, 11)]


def test_on_a_nearly_full_disk_new_payloads_are_not_written(work):
    source = """
        op = rollout_trace_op(len, name="op")
        while not os.path.exists("stop"): op("x"), time.sleep(0.05)
    """
    process = work.start(
        sys.executable, work.script(source), OTEL_ROLLOUT_DIR=work.traces, OTEL_ROLLOUT_MIN_FREE_DISK="1000TB"
    )
    eventually(lambda: list(work.traces.glob("*/run.json")) and work.sql("FROM spans WHERE input IS NULL LIMIT 1"))
    (work.path / "stop").touch()
    (warning,) = notices(work.finish(process).stderr)
    assert "GB free" in warning


@pytest.mark.parametrize("compacted", [False, True])
def test_failed_rollouts_and_the_newest_step_do_not_wait_behind_a_backlog(work, receiver, monkeypatch, compacted):
    source = """
        for step in range(1, 6):
            for sample in range(300):
                with contextlib.suppress(KeyError), rollout_trace_attr(sample, step):
                    rollout_trace_op({}.__getitem__ if (step, sample) == (3, 7) else abs)(1)
    """
    prelude = "\n        import contextlib" + ("" if compacted else "; os.posix_spawn = None")
    work.record(prelude + source, OTEL_TRACES_EXPORTER="none")
    if compacted:
        work.settle()
    monkeypatch.setattr(sender, "IN_ORDER_S", -1)
    progress = Progress(work.host, Destination("otlp", {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}))
    backlogs = []
    receiver.answer = lambda spans: backlogs.append(progress.totals({work.host.segments()[0].name: 3000})["backlog"])
    assert sender.Sender(progress, print).drain()
    order = [(span.attributes["step"], span.attributes["sample_index"]) for span in receiver.of_kind("rollout")]
    assert order[:302] == [(3, 7), *((5, sample) for sample in range(300)), (1, 0)]
    assert len(receiver.spans) == len({span.span_id for span in receiver.spans}) == 3000
    assert backlogs[:4] == [3000, 2998, 2498, 2398]


@pytest.mark.parametrize("compacted", [False, True])
def test_a_backlog_goes_trace_by_trace_to_a_backend_that_prefers_it(work, receiver, monkeypatch, compacted):
    source = """
        async def one(sample):
            with rollout_trace_attr(sample):
                for _ in range(9): await rollout_trace_op(asyncio.sleep)(0)
        async def all_at_once(): await asyncio.gather(*map(one, range(100)))
        asyncio.run(all_at_once())
    """
    work.record(("" if compacted else "\n        os.posix_spawn = None") + source, OTEL_TRACES_EXPORTER="none")
    if compacted:
        work.settle()
    monkeypatch.setattr(Backend, "prefers_whole_traces", True)
    progress = Progress(work.host, Destination("otlp", {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}))
    requests, counted = [], []
    receiver.answer = lambda spans: requests.append(collections.Counter(span.trace_id for span in spans))
    assert sender.Sender(progress, print, counted.append).drain()
    assert [size for request in requests for size in request.values()] == [10] * 100
    assert (len({span.span_id for span in receiver.spans}), sum(counted)) == (1000, 1000)
