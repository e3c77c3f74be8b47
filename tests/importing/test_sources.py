"""What each kind of file gives. The slow tier has the files that the frameworks really write."""

import base64
import gzip
import json
import statistics

import duckdb
import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_rollout._importing.chat_text import read_chat
from otel_rollout._importing.files import Reading, records
from otel_rollout._importing.reward_weights import Group, find_weights

STEPS = "SELECT step, rollouts, round(reward_mean, 4) FROM steps"


def verl(output="4", score=1, step=1, input="2 + 2?", **more):
    return {"input": input, "output": output, "gts": None, "score": score, "step": step, **more}


def advantages(rewards):
    return [(each - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4) for each in rewards]


def test_chatml_is_split_only_where_there_is_no_doubt():
    def split(*texts):
        return [(each["role"], each["content"]) for part in read_chat(*texts) for each in part]

    results = "<tool_response>\n4\n</tool_response>\n<tool_response>\n5\n</tool_response>"
    assert split("system\nBe brief\nuser\nHi\nthere\nassistant\n<think>\n", f"call\nuser\n{results}\nassistant\n9") == [
        *(("system", "Be brief"), ("user", "Hi\nthere"), ("assistant", "<think>\ncall")),
        *(("tool", "4"), ("tool", "5"), ("assistant", "9")),
    ]
    marked = "<|im_start|>user\nA\nuser\nB<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert split(marked, "C<|im_end|>") == [("user", "A\nuser\nB"), ("assistant", "C")]
    for text in ("user\nHi\nuser\nHm\nassistant\n", "The user\nsaid", "user\nHi\nassistant\nSure, "):
        assert split(text, "")[0] == ("user", text)


def test_verls_padding_sessions_penalties_and_printed_numbers(work, cli, save):
    session = [verl(f"edit {n}", n, input=f"part {n}", uid=f"a_0_{n}") for n in (1, 0)]
    save("d/1.jsonl", [*session, verl("no", 0, uid="a_1_0"), verl("", 0, input="", uid=f"pad{'3f' * 16}_0_0")])
    extras = {"step": 2, "tidy": "0.5", "acc": "True", "pred": "5"}
    save("d/2.jsonl", [verl(gts="4", reward=0.25, **extras), verl(gts="5", overlong_reward=-0.5, **extras)])
    cli("import", "d")
    assert work.sql("SELECT step, size, reward_mean FROM groups ORDER BY ALL") == [
        (1, 2, 0.5),
        (2, 1, 0.25),
        (2, 1, 0.5),
    ]
    assert work.sql("SELECT thread, text FROM messages WHERE text LIKE 'edit%'") == [(0, "edit 0"), (1, "edit 1")]
    ((parts, pred),) = work.sql("SELECT parts, fields ->> 'pred' FROM rollouts WHERE reward = 0.25")
    assert (json.loads(parts), pred) == ({"score": 1, "tidy": 0.5, "acc": 1}, "5")


def test_a_dump_that_may_lack_dapos_penalty_says_so(work, cli, save):
    save("dapo/1.jsonl", [verl(acc=True, pred="4")])
    assert "--column reward=score" in cli("import", "dapo", "--run", "r")
    assert work.sql("SELECT reward, parts ->> 'score' FROM rollouts") == [(None, "1.0")]
    for flags in (["--column", "reward=score"], []):
        assert "penalty" not in cli("import", "dapo", "--run", "r", *flags)
        assert work.sql("SELECT reward FROM rollouts") == [(1,)]
    assert "penalty" not in cli("import", save("bare/2.jsonl", [verl(step=2, acc=1.0)]), "--run", "r")
    assert "penalty" in cli("import", save("own/3.jsonl", [verl(step=3, tidy=0.5)]), "--run", "r")
    assert work.sql("SELECT count(reward) FROM rollouts") == [(3,)]


def test_a_file_that_changed_replaces_what_it_gave_and_labels_stay(work, cli, save):
    save("d/1.jsonl", [verl("kept", 0), verl("gone", 0)])
    save("d/2.jsonl", [verl(step=2)])
    cli("import", "d", "--run", "r")
    ((kept,),) = work.sql("SELECT trace_id FROM rollouts WHERE reply = 'kept'")
    cli("label", kept, "seen=yes")
    (work.path / "d").rename(work.path / "moved")
    assert "Added 0 " in cli("import", "moved", "--run", "r")
    save("moved/1.jsonl", [verl("kept", 1), verl("new", 0.5)])
    assert "Removed 2 " in cli("import", "moved/1.jsonl", "--run", "r")
    assert work.sql("SELECT reply, reward FROM rollouts ORDER BY 1") == [("4", 1), ("kept", 1), ("new", 0.5)]
    assert work.sql("SELECT reply FROM rollouts JOIN labels USING (trace_id)") == [("kept",)]
    assert "missing" not in cli("summary")


