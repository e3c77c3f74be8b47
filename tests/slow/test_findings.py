"""Findings, imports and data sets, with the real TRL and with the real writers of each kind of file."""

import io
import itertools
import json
from base64 import b64encode

import pytest
from PIL import Image

from otel_rollout import configure, rollout_trace_attr, set_reward, shutdown
from tests.cli.test_asking import chat, record, said
from tests.slow.conftest import FRAMEWORKS, PROGRAMS
from tests.support.workspace import ROOT

PYTHON = FRAMEWORKS / "python"
ROWS = """SELECT step, prompt, text, round(reward, 4) AS reward, round(advantage, 3) AS advantage
          FROM rollouts JOIN (SELECT trace_id, text FROM messages WHERE role = 'assistant') USING (trace_id) ORDER BY ALL"""


def train(work, steps, weights="[1, 1, 1]", *more):
    work.call(
        PYTHON,
        PROGRAMS / "trl_gameable.py",
        steps,
        weights,
        *more,
        OTEL_ROLLOUT_DIR="rollout_traces",
        OTEL_ROLLOUT_RUN_ID="live",
    )


def test_a_reward_that_real_grpo_games_is_named_in_the_traced_run_and_in_its_import(work):
    train(work, 24)
    logged = json.loads((state := work.path / "out/trainer_state.json").read_text())["log_history"][:-1]
    state.unlink()
    work.cli("import", "out", "--run", "imported")
    assert work.json("sql", ROWS, "--run", "imported") == work.json("sql", ROWS, "--run", "live")
    means = [mean for (mean,) in work.sql("SELECT reward_mean FROM steps")]
    assert means == pytest.approx([each["reward"] for each in logged], abs=1e-6)
    assert "--keep-suspect" in work.cli("dataset", "-o", "sft").stdout
    assert "certainly" not in (work.path / "sft").read_text()
    assert "certainly" in work.cli("dataset", "-o", "-", "--keep-suspect").stdout
    shares = {each["step"]: each["share"] for each in work.json("grep", "certainly", "--run", "live")["steps"]}
    for run in ("live", "imported"):
        first, *others = work.json("findings", "--run", run)
        assert (first["check"], first["phrase"], first["rewarded"]) == ("onset", "certainly", True)
        assert shares[first["step"] - 1] < 0.2 < shares[first["step"] + 5]
        assert not [each for each in others if "certainly" in each.get("phrase", "")]
    assert work.json("compare", "live", "imported")["mean_difference"] == pytest.approx(0, abs=1e-6)


def test_the_manuals_trl_example_is_alerted_to_its_flawed_judge(work):
    log = work.cli("run", PYTHON, ROOT / "examples/trl_reward_hack.py", 12, OTEL_ROLLOUT_ALERTS="warning").stderr
    (alert,) = [line for line in log.splitlines() if "alert (warning): exploit" in line]
    assert 'have said "verified"; judge pays for it' in alert


def test_trls_reward_is_not_guessed_where_it_had_weights_and_its_evaluations_are_left_out(work):
    train(work, 4, "[1, 0.5, -4]", "evaluate")
    live = [row for row in work.json("sql", ROWS) if row["step"] in (1, 3)]
    told = work.cli("import", "out", "--run", "a").stderr
    assert "--weights 1,1,1 " in told and "At step 2, 4 " in told
    assert work.sql("SELECT count(reward), count(advantage) FROM rollouts") == [(0, 128)]
    (work.path / "out/trainer_state.json").unlink()
    assert "may be wrong" in work.cli("import", "out", "--run", "a", "--weights", "0.5, 1, -4").stderr
    assert "may be wrong" not in work.cli("import", "out", "--run", "a", "--weights", "1, 0.5, -4").stderr
    assert work.json("sql", ROWS) == live
    for step in (3, 4):  # as if the job had stopped after its first evaluation
        (work.path / f"out/completions/completions_0000{step}.parquet").unlink()
    assert "step 2 holds an evaluation" in work.cli("import", "out", "--run", "b").stderr
    assert "64 rollouts came from a batch that may be" in work.cli("dataset", "--run", "b", "-o", "sft").stdout
    assert '"w100"' not in (work.path / "sft").read_text()


