"""Attempts, fields, ids, and what counts as the policy's."""

import decimal
import pathlib
import shutil
import signal
import uuid

import numpy as np
import pytest

from otel_rollout import continue_rollout, rollout_trace_attr, rollout_trace_op, set_reward
from otel_rollout.trackers import initialize_trackers
from tests.support.workspace import ROOT

CHAT = """
def ask(text, tokens=10):
    reply = {"text": "x", "usage": {"prompt_tokens": tokens, "completion_tokens": 1}}
    return rollout_trace_op(lambda messages: reply, kind="llm")([{"role": "user", "content": text}])
"""
STEPS = """
for step in {steps}:
    with training_step(step), phase("gen"):
        for n in range(2):
            with rollout_trace_attr(5, rollout_n=n): set_reward({reward}, {{"part": {reward}}})
"""


def verdicts(work):
    return "\n".join(each["text"] for each in work.json("findings"))


def test_a_step_done_again_supersedes_its_earlier_attempt(work):
    work.env["OTEL_ROLLOUT_RUN_ID"] = "r"
    work.record(STEPS.format(steps=(1, 2), reward=0))
    ((ref,),) = work.sql("SELECT ref FROM rollouts WHERE step = 1 AND rollout_n = 0")
    work.record(f"annotate({ref!r}, advantage=3)")
    work.record(STEPS.format(steps=(2, 3), reward=1))
    assert work.sql("SELECT DISTINCT step, attempt, superseded FROM rollouts ORDER BY ALL") == [
        (1, 1, False),
        (2, 1, True),
        (2, 2, False),
        (3, 2, False),
    ]
    assert work.sql("SELECT step, rollouts, reward_mean FROM steps") == [(1, 2, 0), (2, 2, 1), (3, 2, 1)]
    assert work.sql("SELECT size FROM groups") == [(2,)] * 4
    assert work.sql("SELECT max(advantage) FROM rollouts") == [(3,)]
    latest = "SELECT duration_s FROM spans WHERE step = 2 AND attempt = 2 AND kind = '{}'"
    found = work.json("summary", "--step", 2)
    (step,) = found["steps"]
    assert [(step["duration_s"],)] == work.sql(latest.format("step"))
    assert [(found["phases"]["gen"],)] == work.sql(latest.format("phase"))
    assert step["reward_parts"] == {"part": 1}
    assert "step 2 was done again" in verdicts(work)
    assert "waited" not in verdicts(work)
    assert work.json("show", "--step", 2, "--worst")["reward"] == 1
    assert work.json("show", "--step", 2, "--sample", 5, "--rollout", 0)["reward"] == 1
    assert [row["reward"] for row in work.json("group", "--step", 2, "--sample", 5)] == [1, 1]
    assert [row["rewards"] for row in work.json("group", "--sample", 5)] == [[0, 0], [1, 1], [1, 1]]


def test_launches_that_run_side_by_side_are_one_attempt_and_their_times_do_not_add_up(work):
    source = "with training_step(1), phase('gen'), rollout_trace_attr(os.getpid()): print(); input()"
    ranks = [work.spawn(source, OTEL_ROLLOUT_DIR=work.traces, OTEL_ROLLOUT_RUN_ID="r") for _ in range(2)]
    for rank in ranks:
        rank.stdin.write("\n")
        work.finish(rank)
    longest = "SELECT max(duration_s) FROM spans WHERE kind = '{}'"
    assert work.sql("SELECT attempt, superseded FROM rollouts") == [(1, False)] * 2
    assert work.sql("SELECT duration_s FROM steps") == work.sql(longest.format("step"))
    assert [(work.json("summary")["phases"]["gen"],)] == work.sql(longest.format("phase"))


def test_a_killed_launch_is_not_listed_as_ended(work):
    work.env["OTEL_ROLLOUT_RUN_ID"] = "r"
    work.record("with phase('p'): pass\nos.kill(os.getpid(), signal.SIGKILL)", status=-signal.SIGKILL)
    work.settle()
    assert work.json("runs")[0]["state"] == "killed"
    work.record("with phase('p'): pass")
    assert work.json("runs")[0]["state"] == "ended"


