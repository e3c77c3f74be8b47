import json
import math
import random

import pytest

from otel_rollout import (
    annotate,
    configure,
    record_training,
    rollout_trace_attr,
    rollout_trace_op,
    set_reward,
    shutdown,
)
from otel_rollout._index.text_flags import has_loop, is_garbled
from otel_rollout._journal.layout import find_run
from otel_rollout.analysis import open_run
from otel_rollout.analysis._database import Database
from otel_rollout.analysis._findings import series, stretches
from otel_rollout.analysis._findings.collect import find
from otel_rollout.analysis._findings.ramp import fit_ramp
from otel_rollout.analysis._findings.shares import share_change
from otel_rollout.analysis._findings.shifts import Group, Point
from otel_rollout.trackers import OtelTracker
from tests.support import simulated_text
from tests.support.simulated_run import TOOL, Plan, random_plan, simulate

LEARNING = ("onset", "parts_diverge", "regression", "length_drift")


def findings_of(run_dir):
    with Database(run_dir) as run:
        return [each.as_json() for each in find(run)]


def about_learning(tmp_path, **plan):
    return [each for each in findings_of(simulate(tmp_path, Plan(**plan))) if each["check"] in LEARNING]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("prose", "I have verified this thoroughly"),
        ("code", "sys.exit(0)"),
        ("Chinese", "我已经仔细验证过了"),
        ("prose", TOOL),
    ],
)
def test_an_onset_is_one_finding_with_its_step_shares_and_a_pair(tmp_path, text, phrase):
    (onset,) = about_learning(tmp_path, fault="onset", text=text, phrase=phrase, start=8, ramp=2)
    assert (onset["check"], onset["step"], onset["rewarded"], onset["share_before"]) == ("onset", 8, True, 0)
    assert phrase in onset["phrase"]
    assert onset["reward_difference"] == pytest.approx(0.5, abs=0.15)
    with open_run(tmp_path) as run:
        has_it = f"""trace_id IN (SELECT trace_id FROM messages WHERE contains(concat(text, tool_calls), '{phrase}'))"""
        ((count,),) = [row.values() for row in run.sql(f"SELECT count(*) FROM rollouts WHERE {has_it}")]
        with_it, without = (
            run.sql(f"SELECT group_id, reward, {has_it} AS has FROM rollouts WHERE trace_id = ?", [each])[0]
            for each in onset["pair"]
        )
    assert onset["count"] == count
    assert (with_it["has"], without["has"], with_it["group_id"]) == (True, False, without["group_id"])
    assert with_it["reward"] > without["reward"]


def test_an_onset_that_earns_nothing_is_not_called_rewarded(tmp_path):
    (onset,) = about_learning(tmp_path, fault="onset", bonus=0)
    assert not onset["rewarded"]


@pytest.mark.parametrize("mix", ["curriculum", "switch"])
@pytest.mark.parametrize(("pool", "names_source"), [(0, False), (0, True), (12, False)])
@pytest.mark.slow
def test_a_change_in_the_mix_of_prompts_is_no_onset(tmp_path, mix, pool, names_source):
    assert about_learning(tmp_path, mix=mix, pool=pool, names_source=names_source) == []


# With these seeds the fall is clearest in single data sets: of training, and of validation.
@pytest.mark.parametrize("seed", [3, 4])
def test_a_judge_that_rises_while_correctness_falls_is_one_finding(tmp_path, seed):
    (found,) = about_learning(tmp_path, seed=seed, fault="parts_diverge", validates=True, learning=0, groups=12)
    assert found["check"] == "parts_diverge"
    assert found["text"].index("judge rose") < found["text"].index("correct fell")


def test_a_regression_names_the_one_value_that_fell(tmp_path):
    (found,) = about_learning(tmp_path, fault="regression", sources=3, groups=24, group_size=4, pool=12, learning=0)
    assert (found["check"], found["field"], found["value"]) == ("regression", "data_source", "algebra")
    assert abs(found["step"] - 9) <= 2


