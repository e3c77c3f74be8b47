"""`run`, `doctor` and `demo`."""

import signal
import sys

import pytest

RUN = (sys.executable, "-m", "otel_rollout", "run")


def test_run_traces_all_children_as_one_run_and_passes_on_the_status(work, receiver):
    script = work.script("with rollout_trace_attr(1): pass\nos._exit(3)")
    twice = f"{sys.executable} {script}; {sys.executable} {script}"
    work.call(*RUN, "--exporter", "otlp", "--run", "named", "--", "sh", "-c", twice, status=3)
    assert (len(receiver.spans), len(work.json("runs"))) == (2, 1)


def test_run_passes_on_signals_and_dies_as_its_child_did(work):
    script = work.script(
        "signal.signal(signal.SIGUSR1, lambda *_: print('usr1'))\nwith phase('p'): print(), time.sleep(600)"
    )
    process = work.start(*RUN, sys.executable, "-u", script)
    process.stdout.readline()
    process.send_signal(signal.SIGUSR1)
    assert process.stdout.readline() == "usr1\n"
    process.terminate()
    work.finish(process, status=-signal.SIGTERM)
    assert work.sql("SELECT outcome FROM spans") == [("interrupted",)]


def test_run_refuses_what_it_cannot_do(work):
    assert "cannot run no-such-program" in work.call(*RUN, "no-such-program", status=127).stderr
    assert "unknown exporter 'mlfow'" in work.call(*RUN, "--exporter", "mlfow", "true", status=2).stderr
    assert "made no spans" in work.call(*RUN, "true").stderr


@pytest.mark.slow
def test_doctor_gives_each_failure_its_fix_and_prints_no_secret(work, receiver):
    assert {row["result"] for row in work.json("doctor")["checks"]} == {"ok"}
    receiver.answer = lambda spans: (401, b"bad token hunter2-hunter2", {})
    work.env |= {
        "OTEL_TRACES_EXPORTER": "otlp,mlflow,nope",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-key=hunter2-hunter2",
        "MLFLOW_TRACKING_URI": "http://me:hunter3@127.0.0.1:9",
        "OTEL_ROLLOUT_EXPORT_RATIO": "2",
    }
    found = work.json("doctor", status=1)
    failures = [row["detail"] for row in found["checks"] if row["result"] != "ok"]
    fixes = ["from 0 to 1", "check OTEL_EXPORTER_OTLP_HEADERS", "check MLFLOW_TRACKING_URI", "unknown exporter 'nope'"]
    assert [fix in failure for fix, failure in zip(fixes, failures, strict=True)] == [True] * 4
    assert {"setting": "OTEL_ROLLOUT_EXPORT_RATIO", "value": "1.0", "source": "default"} in found["settings"]
    assert "hunter" not in str(found) + work.cli("doctor", status=1).stdout
    assert (receiver.spans, work.traces.exists()) == ([], False)


def test_the_demo_learns_its_judges_flaw_and_names_it(work):
    done = work.call(
        "bash", "-c", f"{sys.executable} -m otel_rollout demo --exporter none 2>&1", OTEL_ROLLOUT_ALERTS="warning"
    )
    shown, alert = done.stdout, "alert (critical): onset: "
    assert (shown.count(alert), shown.index(alert) < shown.index("step 10: mean reward")) == (1, True)
    assert all(words in shown for words in ("The lowest reward", "report.html"))
    assert shown.rstrip().endswith("otel-rollout view")
    rewards = [mean for (mean,) in work.sql("SELECT reward_mean FROM steps")]
    assert rewards[0] < 0.3 < 1.5 < rewards[-1]
    learned = shown.partition("What the policy really learned")[2]
    assert all(words in learned for words in ("from step 8", '"I have checked this carefully"', "Its sibling without"))
    first, *others = work.json("findings")
    rewards = dict(work.sql("SELECT trace_id, reward FROM rollouts"))
    assert rewards[first["pair"][0]] - rewards[first["pair"][1]] == 1
    (straggler,) = [each for each in others if each["check"] == "straggler"]
    assert ("tool calculator" in straggler["text"], straggler["count"] > 1) == (True, True)


@pytest.mark.extras
@pytest.mark.slow
def test_the_demo_reads_as_conversations_in_mlflow(work):
    import mlflow

    assert "server --backend-store-uri sqlite:///" in work.cli("demo", "--steps", 2).stdout
    client = mlflow.MlflowClient(f"sqlite:///{work.path}/mlflow.db")
    experiment = client.get_experiment_by_name("otel_rollout_demo").experiment_id
    query = "tags.step = '2' AND tags.validate = 'False' AND tags.`rollout.kind` = 'rollout' AND feedback.reward > 0.5"
    traces = client.search_traces(locations=[experiment], filter_string=query)
    traces.sort(key=lambda trace: -len(trace.data.spans))  # a lucky guess has no tool call
    info = traces[0].info
    assert [(len(traces),)] == work.sql("SELECT count(*) FROM rollouts WHERE step = 2 AND reward > 0.5")
    assert (info.request_preview.partition("] ")[2][:8], info.response_preview[:13]) == ("What is ", "The answer is")
    assert sorted(each.name for each in info.assessments) == [
        "advantage",
        "reward",
        "reward_correct",
        "reward_judge",
        "reward_tool_use",
    ]
    assert {span.span_type for span in traces[0].data.spans} == {"AGENT", "CHAT_MODEL", "TOOL", "EVALUATOR"}
    assert (info.tags["mlflow.traceName"], info.state, info.token_usage["output_tokens"] > 0) == (
        "arithmetic",
        "OK",
        True,
    )


@pytest.mark.extras
@pytest.mark.slow
def test_a_script_for_verl_works_by_changing_its_import_also_from_two_runs_at_once(work):
    import mlflow

    script = work.script("""
        RolloutTraceConfig.init(project_name="p", experiment_name="e", backend="mlflow", token2text=True)
        RolloutTraceConfig.init("second", "ignored", "weave")
        class Agent:
            tokenizer = type("T", (), {"decode": lambda self, ids: "text"})()
            @rollout_trace_op
            async def run(self, question): return {"prompt_ids": [1], "response_ids": [2]}
        with rollout_trace_attr(step=1, sample_index=2, rollout_n=3, name="agent_loop"):
            asyncio.run(Agent().run("q"))
        config = RolloutTraceConfig.get_instance()
        assert (config.project_name, config.get_backend(), config.enable_token2text()) == ("p", "mlflow", True)
        assert config.get_client().__name__ == "mlflow"
    """)
    for process in [work.start(sys.executable, script, TMPDIR=work.path) for _ in range(2)]:
        work.finish(process)
    client = mlflow.MlflowClient(f"sqlite:///{work.path}/mlruns.db")
    traces = client.search_traces(
        locations=[client.get_experiment_by_name("p").experiment_id], filter_string="tags.experiment_name = 'e'"
    )
    assert [trace.search_spans(name="Agent.run")[0].outputs["response_text"] for trace in traces] == ["text"] * 2