def test_fields_split_the_summary_and_validation_sets_stay_apart(work):
    work.record(
        CHAT
        + """
for number, (source, reward) in enumerate([("maths", 1), ("code", 0)]):
    for n in range(2):
        with rollout_trace_attr(number, 1, n, attributes={"Data.source": source, "level": 3}, policy_version=-1):
            ask(source * 100), set_reward(reward)
        with rollout_trace_attr(0, 1, n, name=source, validate=True): set_reward(reward)
"""
    )
    found = work.json("summary", "--by", " data.SOURCE")
    assert [(row["fields"], row["reward_mean"], row["groups"]) for row in found["steps"]] == [
        ({"Data.source": "code"}, 0, 1),
        ({"Data.source": "maths"}, 1, 1),
    ]
    assert [(row["name"], row["reward_mean"]) for row in found["validation"]] == [("code", 0), ("maths", 1)]
    assert "maths" in work.cli("summary", "--by", "Data.source").stdout
    assert "its fields are Data.source, level" in work.cli("summary", "--by", "nope", status=1).stderr
    assert work.sql("SELECT DISTINCT fields, staleness, prompt FROM rollouts WHERE sample_index = 1") == [
        ('{"Data.source":"code","level":3}', 1, ("code" * 50)[:199] + "…")
    ]
    assert work.sql("SELECT size FROM groups") == [(2,)] * 4
    assert "group_id" not in verdicts(work)


@pytest.mark.parametrize("calls", [[("a", 0), ("a", 0)], [("a", 0), ("b", 1)]])
def test_a_group_that_may_be_two_is_told(work, calls):
    work.record(CHAT + f"for text, n in {calls}:\n  with rollout_trace_attr(0, 1, n): ask(text)")
    assert "its own sample_index or group_id" in verdicts(work)


def test_a_retried_rollout_counts_once(work):
    work.record("""
        for divisor in (0, 1):
            try:
                with rollout_trace_attr(0, 1, 0): set_reward(1 / divisor)
            except ZeroDivisionError: pass
    """)
    assert work.sql("SELECT superseded FROM rollouts ORDER BY start_ns") == [(True,), (False,)]
    assert work.sql("SELECT size FROM groups") == work.sql("SELECT rollouts FROM steps") == [(1,)]
    assert "1 failed rollout was retried" in verdicts(work)
    assert [row["outcome"] for row in work.json("group", "--step", 1, "--sample", 0)] == ["ok"]


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (uuid.UUID(int=7), "00000000-0000-0000-0000-000000000007"),
        (decimal.Decimal("1.50"), "1.50"),
        (pathlib.Path("a/b.json"), "a/b.json"),
        (np.str_("x"), "x"),
        (np.int64(3), 3),
        (b"abc", "abc"),
        ("sk-1234567890abcdef1234", "sk-1234567890abcdef1234"),
        (2**70, str(2**70)),
    ],
    ids=repr,
)
def test_an_id_keeps_its_spelling(captured, given, stored):
    with rollout_trace_attr(given, group_id=given):
        pass
    attributes = captured.spans[0].attributes
    assert (attributes["sample_index"], attributes["rollout.group_id"]) == (stored, str(stored))


@pytest.mark.parametrize(
    "samples", [{"007": "'007'", "7": "7"}, {"(3, 'a')": "(3, 'a')", "1.5": "1.5", "True": "True"}]
)
def test_show_finds_an_id_as_it_was_spelled(work, samples):
    work.record(
        "\n".join(f"with rollout_trace_attr({code}): set_reward({i})" for i, code in enumerate(samples.values()))
    )
    assert [work.json("show", "--sample", typed)["reward"] for typed in samples] == list(range(len(samples)))


def test_the_counts_are_the_policys_and_each_request_counts_once(work):
    work.record(
        CHAT
        + """
judge = rollout_trace_op(lambda: rollout_trace_op(ask)("grade", 1000), kind="reward")
retries = rollout_trace_op(lambda: [rollout_trace_op(ask)("q", 10), ask("q", 20)][0], kind="llm")
counted_outside = {"usage": {"prompt_tokens": 100, "completion_tokens": 5}}
wrapper = rollout_trace_op(lambda: rollout_trace_op(lambda: "x", kind="llm")() and counted_outside, kind="llm")
with rollout_trace_attr(0): retries(), wrapper(), judge()
"""
    )
    assert work.sql("SELECT turns, input_tokens, output_tokens FROM rollouts") == [(3, 130, 7)]