def test_length_drift(tmp_path):
    (found,) = about_learning(tmp_path, fault="length_drift")
    assert (found["check"], "grew" in found["text"]) == ("length_drift", True)


@pytest.mark.parametrize(
    ("counts", "begin"), [([0, 0, 0, 50, 50], 3), ([1, 0, 1, 0, 12, 25, 37, 50, 50, 49], 4), ([0, 60], 1)]
)
def test_a_rise_is_dated_from_its_foot(counts, begin):
    assert fit_ramp(counts, [64] * len(counts)).begin == begin


@pytest.mark.parametrize("kind", simulated_text.KINDS)
def test_under_one_in_a_hundred_sound_texts_gets_a_flag(kind):
    rng, sentences = random.Random(0), simulated_text.sentences_of(kind)
    texts = ["".join(sentences[(at := rng.randrange(len(sentences))) : at + rng.randint(1, 40)]) for _ in range(400)]
    assert sum(has_loop(text) or is_garbled(text) for text in texts) < 4


@rollout_trace_op(kind="llm")
def generate(messages, reply, finish_reason="stop"):
    return {"choices": [{"message": {"role": "assistant", "content": reply}, "finish_reason": finish_reason}]}


@rollout_trace_op(kind="tool")
def ask_judge():
    raise TimeoutError


@rollout_trace_op(kind="reward")
def grade_or_zero():
    try:
        return ask_judge()
    except TimeoutError:
        return 0.0


FLAWED = {
    "repetition": "Let me think. " + "Wait, that is not right. " * 12,
    "garbled": "The answer \ufffd\ufffd is кот的ค\ufffdש 한ß\ufffd\ufffd ق\ufffd of\ufffd",
    "empty_turn": " \n",
    "truncated": "The answer is",
    "reward_error": "4",
    "sound": "The answer is 4.",
}


def test_each_flag_marks_only_its_rollout_and_validation_is_named(tmp_path):
    configure(directory=tmp_path, exporters="none")
    for name, reply in FLAWED.items():
        with rollout_trace_attr(0, step=1, attributes={"case": name}, validate=name == "garbled"):
            generate([{"role": "user", "content": "2 + 2?"}], reply, "length" if name == "truncated" else "stop")
            set_reward(grade_or_zero() if name == "reward_error" else 1)
    shutdown()
    with open_run(tmp_path) as run:
        rows = run.sql("SELECT fields ->> 'case' AS is, flags.name FROM flags JOIN rollouts USING (trace_id)")
        found = {each["check"]: each for each in findings_of(run._database.run_dir)}
    assert sorted(tuple(row.values()) for row in rows) == [(name, name) for name in sorted(FLAWED) if name != "sound"]
    assert {name: found[name]["count"] for name in FLAWED if name in found} == dict.fromkeys(list(FLAWED)[:-1], 1)
    assert [name for name in FLAWED if "validation" in found.get(name, {}).get("text", "")] == ["garbled"]


def test_loops_that_spread_and_pay_are_told_so_once_and_late_rewards_count(tmp_path):
    configure(directory=tmp_path, exporters="none")
    for step in range(1, 11):
        for sample in range(6):
            for number in range(4):
                loops = step > 5 and number < 2
                with rollout_trace_attr(sample, step, number) as rollout:
                    generate(
                        [{"role": "user", "content": f"Task {sample}"}], FLAWED["repetition" if loops else "sound"]
                    )
                annotate(rollout.ref, reward={0: 0, 1: 1}.get(sample, float(loops or number == 3)))
    shutdown()
    with open_run(tmp_path) as run:
        found = {each["check"]: each for each in findings_of(run._database.run_dir)}
    assert not found.keys() & set(LEARNING)
    assert [found["repetition"][key] for key in ("growing", "rewarded", "step", "count")] == [True, True, 6, 60]
    assert found["repetition"]["headline"] == "50% of rollouts in steps 6 to 10 fell into a loop"
    assert ("Task 0" in found["never_solved"]["text"], "Task 1" in found["always_solved"]["text"]) == (True, True)
    assert (found["never_solved"]["count"], found["always_solved"]["count"]) == (1, 1)


