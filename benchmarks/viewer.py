"""How fast the viewer answers on a run of a million rollouts, and in how much memory."""

import contextlib
import os
import random
import threading
import time
import zlib
from pathlib import Path

from benchmarks.harness import report, resident_mb, scratch
from otel_rollout import configure, shutdown
from otel_rollout._journal import sql
from otel_rollout._journal.layout import find_run
from otel_rollout._viewer.snapshot import WANTED_S
from otel_rollout.analysis._database import Database
from tests.slow.browsers import NAMES, browsing
from tests.support import simulated_text
from tests.support.viewer import viewing
from tests.support.viewer_run import Episode, record
from tests.support.workspace import eventually

ROLLOUTS = int(os.environ.get("BENCH_ROLLOUTS", 1_000_000))
_STEPS, _PER_STEP = 2, 1024
_RARE = "the answer key"


def _record(folder):
    """Two steps of rollouts with two turns, a tool call and about 2 kB of text. One in a thousand has a rare phrase."""
    rng, sentences = random.Random(0), simulated_text.sentences_of("prose")
    configure(directory=folder, run_id="large", exporters="none")
    for at in range(_STEPS * _PER_STEP):
        sample, fields = at // 8, {"data_source": f"set {at // 8 % 4}"}
        episode = Episode(1 + at // _PER_STEP, sample, at % 8, f"Question {sample}: {sentences[sample]}", fields=fields)
        episode.call("weather", "Paris", rng.random(), reasoning="".join(rng.sample(sentences, 4)))
        episode.say("".join(rng.sample(sentences, 14)) + _RARE * (at % 1024 == 7))
        episode.end(rng.random(), {"right": float(rng.random() < 0.5)})
    shutdown()
    host = find_run(folder, None).host()
    eventually(lambda: not host.raw_segments() and not host.fresh_heartbeat(), 300)
    return host.segments()


def _new_ids(copy, *names):
    return [f"left(md5({name} || {copy}), length({name})) AS {name}" for name in names]


def large_run(folder):
    """Copies of those two steps, with ids and steps of their own."""
    (segment,) = _record(folder)
    with sql.connect() as connection:
        connection.execute(f"CREATE TABLE model AS FROM read_parquet({sql.file_list([segment.path])})")
        for copy in range(1, -(-ROLLOUTS // (_STEPS * _PER_STEP))):
            name, step = f"{segment.writer}-{copy + 100:06d}", f"step + {_STEPS * copy}"
            changes = _new_ids(copy, "trace_id", "span_id", "parent_id")
            changes += [f"{time} + {copy} * 200_000_000_000 AS {time}" for time in ("start_ns", "end_ns")]
            changes += [f"{step} AS step", f"group_id || '/{copy}' AS group_id", f"'{name}' AS segment"]
            changes += [f"""replace(attributes, '"step":' || step, '"step":' || ({step})) AS attributes"""]
            target = sql.literal(segment.path.with_name(segment.path.name.replace(segment.name, name)))
            connection.execute(f"""
                COPY (SELECT * REPLACE ({", ".join(changes)}) FROM model) TO {target}
                (COMPRESSION zstd, COMPRESSION_LEVEL 1, ROW_GROUP_SIZE 8192)""")
    return folder


class Meter(threading.Thread):
    """Time and memory of the server and its tasks' processes together. CPU time depends less on a busy machine."""

    def __init__(self, viewer):
        super().__init__(daemon=True)
        self._viewer, self._pid, self._peak_mb = viewer, viewer.process.pid, 0
        self.start()

    def _pids(self):
        children = Path(f"/proc/{self._pid}/task").glob("*/children")
        return [self._pid, *(pid for each in children for pid in each.read_text().split())]

    def run(self):
        while Path(f"/proc/{self._pid}").exists():
            with contextlib.suppress(OSError, KeyError):
                self._peak_mb = max(self._peak_mb, sum(map(resident_mb, self._pids())))
            time.sleep(0.05)

    def take_peak(self):
        peak, self._peak_mb = self._peak_mb, 0
        return f"{peak:,.0f} MB"

    def _cpu_s(self):
        while True:
            with contextlib.suppress(OSError):  # a task has just ended
                fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in self._pids()]
                return sum(int(ticks) for each in fields for ticks in each[11:15]) / os.sysconf("SC_CLK_TCK")

    def time(self, figure, *actions):
        times = []
        for action in actions:
            began, cpu_s = time.perf_counter(), self._cpu_s()
            action()
            times.append((time.perf_counter() - began, self._cpu_s() - cpu_s))
        slowest, dearest = map(max, zip(*times, strict=True))
        report(f"viewer: {figure}", f"{slowest:.2f} s, {dearest:.2f} s of CPU, {self.take_peak()}")


def fill_message_cache(folder):
    """As a whole search leaves it, but from copies, since the segments are copies too."""
    with Database(run_dir := find_run(folder, None)) as run, sql.connect() as connection:
        model, *copies = run.transcripts.parts()
        (file,) = run.transcripts.message_files([model])
        connection.execute(f"CREATE TABLE model AS FROM read_parquet({sql.file_list([file])})")
        for part in copies:
            changes = ", ".join(_new_ids(int(part.segment[-6:]) - 100, "trace_id", "span_id"))
            connection.execute(f"""
                COPY (SELECT * REPLACE ({changes}) FROM model) TO {sql.literal(made := folder / "part")}
                (FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1)""")
            made.rename(run_dir.cache / "messages" / f"{part.name}.{zlib.crc32(made.read_bytes()):08x}.parquet")


def measure(folder):
    """Of several requests, the slowest is reported."""
    with viewing(folder) as viewer:
        viewer.timeout_s, meter = 3600, Meter(viewer)

        def asking(path, **query):
            return lambda: viewer.ask(f"runs/large/{path}", **query)

        def first_hits(text):
            return lambda: eventually(
                lambda: viewer.request("/api/runs/large/rollouts", text=text).json()["rows"], 3600
            )

        meter.time("the first overview", overview := asking("overview"))
        meter.time("the findings after that", lambda: eventually(lambda: not overview()["findings_note"], 3600, 2))
        if not (find_run(folder, None).cache / "messages").exists():
            meter.time("the first hits of the run's first search", first_hits(_RARE))
            time.sleep(WANTED_S + 2)  # by when the server has given that search up
            fill_message_cache(folder)
        meter.time("the overview", *[overview] * 5)
        meter.time("the overview split by a field", asking("split", by="data_source"))
        lists = [{}, {"page": 5000}, {"sort": "reward"}, {"sort": "-duration"}, {"reward_max": 0.1, "tool": "weather"}]
        lists += [{"field": "data_source=set 1", "sort": "-reward"}, {"step": "100-200"}, {"flag": "repetition"}]
        meter.time("a page of the list", *(asking("rollouts", **query) for query in lists))
        ids = [row["trace_id"] for row in viewer.rows("large", sort="reward")[:20]]
        meter.time("a rollout", *(asking(f"rollouts/{each}") for each in ids))
        meter.time("a step of 1,024", *(asking(f"steps/{step}") for step in (1, 2, 3)))
        meter.time("a filter in SQL", asking("rollouts", where="reward < 0.2 AND turns = 2"))
        for what, text in (("a phrase in 1 of 1,024", _RARE.upper()), ("a word in all", "degrees")):
            meter.time(f"the first hits of {what}", first_hits(text))
            meter.time("the rest of that search", asking("rollouts", text=text))
        assert asking("rollouts", text=_RARE.upper())()["total"] * 1024 == overview()["rollouts"]


_SCROLL = """
    const done = arguments[0], gaps = [];
    let last;
    const frame = (now) => {
        if (last) gaps.push(now - last);
        last = now;
        scrollBy(0, 200);
        gaps.length < 300 ? requestAnimationFrame(frame) : done(gaps);
    };
    requestAnimationFrame(frame);"""


def scrolling():
    """300 frames, each 200 pixels further down. A screen of 60 Hz allows 17 ms for one."""
    record(folder := scratch(), is_large=True)
    with viewing(folder) as viewer:
        ids = {row["sample"]: row["trace_id"] for row in viewer.rows("weather", step=3)}
        for name in NAMES:
            with browsing(name, folder) as browser:
                browser.driver.get(f"{viewer.url}#/runs")
                for sample, what, end in (("turns", "300 turns", "Turn 299."), ("megabyte", "1 MB", "THE END")):
                    browser.go(f"/runs/weather/rollouts/{ids[sample]}")
                    browser.sees(end)
                    gaps = sorted(browser.driver.execute_async_script(_SCROLL))
                    frames = f"median {gaps[150]:.0f} ms, 99th percentile {gaps[297]:.0f} ms"
                    report(f"viewer: a frame while scrolling {what} in {name}", frames)


def main():
    measure(large_run(scratch()))