def test_a_rollout_goes_on_in_another_process(work):
    ref = work.record(CHAT + "with rollout_trace_attr(4, 2, 1) as r: ask('é')\nprint(r.ref)").stdout.strip()
    assert work.sql("SELECT ref FROM rollouts") == [(ref,)]
    source = f"os.chdir('/')\nwith continue_rollout({ref!r}):\n  ask('more')\n  set_reward(rollout_trace_op(lambda: ask('grade') and 1, kind='reward')())"
    work.python(CHAT + source, OTEL_TRACES_EXPORTER="none")
    assert work.sql("SELECT reward, turns, attempt FROM rollouts") == [(1, 2, 1)]
    assert work.sql("SELECT DISTINCT step, sample_index, rollout_n FROM spans") == [(2, 4, 1)]
    assert work.sql("SELECT source, text FROM messages WHERE role = 'user'") == [
        ("policy", "é"),
        ("policy", "more"),
        ("judge", "grade"),
    ]


def test_continuing_an_untraced_rollout_records_nothing(captured):
    with continue_rollout(""):
        rollout_trace_op(abs)(1)
        set_reward(1)
    assert captured.spans == []
    with pytest.raises(ValueError, match="not a rollout's ref"):
        continue_rollout("junk")


def test_a_trackers_config_is_recorded(captured):
    initialize_trackers("otel", "e", {"lr": 0.1, "api_key": "k1"})
    assert captured.one("config").input == {"lr": 0.1, "api_key": "[masked]"}


def test_a_run_of_the_first_release_gets_the_new_views(work, tmp_path):
    stored = ("--dir", shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "copy"))
    rows = work.json("sql", "SELECT attempt, superseded, fields, ref LIKE 'r1.%' AS ref FROM rollouts", *stored)
    assert rows == [{"attempt": 1, "superseded": False, "fields": "{}", "ref": True}] * 4
    assert {"role": "assistant", "text": "w3"} in work.json("sql", "SELECT role, text FROM messages", *stored)


def test_traceparent_becomes_a_link_of_the_first_spans(work, receiver):
    work.python(STEPS.format(steps=(1, 2), reward=0), TRACEPARENT=f"00-{'a' * 32}-{'b' * 16}-01")
    linked = [span for span in receiver.spans if any(link.trace_id.hex() == "a" * 32 for link in span.proto.links)]
    assert sorted((span.kind, span.attributes["step"], span.parent_id) for span in linked) == [
        ("rollout", 1, None),
        ("step", 1, None),
    ]


def test_a_loop_that_runs_groups_in_turn_waits_for_a_slow_rollout_in_its_middle(work):
    work.record("""
        from otel_rollout.integrations import record_rollout
        def ran(step, sample, n, began, ended):
            at = lambda seconds: 10**18 + (100 * step + seconds) * 10**9
            record_rollout(sample_index=sample, step=step, rollout_n=n, start_ns=at(began)).end(end_ns=at(ended))
        for n, times in enumerate([(0, 1), (0, 1), (1, 2), (1, 9), (9, 10), (9, 10)]):
            ran(1, *divmod(n, 2), *times)
        for n, times in enumerate([(0, 8), *((at, at + 1) for at in range(10))]):  # others ran beside the slow one
            ran(2, n, 0, *times)
    """)
    (waited,) = [line for line in verdicts(work).splitlines() if "waited" in line]
    assert waited.startswith("step 1 waited 7.0 s for sample 1, rollout 1")


def test_two_data_sets_with_the_same_indices_have_groups_of_their_own(work):
    work.env["OTEL_ROLLOUT_RUN_ID"] = "r"
    work.record(
        CHAT
        + """
for n in range(2):
    for reward in (0, 1):
        with rollout_trace_attr(0, 1, n): ask(f"question {reward}"), set_reward(reward)
        with rollout_trace_attr(1, 1, n, attributes={"data_source": reward}): set_reward(reward)
    with rollout_trace_attr(2, 1, n): ask(f"one task in wording {n}"), set_reward(n)
"""
    )
    groups = "SELECT sample_index, size, reward_mean FROM groups WHERE step = 1 ORDER BY ALL"
    assert work.sql(groups) == [(0, 2, 0), (0, 2, 1), (1, 2, 0), (1, 2, 1), (2, 2, 0.5)]
    assert "same rollout_n" not in verdicts(work)
    for command in (["group"], ["group", "--step", 1], ["show", "--step", 1, "--rollout", 0]):
        result = work.cli(*command, "--sample", 0, status=int(command[0] == "show"))
        assert all(f"question {each}" in result.stdout + result.stderr for each in (0, 1))
    before = work.sql("SELECT group_id FROM groups ORDER BY ALL")
    work.record("with rollout_trace_attr(0, 2, 0): pass")  # so the step's file is written again
    assert work.sql("SELECT group_id FROM groups WHERE step = 1 ORDER BY ALL") == before