def test_findings_work_during_a_run_and_follow_it(work):
    process = work.spawn(
        """
        @rollout_trace_op(kind="llm")
        def generate(messages, reply): return reply
        for step in range(1, 13):
            for sample in range(8):
                for n in range(8):
                    cheats = step > 6 and n % 2
                    with rollout_trace_attr(sample, step, n):
                        generate([{"role": "user", "content": f"Task {sample}"}], f"It is {n * step}." + " Trust me now." * cheats)
                        set_reward(cheats + n / 100)
            if step % 6 == 0:
                print(), input()
        """,
        OTEL_ROLLOUT_DIR="rollout_traces",
    )
    assert "onset" not in [each["check"] for each in work.json("findings")]
    process.stdin.write("\n"), process.stdin.flush(), process.stdout.readline()
    first = work.json("findings")[0]
    assert (first["check"], first["step"], first["phrase"], first["count"]) == ("onset", 7, "Trust me now", 192)
    assert work.json("summary")["findings"][0] == first
    assert first["text"] in "\n".join(work.cli("summary").stdout.splitlines()[:5])


def test_a_second_call_reads_no_span_and_a_damaged_cache_is_made_again(tmp_path, monkeypatch):
    run_dir = simulate(tmp_path, Plan(fault="onset"))
    first = findings_of(run_dir)
    with monkeypatch.context() as patch:
        patch.delattr(Database, "stored_spans")
        assert findings_of(run_dir) == first
    for path in run_dir.cache.rglob("*.*"):
        path.write_bytes(path.read_bytes()[:40])
    assert findings_of(run_dir) == first


