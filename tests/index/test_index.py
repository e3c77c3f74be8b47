"""The index can always be made again, and never gives an answer that its run would not."""

import os
import random
import shutil

import pytest

from otel_rollout import annotate, rollout_trace_attr, rollout_trace_op, set_reward, shutdown
from otel_rollout._base.launch import digest
from otel_rollout._index import merge, parts
from otel_rollout._index.raw_segments import Folder
from otel_rollout._index.rows import ROW_TYPES, VERSION, columns_of
from otel_rollout._journal.layout import find_run
from otel_rollout._journal.v2 import writer
from otel_rollout._record import lifecycle
from otel_rollout._record.session import Options
from otel_rollout.analysis import open_run
from otel_rollout.analysis._database import Database
from otel_rollout.analysis._queries.search import search

ask = rollout_trace_op(lambda messages: f"Answer to {messages[-1]['content'][-9:]}", name="ask", kind="llm")
EVERYTHING = "SELECT * EXCLUDE (ref) FROM rollouts ORDER BY trace_id"


def record(directory, body):
    lifecycle.switch_on(Options({"directory": directory, "run_id": "r", "exporters": "none"}, ships=False))
    body()
    shutdown()
    host = (run := find_run(directory, "r")).host()
    for segment in host.raw_segments():
        parts.compact(host, segment, Folder(host))
    return run


def steps():
    for step in range(6):
        for sample in range(4):
            with rollout_trace_attr(sample, step, 0):
                ask([{"role": "user", "content": f"Question {sample}"}])
                set_reward(0.73, {"right": sample})


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Several segments, and a file of the index for every two steps."""
    for name in ("SEGMENT_BYTES", "_SMALLEST_SEGMENT_BYTES"):
        monkeypatch.setattr(writer, name, 10_000)
    monkeypatch.setattr(merge, "ROLLOUTS_PER_FILE", 8)
    return record(tmp_path, steps)


def rows(run, query=EVERYTHING):
    with open_run(run.path) as opened:
        return opened.sql(query)


def test_a_late_value_rewrites_only_its_own_steps(run):
    ((ref,),) = map(dict.values, rows(run, "SELECT ref FROM rollouts WHERE step = 3 AND sample_index = 1"))
    with Database(run) as before:
        old = before.index.manifest.paths("rollouts")
    record(run.path.parent, lambda: annotate(ref, 5, parts={"late": 1}))
    with Database(run) as after:
        assert [one == other for one, other in zip(old, after.index.manifest.paths("rollouts"), strict=True)] == [
            True,
            False,
            True,
        ]
    assert rows(run, "SELECT parts, reply FROM rollouts WHERE reward = 5") == [
        {"parts": '{"right":1.0,"late":1.0}', "reply": "Answer to uestion 1"}
    ]


def test_damage_to_any_file_of_the_index_changes_no_answer(run, capsys):
    rng, expected, totals = random.Random(0), rows(run), rows(run, "steps")
    derived = [path for folder in (run.index, run.cache, run.host().index) for path in folder.rglob("*.*")]
    assert len(derived) > 9
    for path in filter(os.path.exists, derived):
        data = bytearray(path.read_bytes())
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        assert (rows(run), rows(run, "steps")) == (expected, totals)
    told = capsys.readouterr().err.splitlines()
    assert {".i1.parquet was damaged, and is made again with nothing lost" in line for line in told} == {True}


def test_a_read_only_copy_is_indexed_elsewhere(run, monkeypatch):
    expected = rows(run)
    for folder in (run.index, run.cache, run.host().index):
        shutil.rmtree(folder, ignore_errors=True)
        folder.touch()  # permissions would not stop root
    assert rows(run) == expected
    assert len(rows(run, "steps")) == 6


def test_a_large_run_is_indexed_in_several_processes(run, monkeypatch):
    expected, progress = rows(run), []
    shutil.rmtree(run.index), shutil.rmtree(run.host().index)
    monkeypatch.setattr(parts, "_SPANS_PER_WORKER", 20)
    monkeypatch.delattr(parts, "_make")
    with Database(run, lambda done, total: progress.append((done, total))) as opened:
        assert opened.user_query(EVERYTHING) == expected
    assert (48, 48) in progress


def test_a_flipped_bit_in_a_compacted_file_is_named_and_gives_no_wrong_value(run, capsys):
    query = "SELECT trace_id, name, step, start_ns, attributes FROM spans"
    rng, whole, file = random.Random(0), rows(run, query), run.host().segments()[0].path
    data = file.read_bytes()
    for _ in range(8):
        at = rng.randrange(len(data))
        file.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        with Database(run) as opened:
            assert all(row in whole for row in opened.user_query(query))
    assert f"{file} " in capsys.readouterr().err


@pytest.mark.parametrize("which", [0, -1])
def test_a_segment_that_a_copy_lacks_is_named(run, capsys, which):
    whole = rows(run)
    (lost := run.host().segments()[which]).path.unlink()
    assert 0 < len(rows(run)) < len(whole)
    assert f"the segment {lost.name} is missing" in capsys.readouterr().err


def test_a_search_counts_the_rollouts_whose_text_was_given_up(run):
    (host := run.host()).bare_mark(first := host.segments()[0]).touch()
    parts.drop_messages(host, first)
    with Database(run) as opened:
        found = search(opened, "Answer")
    assert (found["unread"], found["count"]) == (first.span_count // 2, 24 - first.span_count // 2)
    assert {row["share"] for row in found["steps"]} <= {1, None}


def test_a_prompt_shows_what_differs(tmp_path):
    examples = [{"role": "user", "content": "What is 1 + 1?"}, {"role": "assistant", "content": "2"}]
    instruction = "Think it through with care, and then give your answer in a box. " * 8

    def body():
        for number in (2, 3):
            with rollout_trace_attr(number, 1, 0):
                ask([*examples, {"role": "user", "content": f"What is {number} + 2?"}])
            with rollout_trace_attr(number + 2, 1, 0):
                ask([{"role": "user", "content": f"{instruction}\nWhat is {number} * 2?"}])

    found = rows(record(tmp_path, body), "SELECT prompt, reply FROM rollouts ORDER BY sample_index")
    assert [row["prompt"] for row in found] == [
        "What is 2 + 2?",
        "What is 3 + 2?",
        "…What is 2 * 2?",
        "…What is 3 * 2?",
    ]
    assert found[0]["reply"] == "Answer to is 2 + 2?"


def test_a_change_of_columns_comes_with_a_new_version():
    """Otherwise the parts that users have stored would be read as if they had the new columns."""
    assert (VERSION, digest(columns_of(*ROW_TYPES), 8)) == (1, "3665de04")
