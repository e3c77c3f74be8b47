"""A real model behind `transformers serve`: as the example's policy, read back from the backends, and as a reader."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import mlflow
import pytest
import requests

from tests.slow.conftest import FRAMEWORKS, browser_page, serving
from tests.slow.test_backends import read_back
from tests.support.simulated_run import Plan, simulate
from tests.support.workspace import ROOT, free_port, notices

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROJECT = "openai-example"


@pytest.fixture(scope="module")
def model_server():
    port = free_port()
    command = [FRAMEWORKS / "transformers", "serve", MODEL, "--host", "127.0.0.1", "--port", port]
    with serving([*command, "--device", "cpu", "--dtype", "float32"], port) as url:
        yield url


@pytest.fixture
def relay(model_server):
    """Passes requests on to the server, and keeps what each side said, to compare the spans with."""

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            response = requests.post(model_server + self.path, json=body, timeout=300)
            if body.get("stream"):
                lines = response.content.splitlines()
                chunks = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
                text = "".join(each["delta"].get("content") or "" for chunk in chunks for each in chunk["choices"])
                usage = chunks[-1]["usage"]
            else:
                text, usage = response.json()["choices"][0]["message"]["content"], response.json()["usage"]
            server.exchanges.append({"body": body, "text": text, "usage": usage})
            self.send_response(response.status_code)
            self.send_header("Content-Type", response.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(response.content)

    server = ThreadingHTTPServer(("127.0.0.1", 0), Relay)
    server.exchanges = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def said(messages):
    return [(message["role"], message["content"]) for message in messages]


def letters(text):
    """MLflow renders messages as Markdown, which changes the rest."""
    return "".join(filter(str.isalnum, text)).lower()


def test_the_example_reads_as_the_policys_conversation_everywhere(work, relay, mlflow_server, weave_server):
    work.env |= {"MLFLOW_TRACKING_URI": mlflow_server, "OTEL_ROLLOUT_PROJECT": PROJECT, **weave_server}
    example = [sys.executable, ROOT / "examples/openai_tool_judge.py", "--problems", 2, "--rollouts", 1]
    url = f"http://127.0.0.1:{relay.server_port}/v1"
    assert notices(work.cli("run", "--exporter", "mlflow,weave", "--", *example, "--url", url).stderr) == []

    calls = work.sql("""
        SELECT input, output ->> '$.choices[0].message.content', outcome,
            (attributes ->> '$."gen_ai.usage.input_tokens"')::INT, (attributes ->> '$."gen_ai.usage.output_tokens"')::INT
        FROM spans WHERE kind = 'llm' ORDER BY start_ns""")
    assert [(json.loads(given), *rest) for given, *rest in calls] == [
        (each["body"], each["text"], "ok", each["usage"]["prompt_tokens"], each["usage"]["completion_tokens"])
        for each in relay.exchanges
    ]

    # The policy streams, and the judge's call ends each rollout.
    policies = [[]]
    for each in relay.exchanges:
        policies[-1].append(each) if each["body"].get("stream") else policies.append([])
    policies.pop()
    conversations = [[*said(turns[-1]["body"]["messages"]), ("assistant", turns[-1]["text"])] for turns in policies]
    root_ids = [row[0] for row in work.sql("SELECT span_id FROM spans WHERE kind = 'rollout' ORDER BY start_ns")]
    assert len(root_ids) == 2
    assert work.sql("SELECT turns FROM rollouts ORDER BY start_ns") == [(len(turns),) for turns in policies]
    for backend in ("mlflow", "weave"):
        spans, feedback = read_back(work, backend, PROJECT)
        assert [said(spans[root][3]["messages"]) for root in root_ids] == conversations
        assert {row[0] for row in feedback if row[1] == "reward_judge"} == set(root_ids)

    experiment = mlflow.MlflowClient(mlflow_server).get_experiment_by_name(PROJECT).experiment_id
    ((trace_id,),) = work.sql(f"SELECT trace_id FROM spans WHERE span_id = '{root_ids[0]}'")
    with browser_page() as page:
        page.goto(f"{mlflow_server}/#/experiments/{experiment}/traces?selectedEvaluationId=tr-{trace_id}")
        try:
            page.get_by_text("Tool result: 173", exact=True).first.wait_for(timeout=60_000)
        finally:
            page.screenshot(path=work.path / "mlflow.png")
        shown = letters(page.inner_text("body"))
    for role, content in conversations[0]:
        assert letters(role + content) in shown, "each message is shown under its role"
    assert letters("You are a grader") not in shown


def test_ask_speaks_a_real_servers_protocol(work, relay):
    """A model this small is a poor reader, so nothing is claimed of its answers but that they are stored as they came."""
    simulate(work.traces, Plan(steps=2, groups=1, group_size=1, sentences=1))
    asking = ("ask", "giving_up", "--base-url", f"http://127.0.0.1:{relay.server_port}/v1", "--model", MODEL)
    found = work.json(*asking, "--max-tokens", 24, "--concurrency", 2, "--yes")
    assert found["answered"] + found["unanswered"]["unreadable"] + found["unanswered"]["refused"] == 2
    assert [0 < each["usage"]["completion_tokens"] <= 24 for each in relay.exchanges] == [True] * 2
    unread = {detail for (detail,) in work.sql("SELECT detail FROM answers WHERE value IS NULL")}
    assert unread <= {each["text"].strip() for each in relay.exchanges}
    assert work.json(*asking) == found and len(relay.exchanges) == 2
