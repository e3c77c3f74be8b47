"""Real pydantic-ai and OpenInference inside a rollout, in a process of their own."""

import pytest

from tests.messages.samples import COUNTS, REPLY, assistant, tool, user
from tests.support.workspace import ROOT, notices

pytestmark = pytest.mark.extras

CLIENT = """
from tests.messages import samples
from tests.messages.clients import client
LAST = samples.CHAT | {"choices": [{"index": 0, "finish_reason": "length", "message": samples.assistant("Foggy")}]}
"""
PYDANTIC_AI = """
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
def weather(city: str) -> str: return "Fog"
model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client("openai", "AsyncOpenAI", samples.CHAT, LAST)))
Agent.instrument_all()
with rollout_trace_attr(sample_index=0): Agent(model, tools=[weather]).run_sync("Lima?")
"""
OPENINFERENCE = """
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
OpenAIInstrumentor().instrument(tracer_provider=TracerProvider() if os.environ.get("OWN") else None)
create = client("openai", "OpenAI", LAST, LAST).chat.completions.create
with rollout_trace_attr(sample_index=0):
    rollout_trace_op(lambda messages: create(model="m", messages=messages), kind="llm")([samples.user("Lima?")])
    rollout_trace_op(lambda: create(model="m", messages=[samples.user("Grade")]), kind="reward")()
"""


def record(work, source, **env):
    work.add_to_path(ROOT)
    return notices(work.record(CLIENT + source, OTEL_PYTHON_DISABLED_INSTRUMENTATIONS="openai", **env).stderr)


@pytest.mark.slow
def test_pydantic_ai(work):
    assert not record(work, PYDANTIC_AI, OTEL_ROLLOUT_GLOBAL_PROVIDER="true")
    shown = work.json("show", "--sample", 0)
    expected = [user("Lima?"), REPLY, tool("Fog", tool_call_id="c1", name="weather"), assistant("Foggy")]
    assert shown["transcript"] == shown["root"]["output"]["messages"] == expected
    assert shown["root"]["input"] == {"messages": expected[:1]}
    counts = work.sql("SELECT turns, tool_s > 0, input_tokens, output_tokens, hit_length_limit FROM rollouts")
    assert counts == [(2, True, 2 * COUNTS[0], 2 * COUNTS[1], True)]


@pytest.mark.slow
def test_openinference_under_an_op_and_a_judge(work):
    assert not record(work, OPENINFERENCE, OTEL_ROLLOUT_GLOBAL_PROVIDER="true")
    shown = work.json("show", "--sample", 0)
    assert shown["transcript"] == shown["root"]["output"]["messages"] == [user("Lima?"), assistant("Foggy")]
    assert [thread["source"] for thread in shown["threads"]] == ["policy", "judge"]
    theirs = shown["root"]["children"][1]["children"][0]["attributes"]
    assert (theirs["rollout.kind"], theirs["gen_ai.usage.output_tokens"]) == ("llm", COUNTS[1])
    assert theirs["rollout.hit_length_limit"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "own", "remedy"),
    [(PYDANTIC_AI, "", "GLOBAL_PROVIDER"), (OPENINFERENCE, "", "GLOBAL_PROVIDER"), (OPENINFERENCE, "1", "set_tracer")],
    ids=["pydantic-ai", "openinference", "own provider"],
)
def test_spans_that_cannot_reach_us_are_told_of_once(work, source, own, remedy):
    (notice,) = record(work, source, OWN=own)
    assert remedy in notice
