"""Real MLflow servers of several versions, and MLflow's own page."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import mlflow
import pytest
import requests
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository

from otel_rollout._base import keys
from otel_rollout._ship.exporter_kit import SpanRecord, Unavailable
from otel_rollout_exporters.mlflow import MlflowSpanExporter, _claims
from tests.slow.conftest import FRAMEWORKS, PEERS, PROGRAMS, browser_page, mlflow_serving
from tests.slow.test_backends import forget_deliveries, journalled, read_back
from tests.support.workspace import ROOT, eventually, notices

# One rollout's spans come in several batches, with a late value before its root. The others come whole.
ROLLOUTS = """
    echo = rollout_trace_op(lambda value: value, name="echo")
    question = {"role": "user", "content": "What is 2+2?"}
    answer = {"role": "assistant", "content": "It is four.", "reasoning": "Two and two."}
    for number, reward in enumerate([-1.5, 0.0, 1.0]):
        with rollout_trace_attr(7, 3, number, attributes={"task": "sums", "pass@1": 0.5}) as rollout:
            rollout.set_input({"messages": [question]})
            echo({"a": [1, None]}), echo("text"), echo(0.5)
            if number == 0:
                annotate(rollout.ref, advantage=9)
                assert flush(120)
            rollout.set_output({"messages": [question, answer]})
            set_reward(reward)
    assert flush(120)
    annotate(rollout.ref, reward=2.0)