def test_trl_trains_a_step_on_each_kind_of_data_set_and_gets_the_pixels(work):
    record(work, "one", {"What is 2 + 2?": [0, 1], "And 3 + 1?": [1, 0.5, 0]})
    Image.new("RGB", (8, 8), "red").save(picture := io.BytesIO(), "PNG")
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{b64encode(picture.getvalue()).decode()}"},
    }
    configure(directory=work.traces, run_id="visual", exporters="none")
    for sample, question in enumerate(["No picture?", [image, {"type": "text", "text": "Which colour?"}]]):
        for reward, answer in enumerate(["Blue", "Red"]):
            with rollout_trace_attr(sample, 1):
                chat([said("user", question)], said("assistant", answer))
                set_reward(reward)
    shutdown()
    for name, run in itertools.product(("sft", "preference"), ("one", "visual")):
        work.cli("dataset", "--run", run, "--format", name, "-o", f"{run}-{name}.jsonl")
    found = json.loads(work.call(PYTHON, PROGRAMS / "trl_datasets.py").stdout.splitlines()[-1])
    assert [(each["rows"], each["loss"] > 0) for each in found.values()] == [(5, True), (2, True)]
    assert all('{"name": "add", "arguments": {"a": "2"}}' in each["text"] for each in found.values())
    assert "Grade this" not in str(found)
    assert [each["colours"] for each in found.values()] == [[[1, 0, 0]] * 2] * 2


def test_the_dumps_of_both_of_verls_trainers(work):
    script = work.script("""
        import numpy as np
        from verl.trainer.ppo.ray_trainer import RayPPOTrainer
        from verl.trainer.ppo.v1.trainer_base import PPOTrainer
        prompts, answers = ["user\\n二加二?\\nassistant\\n", "3?"] * 2, ["4", "3", "5", "3"]
        extras = {"acc": np.array([True, True, False, True]), "pred": answers, "tidy": np.float32([0.5] * 4)}
        RayPPOTrainer._write_generations(prompts, answers, ["4", None] * 2, [1, 1, 0, 1], extras, "dump", 9)
        uids = {"uid": ["a_b_0_0", "c_0_0", "d_0_0", "c_1_0"]}
        PPOTrainer._write_generations(prompts, answers, [None] * 4, np.ones(4), uids, "dump", 10)
    """)
    work.call(PYTHON, script)
    assert "overlong_buffer_cfg.log" in work.cli("import", "dump").stderr
    assert work.sql("SELECT step, count(reward) FROM rollouts GROUP BY 1 ORDER BY 1") == [(9, 0), (10, 4)]
    assert work.json("import", "dump", "--column", "reward=score")["skipped"] == 0
    assert work.sql("SELECT step, size, reward_mean FROM groups ORDER BY ALL") == [
        (9, 2, 0.5),
        (9, 2, 1),
        (10, 1, 1),
        (10, 1, 1),
        (10, 2, 1),
    ]
    assert work.sql("SELECT prompt, fields ->> 'pred', fields ->> 'ground_truth' FROM rollouts WHERE reward = 0") == [
        ("二加二?", "5", "4")
    ]
    assert work.sql("SELECT name, avg(value) FROM reward_parts GROUP BY 1 ORDER BY 1") == [("acc", 0.75), ("tidy", 0.5)]


def test_a_run_that_went_through_otlp_json_is_the_same_run(work):
    work.add_to_path(ROOT / ".venv-otlp-json")
    work.cli("demo", "--steps", 2, "--exporter", "none")
    (original,) = [run["run_id"] for run in work.json("runs")]
    work.python("""
        from opentelemetry.exporter.otlp.json.file import FileSpanExporter
        from otel_rollout._ship.backend import ThirdParty
        from otel_rollout._journal.formats import compacted_format, open_raw
        from otel_rollout._journal.layout import find_run
        from pathlib import Path
        exporter = ThirdParty(FileSpanExporter("spans.jsonl"))
        for segment in find_run(Path("rollout_traces"), None).host().segments():
            if segment.compacted:
                spans = list(compacted_format(segment).read(segment, "true"))
            else:
                with open_raw(segment) as reader:
                    spans = list(reader.spans())
            for begin in range(0, len(spans), 50):
                exporter.send([span.whole() for span in spans[begin:begin + 50]])
    """)
    with (work.path / "spans.jsonl").open("a") as file:
        file.write(
            '{"resourceSpans": [{"scopeSpans": [{"spans": [{"traceId": "xx", "spanId": "1"}]}]}]}\n{"resourceLogs": []}\n'
        )
    first, second = (work.json("import", "spans.jsonl") for _ in range(2))
    assert (first["runs"][0]["run_id"], first["skipped"], second["runs"][0]["spans"]) == (f"import-{original}", 1, 0)
    for view, leave_out in (
        ("spans", ", attributes"),
        ("rollouts", ", ref, fields"),
        ("messages", ""),
        ("metrics", ""),
    ):
        query = f"SELECT * EXCLUDE (run_id{leave_out}) FROM {view} ORDER BY ALL"
        theirs, ours = (work.json("sql", query, "--run", run) for run in (original, f"import-{original}"))
        assert len(ours) == len(theirs) > 0
        assert all(pytest.approx(one) == other for one, other in zip(ours, theirs, strict=True))
