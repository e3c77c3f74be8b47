"""What a data set leaves out, and what a search finds beyond the plain text of messages."""

import contextlib
import json
import random

import pytest

from otel_rollout import configure, rollout_trace_attr, rollout_trace_op, shutdown
from tests.cli.test_asking import chat, said


def lines(work):
    return list(map(json.loads, (work.path / "out").read_text().splitlines()))


def test_what_is_unfit_is_left_out_and_counted(work, cli, save):
    rows = [("a", "yes", 1), ("a", "yes", 1), ("a", "no", 0), ("a", "see https://me:hunter2@example.com/x", 2)]
    rows += [("b", "short", 1), ("b", "longer", 0.999), ([said("user", [{"type": "image"}])], "red", 1)]
    rows = [{"prompt": asked, "reply": reply, "reward": n, "parts": {"Right": n * 0.6}} for asked, reply, n in rows]
    rows += [{"prompt": "y?", "reply": str(n), "reward": n, "ground_truth": n, "group": "g"} for n in (0, 1)]
    cli("import", save("rows.jsonl", rows))
    told = cli("dataset", "-o", "out")
    assert all(
        f"1 {each}" in told for each in ("example repeated", "rollout had a reply that mask", "rollout had an image")
    )
    assert len(lines(work)) == 6
    told = cli("dataset", "-o", "out", "--force", "--format", "preference")
    assert "--margin" in told and "same problem" in told
    (pair,) = lines(work)
    assert work.sql(f"SELECT reply FROM rollouts WHERE trace_id = '{pair['rejected_trace_id']}'") == [("no",)]
    assert "2 pairs" in cli("dataset", "-o", "out", "--force", "--format", "preference", "--margin", "0.001")
    for condition in ('"right" = 0.6', "parts.Right = 0.6", "(parts ->> 'Right')::DOUBLE = 0.6"):
        cli("dataset", "-o", "out", "--force", "--where", condition)
        assert sorted(each["messages"][-1]["content"] for each in lines(work)) == ["short", "yes"]


@pytest.mark.parametrize("has_parts", [True, False])
def test_no_wrong_answer_is_chosen_because_it_won_by_noise(work, cli, save, has_parts):
    rng, rows = random.Random(0), []
    for prompt in range(30):
        for number in range(6):
            parts = {"correct": float(prompt >= 10 and number < 2), "judge": rng.gauss(0, 0.1)}
            row = {"prompt": str(prompt), "reply": f"{parts['correct']} {number}", "reward": sum(parts.values())}
            rows.append(row | ({"parts": parts} if has_parts else {}))
    cli("import", save("rows.jsonl", rows))
    assert "10 groups had no usable rollout that solved" in cli("dataset", "-o", "out", "--format", "preference")
    assert [(each["chosen"][0]["content"][0], each["rejected"][0]["content"][0]) for each in lines(work)] == [
        ("1", "0")
    ] * 20
    assert "30 pairs" in cli("dataset", "-o", "out", "--force", "--format", "preference", "--margin", 0)


def test_two_right_answers_are_no_pair_if_noise_explains_their_gap(work, cli, save):
    rng = random.Random(0)
    rows = [{"prompt": str(at), "reply": reply, "reward": rng.gauss(1, 0.2)} for at in range(20) for reply in "aabb"]
    rows += [{"prompt": "hard", "reply": reply, "reward": reward} for reply, reward in (("right", 1), ("wrong", -1))]
    cli("import", save("rows.jsonl", rows))
    cli("dataset", "-o", "out", "--format", "preference")
    assert [each["chosen"][0]["content"] for each in lines(work)] == ["right"]


def test_a_reward_models_scores_make_pairs_at_any_level(work, cli, save):
    rng = random.Random(0)
    scores = [(prompt, level + gap) for prompt in range(60) for level in [rng.gauss(-1, 1)] for gap in (0, 1.5)]
    scores.append(("an outlier", 1234))
    cli("import", save("rows.jsonl", [{"prompt": str(at), "reply": str(it), "reward": it} for at, it in scores]))
    assert "60 pairs" in cli("dataset", "-o", "out", "--format", "preference")


def test_search_finds_escaped_text_and_a_tools_error(work, cli):
    @rollout_trace_op(kind="tool")
    def weather():
        raise TimeoutError("no answer from the station")

    function = {"name": "weather", "arguments": json.dumps({"city": "成都 🐼", "code": r"\u00e9"})}
    call = said("assistant", "", tool_calls=[{"id": "c", "type": "function", "function": function}])
    configure(directory=work.traces, exporters="none")
    with rollout_trace_attr(0, 1):
        chat([said("user", "Weather?")], call)
        with contextlib.suppress(TimeoutError):
            weather()
        chat([said("user", "Weather?"), call, said("tool", json.dumps({"sky": "多云"}))], said("assistant", "Grey."))
    shutdown()
    for text in ("成都 🐼", "多云", r"\\u00e9", "TimeoutError: no answer"):
        assert json.loads(cli("grep", "-F", text, "--json"))["count"] == 1
        assert text in cli("show", "--sample", 0)
    assert work.sql("SELECT count(*) FROM messages") == [(4,)]
