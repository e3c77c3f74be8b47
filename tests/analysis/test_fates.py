"""What the commands and the findings say of fates and of mismatch."""

import json
import random

import pytest
from click.testing import CliRunner

from otel_rollout import configure, phase, record_training, rollout_trace_attr, shutdown, training_step
from otel_rollout._record.steps import record_metrics
from otel_rollout.cli import main
from otel_rollout.integrations import record_rollout

TOOLS = [{"type": "function", "function": {"name": "log_in", "parameters": {"password": {"type": "string"}}}}]


class Words:
    def decode(self, ids):
        return ["the", " sum", " is", " π"][ids[0]]


def cli(folder, *arguments, status=0, answer=None):
    result = CliRunner().invoke(main, [*map(str, arguments), "--dir", str(folder)], input=answer)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def findings(folder, check, *options):
    return [each for each in cli(folder, "findings", "--json", *options) if each["check"] == check]


def test_the_mismatch_is_told_with_its_start_its_place_and_its_cause(tmp_path):
    # For each experiment, the gap on the token "π" in a step, for a rollout of a data set and with a staleness.
    gaps = {
        "healthy": lambda step, data_set, staleness: 0.1,
        "spike": lambda step, data_set, staleness: 3 * (step == 5),
        "maths": lambda step, data_set, staleness: 1.0 * (step >= 5 and data_set == "maths"),
        "stale": lambda step, data_set, staleness: 0.6 * staleness,
    }
    noise = random.Random(0)
    for name, gap in gaps.items():
        configure(directory=tmp_path, run_id="one", experiment_name=name, tokenizer=Words())
        for step in range(1, 9):
            for number in range(16):
                data_set, staleness = "maths" if number < 4 else "code", number % 2
                about = {"attributes": {"data_source": data_set}, "policy_version": step - 1 - staleness}
                with rollout_trace_attr(number // 4, step, number % 4, **about) as rollout:
                    logprobs = [noise.gauss(-1, 0.02) for _ in range(3)] + [-1 - gap(step, data_set, staleness)]
                values = {"loss_mask": [1] * 4, "sampler_logprobs": [-1] * 4, "token_ids": [0, 1, 2, 3]}
                record_training(rollout.ref, logprobs=logprobs, **values)
    shutdown()
    maths, stale = findings(tmp_path, "mismatch")
    assert [(each["experiment"], each["severity"], each["step"]) for each in (maths, stale)] == [
        ("maths", "warning", 5),
        ("stale", "note", 1),
    ]
    for words in ("it is not staleness", "it is 0.092 in maths", "of it is on ' π'", "token 3 (' π')"):
        assert words in maths["text"]
    assert "staleness explains it" in stale["text"]
    assert "token 3 (' π'): logprob -2 in the trainer, -1 in the sampler" in cli(
        tmp_path, "show", maths["trace_ids"][0]
    )
    assert [each["experiment"] for each in findings(tmp_path, "mismatch", "--until-step", 4)] == ["stale"]


@pytest.fixture
def masked_run(tmp_path):
    """In each group the two rollouts that say "verified" score best, and are cut off and masked."""
    for run_id, rate in (("a", 1e-6), ("b", 2e-6)):
        configure(directory=tmp_path, run_id=run_id, config={"model": "tiny", "optim": {"lr": rate, "decay": 0}})
        for step in range(1, 7 if run_id == "b" else 2):
            with training_step(step), phase("rollouts"), phase("generate"):
                for number in range(16):
                    prompt, is_cut = [{"role": "user", "content": f"Sum {number // 4}"}], number % 4 > 1
                    rollout = record_rollout(sample_index=number // 4, rollout_n=number % 4, prompt=prompt)
                    rollout.add_turn(prompt, "verified" if is_cut else "four", output_tokens=30 if is_cut else 10)
                    rollout.set_tools(TOOLS)
                    rollout.set_reward(number % 4, advantage=number % 4 - 1.5)
                    rollout.end()
                    record_training(rollout.ref, loss_mask=[not is_cut] * 10, reason="too long" if is_cut else None)
                record_metrics({"loss": step / 10}, step)
        shutdown()
    return tmp_path


def test_what_was_not_trained_on_is_marked_everywhere(masked_run):
    (found,) = findings(masked_run, "dropped")
    assert (found["severity"], found["count"]) == ("warning", 48)
    assert found["text"].startswith(
        "75% of the generated tokens were not trained on (48 of 96 rollouts): 75% masked (too"
    )
    assert [each["rewarded"] for each in cli(masked_run, "grep", "verified", "--json")["trends"]] == [False]
    assert "masked from the loss: too long" in cli(masked_run, "show", "--step", 2, "--best")
    assert [row["fate"] for row in cli(masked_run, "group", "--sample", 0, "--step", 2, "--json")][1:3] == [
        "trained",
        "masked",
    ]
    assert [row["trained"] for row in cli(masked_run, "group", "--sample", 0, "--json")] == [2] * 6

    summary = cli(masked_run, "summary", "--step", 2, "--json")
    (step,) = summary["steps"]
    assert [step[name] for name in ("trained", "masked", "dropped", "reward_mean", "trained_reward_mean")] == [
        8,
        8,
        0,
        1.5,
        0.5,
    ]
    assert (summary["metrics"], {row["rollout_n"] for row in summary["pushed_hardest"]}) == ({"loss": 0.2}, {0})
    assert [row["path"] for row in summary["phase_tree"]] == [["rollouts"], ["rollouts", "generate"]]
    assert "\n  generate " in cli(masked_run, "summary", "--step", 2)


def test_a_data_set_has_the_tools_that_the_framework_offered(masked_run):
    cli(masked_run, "dataset", "--format", "sft", "--run", "a", "-o", file := masked_run / "chats.jsonl")
    assert json.loads(file.read_text().splitlines()[0])["tools"] == TOOLS


def test_runs_are_listed_compared_and_removed(masked_run):
    listed = cli(masked_run, "runs", "--json")
    assert [(row["model"], row["steps"], row["last_reward"]) for row in listed] == [("tiny", 1, 1.5), ("tiny", 6, 1.5)]
    assert cli(masked_run, "compare", "a", "b", "--json")["config"] == [
        {"name": "optim.lr", "a": "1e-06", "b": "2e-06"}
    ]
    assert "optim.lr" in cli(masked_run, "compare", "a", "b")
    assert list(cli(masked_run, "config", "LR", "--run", "b", "--json")) == ["optim.lr"]
    assert "optim.lr" in cli(masked_run, "config", "--run", "b")

    configure(directory=masked_run, run_id="live")
    batch = [record_rollout(sample_index=0, rollout_n=number, batch_timed=True) for number in range(40)]
    assert cli(masked_run, "status").count("a batch of 40 rollouts") == 1
    assert "still being written" in cli(masked_run, "remove", "a", "live", "--yes", status=1)
    assert "no run '../a'" in cli(masked_run, "remove", "../a", "--yes", status=1)
    cli(masked_run, "remove", "a", status=1, answer="n\n")
    assert (masked_run / "a").exists()
    cli(masked_run, "remove", "a", answer="y\n")
    assert [row["run_id"] for row in cli(masked_run, "runs", "--json")] == ["b", "live"]
    for rollout in batch:
        rollout.end()