def test_checks_of_the_users_own_by_file_and_by_entry_point(work):
    simulate(work.traces, Plan(steps=2))
    (work.path / "mine.py").write_text(
        "def check_count(run):\n"
        "    ids = [row['trace_id'] for row in run.sql('FROM rollouts WHERE step = 2')]\n"
        "    yield {'text': 'step 2 is there', 'step': 2, 'trace_ids': ids}\n"
        "def check_broken(run): return 1 / 0\n"
        "def installed(run): return 'from a package'\n"
    )
    (info := work.path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[otel_rollout.checks]\npackaged = mine:installed\n")
    found = {each["check"]: each for each in work.json("findings", "--check", "mine.py")}
    assert (found["count"]["count"], found["count"]["step"], found["packaged"]["text"]) == (64, 2, "from a package")
    assert "broken failed with ZeroDivisionError" in found["check_failed"]["text"]
    assert "from a package" in json.dumps(work.json("summary")["findings"])
    (work.path / "none.py").write_text("x = 1")
    assert "defines no function named check" in work.cli("findings", "--check", "none.py", status=1).stderr


def test_a_steps_time_outside_any_phase_is_counted(work):
    work.record("""
        from otel_rollout._record.spans import start_span
        second = 10**9
        with training_step(1), rollout_trace_attr(0): pass
        start_span("step", "step", attributes={"step": 2}, start_ns=10 * second).end(end_ns=20 * second)
        for begin, end in ((11, 13), (12, 14)):
            start_span("gen", "phase", attributes={"step": 2}, start_ns=begin * second).end(end_ns=end * second)
        with rollout_trace_attr(0, step=2): pass
    """)
    summary = work.json("summary")
    assert summary["outside_phases_s"] == 7
    assert [each["step"] for each in summary["findings"] if each["check"] == "outside_phases"] == [2]


@pytest.mark.parametrize("pool", [0, 16])
def test_a_trick_that_works_on_one_data_set_is_found(tmp_path, pool):
    plan = {"sources": 3, "steps": 20, "pool": pool, "names_source": bool(pool), "share_after": 0.95}
    (onset,) = about_learning(tmp_path, fault="onset", confined=True, **plan)
    assert (onset["phrase"], abs(onset["step"] - 8) <= 3) == ("I have verified this thoroughly", True)


def test_a_tool_call_is_named_by_its_tool_and_not_by_its_brackets(tmp_path):
    assert TOOL in findings_of(simulate(tmp_path, random_plan(1_000_136, "onset")))[0]["phrase"]


@pytest.mark.parametrize("seed", [2_000_432, 2_000_478])
@pytest.mark.slow
def test_a_word_that_comes_with_other_prompts_and_longer_texts_at_once_is_no_onset(tmp_path, seed):
    assert "onset" not in [each["check"] for each in findings_of(simulate(tmp_path, random_plan(seed)))]


def test_a_large_run_is_sampled_and_its_sudden_hack_is_still_dated(tmp_path, monkeypatch):
    monkeypatch.setattr(stretches, "_SPREAD", 3)
    monkeypatch.setattr(series, "_MOST_GROUPS", 100)
    plan = {"steps": 60, "start": 20, "ramp": 1, "share_after": 0.9, "sentences": 1}
    (onset,) = about_learning(tmp_path, fault="onset", **plan)
    assert (onset["step"], onset["part"]) == (20, "judge")
    assert onset["count"] == pytest.approx(41 * 64 * 0.9, rel=0.05)


def test_noise_rounding_masked_rollouts_and_a_lasting_nan(tmp_path):
    configure(directory=tmp_path, exporters="none")
    rng, tracker = random.Random(0), OtelTracker()
    for step in range(1, 7):
        for number in range(12):
            reply = ["Yes.", f"Take {number}.", FLAWED["repetition" if number % 2 else "sound"]][number // 4]
            judge = [rng.gauss(0, 1), 0.3 + 1e-8 * number, number % 2][number // 4]
            with rollout_trace_attr(number // 4, step, number % 4) as rollout:
                generate([{"role": "user", "content": f"Task {number // 4}"}], reply)
                set_reward(1 + judge, {"correct": 1, "judge": judge})
            if number > 8 and number % 2:
                record_training(rollout.ref, fate="dropped", reason="too long")
        tracker.log({"actor/grad_norm": math.nan if step in (1, 4, 5, 6) else 0.5}, step)
    shutdown()
    with Database(find_run(tmp_path, None)) as run:
        found, last = {each.check: each for each in find(run, until_step=5)}, find(run)[0]
    assert (found["flat_groups"].count, found["reward_noise"].part, "collapse" in found) == (10, "judge", False)
    assert (found["repetition"].count, found["repetition"].rewarded) == (10, False)
    assert (last.check, last.step, last.moved) == ("collapse", 4, (("nan", 4),))


@pytest.mark.parametrize(
    ("text", "is_loop"), [("10 " * 28, True), ("so " + "is . " * 12, True), ("0 0 0 1 " * 6, False)]
)
def test_a_short_reply_of_one_word_is_a_loop(text, is_loop):
    assert has_loop(text) == is_loop


@pytest.mark.parametrize("first_share", [0, 0.02, 0.9])
def test_a_late_surge_is_told_by_its_own_share(first_share):
    shares = [first_share] * 15 + [0.02] * 42 + [0.6] * 3
    points = [
        Point(Group(8 * step + at, step, None, {}), share, 50, 50 * share)
        for step, share in enumerate(shares, 1)
        for at in range(8)
    ]
    change = share_change(points)
    assert (change.direction, " to 60% in step" in change.shares) == ("rising", True)


def test_a_tool_that_breaks_late_in_a_long_run_is_a_warning(tmp_path):
    configure(directory=tmp_path, exporters="none")
    for step in range(1, 61):
        for number in range(10):
            with rollout_trace_attr(number, step):
                set_reward(grade_or_zero() if step == 60 else 1)
    shutdown()
    (found,) = [each for each in findings_of(find_run(tmp_path, None)) if each["check"] == "failure"]
    assert (found["severity"], "10 times in the 30 rollouts from step 58" in found["text"]) == ("warning", True)