def test_training_and_validation_are_never_merged(work, cli, save):
    save("out/a/1.jsonl", [verl()])
    save("out/b/1.jsonl", [verl("other")])
    save("out/validation/5.jsonl", [verl(step=5)])
    assert "both hold step 1" in cli("import", "out/a", "out/b", status=1)
    assert "seems to hold validation" in cli("import", "out/a", "out/validation", status=1)
    assert not work.traces.exists()
    cli("import", "out/a", "--run", "r")
    for folder in ("out/b", "out/validation"):
        cli("import", folder, "--run", "r", status=1)
        cli("import", folder, "--run", "r", "--validation")
    cli("import", "out/b", "--run", "r")
    assert work.sql("SELECT step, validate FROM rollouts ORDER BY ALL") == [(1, False), (1, True), (5, True)]


@pytest.mark.parametrize(
    ("scores", "weights", "found"),
    [
        ({"a": [1, 0, 0, 1], "b": [1, 1, 0, 0.5]}, [1, 1], "ab"),
        ({"a": [1, 0, 0, 1], "b": [1, 1, 0, 0.5]}, [1, 0.1], None),
        ({"a": [1, 0, 0, 1]}, [2], None),
        ({"a": [1, 0, 0, 1], "b": [7, 3, 2, 9]}, [1, 0], "a"),
        ({"a": [1, 0, 0, 1], "b": [1, 1, 1, 1]}, [1, 0.5], None),
        ({"a": [1, 0, 0, 1], "b": [0.3, 0.3, 0.7, 0.7]}, [1, 0], "a"),
    ],
)
def test_weights_are_1_only_if_even_groups_of_two_show_it(scores, weights, found):
    rows = [dict(zip(scores, map(float, each), strict=True)) for each in zip(*scores.values(), strict=True)]
    rewards = [sum(score * weight for score, weight in zip(row.values(), weights, strict=True)) for row in rows]
    groups = [Group(rows[at : at + 2], advantages(rewards[at : at + 2]), rows) for at in (0, 2)]
    if found:
        assert find_weights(list(scores), groups, False) == dict.fromkeys(found, 1)
    else:
        with pytest.raises(ValueError, match="advantages"):
            find_weights(list(scores), groups, False)


def test_what_was_said_of_trls_files_is_remembered(work, cli, save):
    for step in (1, 2, 3):
        rows = [{"step": step, "prompt": f"q{step}", "completion": "a", "right": float(n), "gold": 42} for n in (0, 1)]
        save("rows", [row | {"advantage": each} for row, each in zip(rows, advantages([0, 2]), strict=True)])
        (work.path / "c").mkdir(exist_ok=True)
        duckdb.sql(f"COPY (FROM read_json('rows')) TO 'c/completions_0000{step}.parquet'")
    assert "--weights" in cli("import", "c")
    assert work.sql("SELECT count(reward) FROM rollouts") == [(0,)]
    cli("import", "c", "--weights", "2", "--eval-steps", "3")
    cli("import", "c/completions_00002.parquet", "--validation")
    cli("import", "c")
    assert work.sql("SELECT step, validate, sum(reward) FROM rollouts GROUP BY ALL ORDER BY 1") == [
        (1, False, 2),
        (2, True, 2),
    ]


def test_a_batch_that_may_be_trls_only_evaluation_stays_out_of_data_sets(work, cli, save):
    def in_doubt(prompts, *flags, log=()):
        (folder := work.path / "out/completions").mkdir(parents=True, exist_ok=True)
        for step, prompt in enumerate(prompts, 1):
            row = {"step": step, "prompt": prompt, "advantage": 0.0, "right": 0.5}
            save("rows", [row | {"completion": f"{step}{each}"} for each in "ab"])
            duckdb.sql(f"COPY (FROM read_json('rows')) TO '{folder}/completions_0000{step}.parquet'")
        (folder.parent / "trainer_state.json").write_text(json.dumps({"log_history": log}))
        cli("import", folder, *flags)
        marked = "SELECT DISTINCT step FROM rollouts WHERE fields ->> 'maybe_evaluation' ORDER BY 1"
        return [step for (step,) in work.sql(marked)]

    assert in_doubt("a") == [1]
    assert "--eval-steps" in cli("dataset", "-o", "sft", status=1)
    assert in_doubt("aaaa") == [1, 2, 3, 4]
    assert in_doubt("abca") == [3]
    for mean, doubts in ((0.5, []), (0.25, [4])):  # evaluate() may have come after the log was saved
        assert in_doubt("abcd", log=[{"step": 4, "reward": mean, "rewards/right/mean": mean}]) == doubts
    assert in_doubt("abcd", "--training") == []


def test_ms_swifts_evaluation_lines_and_restarts(work, cli, save):
    def batch(step, prompt, scores):
        columns = {"step": [str(step)] * 2, "prompt": [prompt] * 2, "completion": ["a", "b"], "Right": scores}
        return columns | {"advantages": advantages(scores), "solution": [7.0] * 2}

    lines = [batch(1, "a", [1.0, 0.0]), batch(2, "b", [0.0, 0.0]), batch(3, "c", [0.0, 0.0]), batch(2, "b", [1.0, 1.0])]
    cli("import", save("completions.jsonl", [*lines, batch(2, "held out", [0.0, 1.0])]))
    assert work.sql(STEPS) == [(1, 2, 0.5), (2, 2, 1)]


