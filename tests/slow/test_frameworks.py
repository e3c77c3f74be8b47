import ast
import collections
import json
import re
from unittest import mock

import pytest

from otel_rollout._base import fates
from tests.slow.conftest import FRAMEWORKS, OLDEST, PROGRAMS
from tests.support.workspace import ROOT, free_port, notices

PYTHON = FRAMEWORKS / "python"


def run(work, program, *arguments, **env):
    result = work.call(PYTHON, *arguments, PROGRAMS / program, **env)
    assert notices(result.stderr) == []
    return result.stdout


def test_qianfan(work, receiver):
    assert "actions=7 failed_actions=1 user_handler_events=26" in run(work, "qianfan_pipeline.py")
    pipelines = {span.span_id: span for span in receiver.of_kind("pipeline")}
    actions = sorted(receiver.of_kind("action"), key=lambda span: span.proto.start_time_unix_nano)
    in_child, here = actions[:3], actions[3:]
    assert [(span.name, span.attributes["step"]) for span in in_child] == [("load", 9), ("train", 9), ("publish", 9)]
    assert [(span.name, span.attributes["rollout.action_method"], span.outcome) for span in here[3:]] == [
        ("load", "exec", "ok"),
        ("train", "exec", "error"),
        ("train", "resume", "ok"),
        ("publish", "exec", "ok"),
    ]
    assert (len(here), {span.parent_id for span in actions}) == (7, set(pipelines))
    assert here[5].proto.links[0].span_id.hex() == here[4].span_id
    assert [event.name for event in here[1].proto.events] == ["Preceding", "Running", "Running", "Done"]
    assert here[2].output["published"]


def test_finetrainers(work, receiver):
    assert "runs=2 log_calls=6" in run(work, "finetrainers_trackers.py")
    assert [(span.kind, span.attributes["step"]) for span in receiver.spans] == [
        ("metrics", step) for step in (1, 2, 3)
    ] * 2


@pytest.mark.parametrize("is_oldest", [False, pytest.param(True, marks=pytest.mark.old_version)])
def test_sglang(work, receiver, is_oldest):
    if is_oldest:
        work.add_to_path(OLDEST)
    counts = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)\b", run(work, "sglang_frontend.py"))}
    assert counts["with_traceparent"] == counts["http_posts"], "inside a rollout even the prefix request has it"
    programs, turns = receiver.of_kind("program"), receiver.of_kind("llm")
    by_id = {span.span_id: span for span in receiver.spans}
    assert collections.Counter(span.outcome for span in programs) == {"ok": 5, "error": 1}
    assert collections.Counter(span.attributes.get("sample_index") for span in turns) == {7: 17, None: 1}
    assert collections.Counter(by_id[span.parent_id].attributes.get("rollout.fork_index") for span in turns) == {
        0: 4,
        1: 4,
        None: 10,
    }
    assert all(span.proto.end_time_unix_nano <= by_id[span.parent_id].proto.end_time_unix_nano for span in turns)
    answer = next(span for span in turns if span.attributes.get("rollout.role") == "assistant")
    assert (answer.output, answer.input["sampling_params"]["temperature"]) == ({"text": " forty two"}, 0.7)
    assert (answer.attributes["rollout.variable"], answer.attributes["gen_ai.usage.cache_read.input_tokens"]) == (
        "answer",
        1,
    )
    assert next(span for span in turns if span.name == "select tool").input["choices"] == ["calculator", "search"]
    assert work.sql("SELECT turns, failed_spans FROM rollouts") == [(17, 0)]

    root = next(span for span in receiver.spans if span.name == "branch (symbolic)")
    graph = [span for span in receiver.spans if span.trace_id == root.trace_id]
    assert {(span.kind, span.attributes["rollout.symbolic"]) for span in graph} == {("op", True)}
    assert root.attributes["rollout.static_prefix"].startswith("Think.")
    assert [by_id[span.parent_id].attributes["rollout.fork_index"] for span in graph if span.name == "select"] == [0, 1]
    assert "role user" in {span.name for span in graph}


