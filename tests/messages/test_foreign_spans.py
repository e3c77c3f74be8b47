import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_rollout._messages import Threads, is_raw, read_foreign_counts, read_foreign_span
from tests.messages import samples
from tests.messages.clients import client
from tests.messages.samples import COUNTS, REPLY, assistant, call, system, tool, user

CHAT = {"gen_ai.operation.name": "chat"}


@pytest.fixture
def tracing():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def spans():
        finished = sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)
        return [read_foreign_span(s.attributes, [(e.name, e.attributes) for e in s.events]) for s in finished]

    return provider, spans


@pytest.mark.extras
@pytest.mark.parametrize("content", [True, False])
def test_pydantic_ai(tracing, content):
    from pydantic_ai import Agent
    from pydantic_ai.models.instrumented import InstrumentationSettings
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def weather(city: str) -> str:
        return "Fog"

    provider, spans = tracing
    last = samples.CHAT | {"choices": [{"index": 0, "finish_reason": "length", "message": assistant("Foggy")}]}
    model = OpenAIChatModel(
        "m", provider=OpenAIProvider(openai_client=client("openai", "AsyncOpenAI", samples.CHAT, last))
    )
    agent = Agent(model, instructions="Be brief.", tools=[weather])
    Agent.instrument_all(InstrumentationSettings(tracer_provider=provider, include_content=content))
    try:
        agent.run_sync("Lima?")
    finally:
        Agent.instrument_all(False)
    first, ran, second = [span for span in spans() if span.kind]
    assert first.usage[:4] == COUNTS
    assert second.usage.hit_length_limit
    assert (ran.kind, ran.tool_name, ran.tool_call_id) == ("tool", "weather", "c1")
    if not content:
        assert (second.prompt, second.choices, ran.tool_result) == ([], [], None)
        return
    assert (ran.tool_arguments, ran.tool_result) == ({"city": "Lima"}, "Fog")
    threads = Threads()
    for span in (first, second):
        threads.add_call("s", "policy", span.prompt, span.choices)
    (thread,) = threads.threads()
    assert thread.messages == [
        system("Be brief."),
        user("Lima?"),
        REPLY,
        tool("Fog", tool_call_id="c1", name="weather"),
        assistant("Foggy"),
    ]


@pytest.mark.extras
@pytest.mark.parametrize("hidden", [False, True])
def test_openinference(tracing, hidden):
    from openinference.instrumentation import TraceConfig
    from openinference.instrumentation.openai import OpenAIInstrumentor

    provider, spans = tracing
    chat = [user(f"line {n}") for n in range(100)]
    OpenAIInstrumentor().instrument(
        tracer_provider=provider, config=TraceConfig(hide_inputs=hidden, hide_outputs=hidden)
    )
    try:
        openai = client("openai", "OpenAI", samples.CHAT, samples.CHAT_STREAM, samples.RESPONSE, samples.CHAT)
        openai.chat.completions.create(model="m", messages=chat[:2])
        list(openai.chat.completions.create(model="m", messages=chat[:2], stream=True))
        openai.responses.create(model="m", input=chat[:2])
        openai.chat.completions.create(model="m", messages=chat)
    finally:
        OpenAIInstrumentor().uninstrument()
    for span, length in zip(spans(), (2, 2, 2, 100), strict=True):
        assert (span.kind, span.usage[:4]) == ("llm", COUNTS)
        assert (span.prompt, span.choices) == (([], []) if hidden else (chat[:length], [[REPLY]]))


def test_indexed_attributes():
    older = {
        "gen_ai.prompt.0.role": "user",
        "gen_ai.prompt.0.content": "Lima?",
        "gen_ai.completion.0.role": "assistant",
        "gen_ai.completion.0.finish_reason": "length",
    }
    older |= {f"gen_ai.completion.0.tool_calls.0.{k}": v for k, v in {"id": "c1", **call()["function"]}.items()}
    inference = {
        "openinference.span.kind": "LLM",
        "llm.input_messages.0.message.role": "user",
        "llm.output_messages.0.message.role": "assistant",
    }
    inference |= {
        f"llm.input_messages.0.message.contents.0.message_content.{k}": v
        for k, v in {"type": "text", "text": "Lima?"}.items()
    }
    prefix = "llm.output_messages.0.message.tool_calls.0.tool_call."
    inference |= {prefix + "id": "c1"} | {f"{prefix}function.{k}": v for k, v in call()["function"].items()}
    for attributes in (older, inference):
        assert read_foreign_span(attributes)[:3] == ("llm", [user("Lima?")], [[assistant("", tool_calls=[call()])]])
    assert read_foreign_counts(older)[1].hit_length_limit


def test_events():
    events = [
        ("gen_ai.user.message", {"content": "Lima?"}),
        ("gen_ai.tool.message", {"content": "Fog", "id": "c1"}),
        ("gen_ai.choice", {"finish_reason": "length", "message": json.dumps({"content": "Fo"})}),
    ]
    span = read_foreign_span(CHAT, events)
    assert (span.prompt, span.choices) == ([user("Lima?"), tool("Fog", tool_call_id="c1")], [[assistant("Fo")]])
    assert span.usage.hit_length_limit


def test_an_attribute_that_was_cut_is_raw():
    span = read_foreign_span(
        CHAT | {"gen_ai.input.messages": '[{"role": "us', "gen_ai.output.messages": '[{"role": "as'}
    )
    assert is_raw(span.prompt[0]) and is_raw(span.choices[0][0])


@pytest.mark.parametrize(
    "attributes", [{"gen_ai.operation.name": "invoke_agent"}, {"openinference.span.kind": "CHAIN"}, {}]
)
def test_spans_that_repeat_a_calls_counts_are_not_calls(attributes):
    kind, usage = read_foreign_counts(attributes | {"gen_ai.usage.prompt_tokens": 5})
    assert (kind, usage.input_tokens) == (None, None)