def test_verifiers_earlier_results(work, cli, save):
    call = json.dumps({"id": "c", "type": "function", "function": {"name": "search", "arguments": "{}"}})
    said = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "found"}]
    row = {"example_id": 3, "prompt": [{"role": "user", "content": "Who?"}], "completion": said, "task": "default"}
    cli("import", save("results.jsonl", [row | {"reward": n, "total_ms": 9.5, "judge": n} for n in (0.0, 1.0)]))
    assert work.sql("SELECT step, sample_index, size, reward_mean FROM groups") == [(None, 3, 2, 0.5)]
    assert work.sql("SELECT DISTINCT name FROM reward_parts") == [("judge",)]
    assert work.sql("SELECT count(*) FROM messages WHERE tool_calls LIKE '%search%'") == [(2,)]


def test_a_table_with_names_of_its_own(work, cli, save):
    row = {"Question": "q", "said": ["a", "b"], "it": "3", "info": {"tidy": 0.5}, "score": [1, "0.5"]}
    for rank in (0, 1):
        save(f"t/rank{rank}.jsonl", [row | {"rank": rank}])
    assert "--column completion=NAME" in cli("import", "t", status=1)
    assert "no column scor," in cli("import", "t", "--column", "reward=scor", status=1)
    assert "--column reward=NAME" in cli("import", "t", "--column", "completion=said")
    cli(
        "import",
        "t",
        *(f"--column={each}" for each in ("Response = said", "reward=score", "step=it", "parts=info.tidy")),
    )
    assert work.sql("SELECT step, size, reward_mean FROM groups") == [(3, 4, 0.75)]
    assert work.sql("SELECT DISTINCT name, value FROM reward_parts") == [("tidy", 0.5)]


ROWS = [{"prompt": "二加二?", "response": "a\u2028b", "reward": n} for n in (0, 1)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        gzip.compress(LINES.encode(), mtime=0),
        json.dumps(ROWS).encode(),
        json.dumps(ROWS, indent=2).encode("utf-16"),
        "\n".join(["", *(json.dumps(row, indent=2) for row in ROWS)]).encode(),
        json.dumps({"columns": list(ROWS[0]), "data": [list(row.values()) for row in ROWS]}).encode(),
    ],
    ids=range(7),
)
def test_however_a_table_was_saved_it_has_the_same_rows(tmp_path, content):
    (path := tmp_path / "file").write_bytes(content)
    assert [values for _, values in records(path, Reading(pytest.fail))] == ROWS


@pytest.mark.extras
def test_otlp_in_each_form_with_a_restart_and_a_credential(work, cli):
    import zstandard

    def request(number, spelled=lambda raw: base64.b64encode(raw).decode()):
        def pairs(values):
            kinds = {str: "stringValue", int: "intValue"}
            return [{"key": key, "value": {kinds[type(value)]: value}} for key, value in values.items()]

        own = {"rollout.kind": "rollout", "step": 1, "sample_index": 0, "rollout_n": 0, "rollout.reward": number}
        span = {"traceId": spelled(bytes([number] * 16)), "spanId": spelled(bytes([number] * 8)), "name": "rollout"}
        span |= {"attributes": pairs(own), "startTimeUnixNano": 17 * 10**17 + number * 10**12}
        span["endTimeUnixNano"] = span["startTimeUnixNano"] + 10**9
        resource = {"attributes": pairs({"process.pid": number, "api_key": "hunter2hunter2"})}
        return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": [span]}]}]}

    def binary(number):
        return json_format.ParseDict(request(number), ExportTraceServiceRequest()).SerializeToString()

    def framed(*bodies):
        return b"".join(len(body).to_bytes(4, "big") + body for body in bodies)

    (folder := work.path / "collector").mkdir()
    for name, content in {
        "a": framed(binary(7), binary(2)),
        "a-2026-01-02T05-02-14.173": framed(zstandard.compress(binary(3))),
        "b-2026-01-02T05-02-14.173-size": framed(zstandard.compress(json.dumps(request(4, bytes.hex)).encode())),
        # With the Collector's native compression, a file is several frames that need not end where a request does.
        "c.zst": b"".join(map(zstandard.compress, (framed(binary(5))[:9], framed(binary(5))[9:]))),
        "d.pb": binary(6),
        "e.json": json.dumps(request(1), indent=2).encode(),
    }.items():
        (folder / name).write_bytes(content)
    assert "skipped" not in cli("import", "collector")
    assert work.sql("SELECT trace_id, attempt FROM rollouts ORDER BY 1") == [(f"0{n}" * 16, n) for n in range(1, 8)]
    assert work.sql(STEPS) == [(1, 1, 7)]
    stored = duckdb.sql(f"SELECT resource FROM '{work.traces}/*/hosts/*/compacted/*.parquet'").fetchall()
    assert "process.pid" in str(stored) and "hunter2" not in str(stored)