"""
NO_PACKAGE = "import sys\nsys.modules['mlflow'] = None\n"


def python_of(name):
    return ROOT / f".venv-mlflow-{name}/bin/python"


def assert_whole(work, uri, project):
    spans, feedback = read_back(work, "mlflow", project)
    assert spans == journalled(work)
    assert sorted(row[1:] for row in feedback) == [["advantage", 9], ["reward", -1.5], ["reward", 0], ["reward", 2]]
    client = mlflow.MlflowClient(uri)
    location = client.get_experiment_by_name(project).experiment_id
    search = "tags.step = '3' AND tags.rollout_n = '0' AND tags.task = 'sums'"
    (trace,) = client.search_traces(locations=[location], filter_string=search, include_spans=False)
    assert (trace.info.tags["pass_1"], trace.info.state) == ("0.5", "OK")
    assert trace.info.request_preview == "[step 3, sample 7, rollout 0] What is 2+2?"
    assert trace.info.response_preview == "It is four."


@pytest.mark.parametrize(
    "version", [*(pytest.param(old, marks=pytest.mark.old_version) for old in ("oldest", "3.10")), "newest", "sqlite"]
)
def test_every_server_that_takes_otlp_gets_spans_tags_and_rewards(work, version, request):
    def run(uri):
        work.env |= {"MLFLOW_TRACKING_URI": uri, "OTEL_ROLLOUT_PROJECT": "whole", "OTEL_TRACES_EXPORTER": "mlflow"}
        work.cli("doctor")
        assert notices(work.python(ROLLOUTS).stderr) == []
        forget_deliveries(work)
        work.cli("export")
        assert_whole(work, uri, "whole")

    if version == "sqlite":
        return run(f"sqlite:///{work.path}/a.db")
    if fixture := {"oldest": "oldest_server", "newest": "mlflow_server"}.get(version):
        return run(request.getfixturevalue(fixture))
    with mlflow_serving(work.path, python=python_of(version)) as url:
        run(url)


def span(trace, number, attributes, start_ms=1, end_ms=2):
    parent, times = None if number == 1 else f"{1:016x}", (start_ms * 10**6, end_ms * 10**6)
    return SpanRecord(f"{trace:032x}", f"{number:016x}", parent, "span", *times, attributes, {"host.name": "node"})


def test_a_rollouts_record_is_whole_in_whatever_order_its_spans_come(mlflow_server):
    def parts(trace):
        turn = {"rollout.kind": "llm", "gen_ai.usage.input_tokens": 5, "gen_ai.usage.output_tokens": 2}
        late = {f"{keys.ANNOTATION_PREFIX}{name}": 2.0 for name in ("advantage", "entropy")}
        found = [
            span(trace, 1, {"rollout.kind": "rollout", "step": 3, "rollout.reward": 0.5}, 1000, 2250),
            span(trace, 2, turn, 1100, 1200),
            span(trace, 3, turn, 1300, 1400),
            span(
                trace, 4, {"rollout.kind": "annotation", keys.ANNOTATED_NS: 9, "rollout.reward": 1.0} | late, 1000, 1000
            ),
        ]
        found[3].resource = {"host.name": "the trainer's"}
        return found

    exporter, client = MlflowSpanExporter(mlflow_server, "orders"), mlflow.MlflowClient(mlflow_server)
    orders = [[[0, 1, 2, 3]], [[0], [1], [2], [3]], [[3], [2], [1], [0]], [[1], [0, 2], [3], [0, 2]]]
    for trace, batches in enumerate(orders, 0x100):
        for batch in batches:
            exporter.send([parts(trace)[at] for at in batch])
        info = client.get_trace(f"tr-{trace:032x}", display=False).info
        assert (info.state, info.request_time, info.execution_duration) == ("OK", 1000, 1250)
        assert (info.tags["step"], info.tags["host.name"], info.tags["mlflow.traceName"]) == ("3", "node", "span")
        assert (info.token_usage["input_tokens"], info.token_usage["output_tokens"]) == (10, 4)
        assert info.request_preview == "[step 3]"
        feedback = sorted((each.name, each.value) for each in info.assessments)
        assert feedback == [("advantage", 2), ("entropy", 2), ("reward", 1)]


@pytest.fixture(scope="module")
def oldest_server(tmp_path_factory):
    with mlflow_serving(tmp_path_factory.mktemp("oldest"), python=python_of("oldest")) as url:
        yield url


@pytest.mark.old_version
def test_hosts_that_add_to_one_traces_file_at_once_lose_nothing(oldest_server, monkeypatch):
    client = mlflow.MlflowClient(oldest_server)
    experiment_id, trace_id = client.create_experiment("files"), f"tr-{7:032x}"

    def host(numbers):
        exporter = MlflowSpanExporter(oldest_server, "files")
        for number in numbers:
            exporter.send([span(7, number, {})])

    with ThreadPoolExecutor() as pool:
        list(pool.map(host, [range(1, 5), range(5, 9), range(9, 13)]))
    client.set_experiment_tag(experiment_id, "otel_rollout.writing.killed", trace_id)
    monkeypatch.setattr(_claims, "_ABANDONED_AFTER_S", 0.1)
    with mock.patch.object(HttpArtifactRepository, "_download_file", side_effect=OSError), pytest.raises(Unavailable):
        host([13])
    host([13])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", oldest_server)
    assert len(client.get_trace(trace_id, display=False).data.spans) == 13
    assert not [key for key in client.get_experiment(experiment_id).tags if "writing" in key]


@pytest.mark.old_version
@pytest.mark.parametrize(
    ("version", "options", "store", "fix"),
    [
        pytest.param(
            "too-old",
            [],
            "mlruns",
            "MLflow 3.3.2, which cannot take traces over OTLP: upgrade it",
            marks=pytest.mark.old_version,
        ),
        ("3.10", ["--gunicorn-opts", "--timeout 60"], "mlruns", "without --gunicorn-opts"),
        ("3.10", [], "mlruns", "start it with a SQL store"),
    ],
    ids=["too old", "gunicorn", "file store"],
)
def test_a_server_that_cannot_take_traces_is_named_with_the_fix(work, version, options, store, fix):
    with mlflow_serving(work.path, *options, python=python_of(version), store=store) as url:
        work.env |= {"MLFLOW_TRACKING_URI": url, "OTEL_TRACES_EXPORTER": "mlflow"}
        assert fix in work.json("doctor", status=1)["checks"][-1]["detail"]
        why, rest = notices(work.python("with phase('p'): pass").stderr)
    assert fix in why
    assert rest.startswith("not delivered yet: 1 spans")


def test_a_server_needs_no_mlflow_package_here(work, mlflow_server):
    work.env |= {"MLFLOW_TRACKING_URI": mlflow_server, "OTEL_ROLLOUT_PROJECT": "bare"}
    (work.path / "hidden").mkdir()
    (work.path / "hidden/sitecustomize.py").write_text(NO_PACKAGE)
    work.add_to_path(work.path / "hidden")
    assert notices(work.python(ROLLOUTS, OTEL_TRACES_EXPORTER="mlflow").stderr) == []
    del work.env["PYTHONPATH"]
    assert_whole(work, mlflow_server, "bare")


def test_the_page_shows_identity_and_chat_and_the_documented_filters_work(work, mlflow_server):
    work.python(ROLLOUTS, OTEL_TRACES_EXPORTER="mlflow", MLFLOW_TRACKING_URI=mlflow_server, OTEL_ROLLOUT_PROJECT="page")
    client = mlflow.MlflowClient(mlflow_server)
    location = client.get_experiment_by_name("page").experiment_id
    (worst,) = client.search_traces(locations=[location], filter_string="feedback.reward < 0")
    assert worst.info.tags["rollout_n"] == "0"
    with browser_page() as page:
        page.set_viewport_size({"width": 1900, "height": 1000})
        page.add_locator_handler(page.get_by_role("button", name="Got it").first, lambda button: button.click())

        def rows():
            return sorted(text.partition("]")[0][-1] for text in page.get_by_text("] What is 2+2?").all_inner_texts())

        for search, expected in [("tags.rollout_n = 1", ["1"]), ("feedback.reward = -1.5", ["0"])]:
            page.goto("about:blank")
            page.goto(f"{mlflow_server}/#/experiments/{location}/traces")
            eventually(lambda: rows() == ["0", "1", "2"])
            page.get_by_placeholder("Add a filter").click()
            page.keyboard.type(search, delay=30)
            page.keyboard.press("Enter")
            eventually(lambda expected=expected: rows() == expected, 20)
        page.get_by_text("[step 3, sample 7, rollout 0] What is 2+2?").click()
        page.get_by_text("Reasoning", exact=True).first.click()
        page.get_by_text("Two and two.", exact=True).first.wait_for()


def test_with_bind_set_the_compose_files_mlflow_answers_other_hosts(work):
    def environment(**env):
        command = [PEERS / "docker-compose", "--file", ROOT / "docker-compose.yml", "--profile", "mlflow", "config"]
        return json.loads(work.call(*command, "--format", "json", **env).stdout)["services"]["mlflow"]["environment"]

    assert "*" not in environment()["MLFLOW_SERVER_ALLOWED_HOSTS"].split(",")
    with mlflow_serving(
        work.path, store="mlruns", MLFLOW_ALLOW_FILE_STORE="true", **environment(BIND="0.0.0.0")
    ) as url:
        headers = {"Host": "head-node:5000", "Origin": "http://head-node:5000"}
        search = requests.post(
            f"{url}/ajax-api/2.0/mlflow/experiments/search", json={"max_results": 1}, headers=headers
        )
    assert search.status_code == 200


def traces_of_the_one_run(uri, experiment):
    client = mlflow.MlflowClient(uri)
    location = client.get_experiment_by_name(experiment).experiment_id
    (run,) = client.search_runs([location])
    search = {"run_id": run.info.run_id, "filter_string": "tags.`rollout.kind` = 'rollout'", "include_spans": False}
    return client.search_traces(locations=[location], **search)


def test_traces_land_beside_an_open_run_and_export_finds_them_there(work, mlflow_server):
    work.env |= {"OTEL_TRACES_EXPORTER": "mlflow", "MLFLOW_TRACKING_URI": mlflow_server}
    work.python("""
        import mlflow
        with mlflow.start_run(experiment_id=mlflow.create_experiment("mine")), rollout_trace_attr(1): pass
    """)
    assert len(traces_of_the_one_run(mlflow_server, "mine")) == 1
    assert [row["sent"] for row in work.json("export")] == [0]


def test_trls_traces_land_beside_its_run(work):
    work.call(FRAMEWORKS / "python", PROGRAMS / "trl_grpo.py", REPORT_TO="mlflow", OTEL_TRACES_EXPORTER="mlflow")
    assert len(traces_of_the_one_run(f"sqlite:///{work.path}/mlflow.db", "Default")) == 16