def test_trl_is_traced_and_its_losses_are_unchanged(work, receiver):
    reads, logs, _ = run(work, "trl_grpo.py").splitlines()[-3:]
    assert json.loads(reads) == {"between batches": 1, "end": 1}, "one for each of the two batches"
    assert logs == run(work, "trl_grpo.py", OTEL_SDK_DISABLED="true").splitlines()[-2]
    assert work.sql("SELECT step, size FROM groups ORDER BY 1") == [(1, 4), (1, 4), (2, 4), (2, 4)]
    assert work.sql("SELECT name, count(*) FROM reward_parts GROUP BY 1 ORDER BY 1") == [
        ("answer_reward", 16),
        ("length_reward", 16),
    ]
    assert [mean for (mean,) in work.sql("SELECT reward_mean FROM steps")] == pytest.approx(
        [reward for _, reward in ast.literal_eval(logs)]
    )
    assert work.sql("SELECT step, value FROM metrics WHERE name = 'loss' ORDER BY 1") == list(
        enumerate((loss for loss, _ in ast.literal_eval(logs)), 1)
    )
    assert work.sql("SELECT bool_and(advantage IS NOT NULL), count(DISTINCT sample_index) FROM rollouts") == [(True, 4)]
    assert {"rollouts", "vLLM.generate", "length_reward", "compute_loss"} <= {
        span.name for span in receiver.of_kind("phase")
    }
    assert work.sql("SELECT DISTINCT fate, fate_reason, hit_length_limit FROM rollouts ORDER BY ALL") == [
        ("masked", fates.TRUNCATED, True),
        ("masked", fates.RATIO_OUT_OF_BOUNDS, False),
        ("trained", None, False),
    ]
    ours = work.sql(f"""
        SELECT avg((fate_reason IS NOT DISTINCT FROM '{fates.TRUNCATED}')::INT), max(mismatch_max),
               sum(entropy * trained_tokens) / sum(trained_tokens) FROM rollouts WHERE step = 1""")
    theirs = dict(work.sql("SELECT name, value FROM metrics WHERE step = 1"))
    names = ("completions/clipped_ratio", "sampling/sampling_logp_difference/max", "entropy")
    assert list(ours[0]) == pytest.approx([theirs[name] for name in names], rel=1e-5)
    config = dict(work.sql("SELECT name, value FROM config"))
    assert [config[name] for name in ("num_generations", "hub_token", "versions.trl")] == ["4", "[masked]", mock.ANY]
    assert [(row["project"], row["model"], row["steps"]) for row in work.json("runs")] == [("sums", config["model"], 2)]
    verdicts = " ".join(work.json("summary")["verdicts"])
    assert ("generation was batched" in verdicts, "waited" in verdicts) == (True, False)


def test_under_torchrun_each_trl_rollout_appears_once_in_one_run(work, receiver):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    run(work, "trl_grpo.py", *launcher, GLOO_SOCKET_IFNAME="lo")
    rollouts = receiver.of_kind("rollout")
    assert (
        len({(span.attributes["rollout.group_id"], span.attributes["rollout_n"]) for span in rollouts})
        == len(rollouts)
        == 32
    )
    assert len({span.resource["process.pid"] for span in rollouts}) == 2
    assert work.sql(
        "SELECT count(fate), count(mismatch), count(entropy) = count_if(fate = 'trained') FROM rollouts"
    ) == [(32, 0, True)]
    assert (len(work.json("runs")), len(receiver.of_kind("step"))) == (1, 2)


def test_torch_values_and_dataloader_workers(work, receiver):
    script = work.script("""
        import PIL.Image, torch
        echo = rollout_trace_op(lambda value: None, name="echo")
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 8
            @rollout_trace_op
            def __getitem__(self, index): return torch.rand(1)
        torch.manual_seed(0)
        print([batch.item() for batch in torch.utils.data.DataLoader(Data(), num_workers=2)], torch.rand(1))
        with rollout_trace_attr(torch.tensor(7)):
            echo([torch.zeros(5000, 5000), torch.ones(2, device="meta"), PIL.Image.new("RGB", (6000, 5000)), torch.ones(2, dtype=torch.bfloat16, requires_grad=True)])
            set_reward(torch.tensor(0.5, requires_grad=True))
    """)
    assert work.call(PYTHON, script).stdout == work.call(PYTHON, script, OTEL_SDK_DISABLED="true").stdout
    assert (len({span.span_id for span in receiver.spans}), len(work.json("runs"))) == (10, 1)
    values = next(span for span in receiver.spans if span.name == "echo").input["value"]
    assert values[2].pop("url").startswith("data:image/jpeg;base64,/9j/")
    assert values == [
        {"type": "Tensor", "shape": [5000, 5000], "dtype": "torch.float32", "device": "cpu"},
        {"type": "Tensor", "shape": [2], "dtype": "torch.float32", "device": "meta"},
        {"type": "Image", "shape": [5000, 6000], "dtype": "RGB"},
        [1, 1],
    ]
    assert work.sql("SELECT sample_index, reward FROM rollouts") == [(7, 0.5)]


def test_the_language_model_example(work):
    work.cli("run", PYTHON, ROOT / "examples/smollm_tool_use.py", "--rollouts", 2)
    best = work.json("show", "--best")
    assert [message["role"] for message in best["transcript"][5:]] == ["user", "assistant", "tool", "assistant"]
    assert (best["reward"], best["transcript"][6]["content"][:4]) == (1, "add(")
    assert work.sql("SELECT count(*), count(drift_position) FROM rollouts") == [(4, 0)]
